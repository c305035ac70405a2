"""The ops that quantise rows to INT8, and back."""

from functools import partial

import torch
from torch import Tensor

from serrate._core.registry import native_op
from serrate._core.torch_internals import check

#: Of a row's scale and bias.
RANGE_BYTES = 8
#: By FBGEMM's SparseType.
FLOAT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def _float_dtype(output_dtype: int) -> torch.dtype:
    check(
        output_dtype in FLOAT_DTYPES,
        lambda: f"output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), got {output_dtype}",
    )
    return FLOAT_DTYPES[output_dtype]


def _fake_rows(rows: Tensor, added_columns: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], rows.shape[-1] + added_columns), dtype=dtype)


def _fake_dequantize(
    rows: Tensor, output_dtype: int = 0, has_range_last: bool = True, has_float_range: bool = True
) -> Tensor:
    range_bytes = RANGE_BYTES if has_float_range else RANGE_BYTES // 2
    return _fake_rows(rows, -range_bytes, _float_dtype(output_dtype))


def _fake_dequantize_features(rows: Tensor, dim_offsets: Tensor, output_dtype: int) -> Tensor:
    return _fake_rows(rows, -RANGE_BYTES * (dim_offsets.numel() - 1), _float_dtype(output_dtype))


for _source in ("Float", "Half", "FloatOrHalf"):
    _fake = partial(_fake_rows, added_columns=RANGE_BYTES, dtype=torch.uint8)
    native_op(f"{_source}ToFused8BitRowwiseQuantized", _fake)
for _target, _dtype in zip(("Float", "Half", "Bfloat16"), FLOAT_DTYPES.values(), strict=True):
    _fake = partial(_fake_rows, added_columns=-RANGE_BYTES, dtype=_dtype)
    native_op(f"Fused8BitRowwiseQuantizedTo{_target}", _fake)
native_op("Fused8BitRowwiseQuantizedToFloatOrHalf", _fake_dequantize)
native_op("Fused8BitRowwiseQuantizedToFloatMixedDim", _fake_dequantize_features)
