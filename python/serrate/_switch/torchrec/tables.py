"""Patches for the functions in which TorchRec reaches into a module's tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding._modules import storage
from serrate.embedding._modules.cache import flush_every_cache
from serrate.embedding._modules.offered import FLOATS, refuse_unless
from serrate.embedding._modules.split import SplitTableBatchedEmbeddingBagsCodegen
from serrate.embedding._ops.host_memory import uvm_storage
from serrate.embedding.enums import SparseType


def evicting_by_feature(
    build: Callable[..., None], sharded: Any, *args: Any, **kwargs: Any
) -> None:
    """TorchRec notes each table's number, but FBGEMM's interface takes one of its features'."""
    build(sharded, *args, **kwargs)
    for name, (module, number) in sharded._table_to_tbe_and_index.items():
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen) and module.table_names:
            number.fill_(module.feature_table_map.index(module.table_names.index(name)))


def after_a_flush(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The patched method hands views of the tables straight to a process group."""
    flush_every_cache()
    return method(*args, **kwargs)


def converting_in_place(
    convert: Callable[..., Tensor], weights: Tensor, converted_dtype: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """TorchRec casts a buffer on its device, and then frees it even if the cast made no copy."""
    refuse_unless("a cast of tables to", SparseType(converted_dtype), FLOATS)
    if weights.numel() > 0:
        refuse_unless("a cast of tables from", SparseType.from_dtype(weights.dtype), FLOATS)
    dtype: torch.dtype = converted_dtype.as_dtype()
    if weights.dtype == dtype:
        return weights
    if weights.is_cuda and uvm_storage(weights):
        return storage.host_zeros(weights.numel(), dtype, weights.device).copy_(weights)
    return convert(weights, converted_dtype, *args, **kwargs)


def keeping_weights(
    rebuild: Callable[..., None], utilities: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """When TorchRec has cast the tables back, it renews its views and then draws new weights."""
    sharded = [part for part in module.modules() if hasattr(part, "_initialize_torch_state")]
    for part in sharded:
        vars(part)["reset_parameters"] = lambda: None
    try:
        rebuild(utilities, module, *args, **kwargs)
    finally:
        for part in sharded:
            del vars(part)["reset_parameters"]
