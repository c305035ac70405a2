"""Adds the step count of Adam and LAMB to the checkpoints of TorchRec's optimizers.

It has a key of its own, beside `state`, which TorchRec ignores. So a checkpoint with it still loads
where serrate is absent, and one without it loads here.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from serrate.embedding._modules.split import SplitTableBatchedEmbeddingBagsCodegen

KEY = "fused_step_counts"


def _fused_optimizers(optimizer: Any) -> Iterator[Any]:
    if isinstance(getattr(optimizer, "_emb_module", None), SplitTableBatchedEmbeddingBagsCodegen):
        yield optimizer
    for _, part in getattr(optimizer, "_optims", ()):
        yield from _fused_optimizers(part)
    if wrapped := getattr(optimizer, "_optimizer", None):
        yield from _fused_optimizers(wrapped)


def _counts(optimizer: Any) -> dict[str, Tensor]:
    """The step count under each table's key, which is the same however the tables are sharded."""
    counts = {
        id(parameter): fused._emb_module.iter
        for fused in _fused_optimizers(optimizer)
        if fused._emb_module._optimizer.kind.counts_steps
        for parameter in fused.params.values()
    }
    return {key: counts[id(each)] for key, each in optimizer.params.items() if id(each) in counts}


def saving(state_dict: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    state, counts = state_dict(optimizer, *args, **kwargs), _counts(optimizer)
    return {**state, KEY: counts} if counts else state


def loading(
    load: Callable[..., None],
    optimizer: Any,
    state_dict: Mapping[str, Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    load(optimizer, state_dict, *args, **kwargs)
    saved = state_dict.get(KEY, {})
    for key, count in _counts(optimizer).items():
        if key in saved:
            count.copy_(saved[key])


def planning_without_absent(
    plan: Callable[..., Any],
    state_dict: Mapping[str, Any],
    metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`torch.distributed.checkpoint` refuses a checkpoint that lacks a key that it asks for."""
    wanted = {
        path: value
        for path, value in state_dict.items()
        if path in metadata.state_dict_metadata or KEY not in path.split(".")
    }
    return plan(wanted, metadata, *args, **kwargs)
