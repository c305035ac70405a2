"""The six forward ops. Each ends with `output_dtype` and `is_experimental`."""

from typing import Any

import torch
from torch import Tensor

from serrate._core.no_derivative import op_without_derivative
from serrate._core.registry import Kernel
from serrate._core.torch_internals import check
from serrate.embedding._ops.int8 import FLOAT_DTYPES, RANGE_BYTES

_INT8 = 2
_FLOATS = "dev_weights", "uvm_weights", "lxu_cache_weights", "indice_weights"


def fake_output(tables: Tensor, num_rows: int, dim: int, num_ranges: int, code: int) -> Tensor:
    if code == _INT8:
        return tables.new_empty(num_rows, dim + RANGE_BYTES * num_ranges, dtype=torch.uint8)
    check(
        code in FLOAT_DTYPES,
        lambda: f"output_dtype must be 0 (FP32), 1 (FP16), 2 (INT8) or 5 (BF16), got {code}",
    )
    dtype = torch.float64 if tables.dtype == torch.float64 else FLOAT_DTYPES[code]
    return tables.new_empty(num_rows, dim, dtype=dtype)


def _fake_pooled(
    tables: Tensor,
    weights_offsets: Tensor,
    dim_offsets: Tensor,
    total_dim: int,
    max_dim: int,
    ids: Tensor,
    offsets: Tensor,
    *rest: Any,
) -> Tensor:
    num_features = weights_offsets.numel()
    check(num_features > 0, lambda: "weights_offsets must have at least one entry")
    batch_size = (offsets.numel() - 1) // num_features
    return fake_output(tables, batch_size, total_dim, num_features, rest[-2])


def _fake_unpooled(
    tables: Tensor, weights_offsets: Tensor, dim: int, ids: Tensor, *rest: Any
) -> Tensor:
    return fake_output(tables, ids.numel(), dim, 1, rest[-2])


def _split(fake: Kernel) -> Kernel:
    def fake_split(device: Tensor, host: Tensor, cache: Tensor, places: Tensor, *rest: Any) -> Any:
        return fake(host if device.numel() == 0 and host.numel() > 0 else device, *rest)

    return fake_split


for _name, _fake in (
    ("codegen_forward_unweighted", _fake_pooled),
    ("codegen_forward_weighted", _fake_pooled),
    ("nobag_codegen_forward_unweighted", _fake_unpooled),
):
    op_without_derivative(f"dense_embedding_{_name}_cuda", _fake, *_FLOATS)
    op_without_derivative(f"split_embedding_{_name}_cuda", _split(_fake), *_FLOATS)
