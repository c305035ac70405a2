"""The ops that quantise rows to INT8, and back."""

from functools import partial

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.torch_internals import check
from serrate._native import embedding as native

#: The float dtype for each of FBGEMM's `output_dtype` codes.
FLOAT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}

_FBGEMM = public.Replaces("fbgemm", "See [INT8 rows](embedding.md#int8-rows)")


def float_dtype(output_dtype: int) -> torch.dtype:
    check(
        output_dtype in FLOAT_DTYPES,
        lambda: f"output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), got {output_dtype}",
    )
    return FLOAT_DTYPES[output_dtype]


def fake_rows(rows: Tensor, added_columns: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], rows.shape[-1] + added_columns), dtype=dtype)


def _fake_dequantize(
    rows: Tensor, output_dtype: int = 0, has_range_last: bool = True, has_float_range: bool = True
) -> Tensor:
    range_bytes = native.RANGE_BYTES if has_float_range else native.RANGE_BYTES // 2
    return fake_rows(rows, -range_bytes, float_dtype(output_dtype))


def _fake_dequantize_features(rows: Tensor, dim_offsets: Tensor, output_dtype: int) -> Tensor:
    return fake_rows(
        rows, -native.RANGE_BYTES * (dim_offsets.numel() - 1), float_dtype(output_dtype)
    )


_fake_quantize = partial(fake_rows, added_columns=native.RANGE_BYTES, dtype=torch.uint8)


@public.native(_fake_quantize, _FBGEMM)
def FloatToFused8BitRowwiseQuantized(t: Tensor) -> Tensor:
    """Quantises each row to INT8: `D` uint8 codes, a float32 scale and a float32 bias.

    A code stands for `code * scale + bias`. The bias is the row's minimum, and the scale is
    `(maximum - minimum) / 255`, ignoring NaN.

    Args:
        t: `[..., D]`, as float32, float16 or bfloat16.

    Returns:
        uint8 `[..., D + 8]`.

    Example:
        >>> coded = ops.FloatToFused8BitRowwiseQuantized(tensor([[1.0, 3, 256]]))
        >>> coded[0, :3].tolist(), coded[0, 3:].clone().view(torch.float32).tolist()
        ([0, 2, 255], [1.0, 1.0])
    """


@public.native(_fake_quantize, _FBGEMM)
def HalfToFused8BitRowwiseQuantized(t: Tensor) -> Tensor:
    """The same as `FloatToFused8BitRowwiseQuantized`, under another of FBGEMM's names.

    It turns float32, float16 or bfloat16 `[..., D]` into uint8 `[..., D + 8]`.

    Example:
        >>> ops.HalfToFused8BitRowwiseQuantized(tensor([[1, 3, 256]]).half())[:, :3].tolist()
        [[0, 2, 255]]
    """


@public.native(_fake_quantize, _FBGEMM)
def FloatOrHalfToFused8BitRowwiseQuantized(t: Tensor) -> Tensor:
    """The same as `FloatToFused8BitRowwiseQuantized`, under another of FBGEMM's names.

    It turns float32, float16 or bfloat16 `[..., D]` into uint8 `[..., D + 8]`.

    Example:
        >>> ops.FloatOrHalfToFused8BitRowwiseQuantized(tensor([[1, 3, 256]]).half())[:, :3].tolist()
        [[0, 2, 255]]
    """


@public.native(partial(_fake_dequantize, output_dtype=0), _FBGEMM)
def Fused8BitRowwiseQuantizedToFloat(input: Tensor) -> Tensor:
    """Decodes INT8 rows, uint8 `[..., D + 8]`, to float32 `[..., D]`, as `code * scale + bias`.

    Example:
        >>> coded = ops.FloatToFused8BitRowwiseQuantized(tensor([[1.0, 3, 256]]))
        >>> ops.Fused8BitRowwiseQuantizedToFloat(coded).tolist()
        [[1.0, 3.0, 256.0]]
    """


@public.native(partial(_fake_dequantize, output_dtype=1), _FBGEMM)
def Fused8BitRowwiseQuantizedToHalf(input: Tensor) -> Tensor:
    """Decodes INT8 rows, uint8 `[..., D + 8]`, to float16 `[..., D]`, as `code * scale + bias`.

    Example:
        >>> coded = ops.FloatToFused8BitRowwiseQuantized(tensor([[1.0, 3, 256]]))
        >>> ops.Fused8BitRowwiseQuantizedToHalf(coded).tolist()
        [[1.0, 3.0, 256.0]]
    """


@public.native(partial(_fake_dequantize, output_dtype=5), _FBGEMM)
def Fused8BitRowwiseQuantizedToBfloat16(input: Tensor) -> Tensor:
    """Decodes INT8 rows, uint8 `[..., D + 8]`, to bfloat16 `[..., D]`, as `code * scale + bias`.

    Example:
        >>> coded = ops.FloatToFused8BitRowwiseQuantized(tensor([[1.0, 3, 256]]))
        >>> ops.Fused8BitRowwiseQuantizedToBfloat16(coded).tolist()
        [[1.0, 3.0, 256.0]]
    """


@public.native(_fake_dequantize, _FBGEMM)
def Fused8BitRowwiseQuantizedToFloatOrHalf(
    input: Tensor,
    output_dtype: int = 0,
    scale_bias_last: bool = True,
    quant_padding_float_type: bool = True,
) -> Tensor:
    """Decodes INT8 rows to any float dtype, as `code * scale + bias`.

    Args:
        input: uint8 `[..., D + 8]`, or `[..., D + 4]` if the scale and the bias are float16.
        output_dtype: 0 for float32, 1 for float16 or 5 for bfloat16.
        scale_bias_last: Whether the scale and the bias follow the codes. Otherwise they come first.
        quant_padding_float_type: Whether those two are float32. Otherwise they are float16, and
            must come first.

    Returns:
        `[..., D]`, in `output_dtype`.

    Example:
        >>> coded = ops.FloatToFused8BitRowwiseQuantized(tensor([[1.0, 3, 256]]))
        >>> ops.Fused8BitRowwiseQuantizedToFloatOrHalf(coded, output_dtype=1)
        tensor([[  1.,   3., 256.]], dtype=torch.float16)
    """


@public.native(_fake_dequantize_features, _FBGEMM)
def Fused8BitRowwiseQuantizedToFloatMixedDim(
    input: Tensor, D_offsets: Tensor, output_dtype: int
) -> Tensor:
    """Decodes the INT8 output of a pooled lookup, in which each feature is an INT8 row of its own.

    Args:
        input: uint8 `[B, total_D + 8 * T]`.
        D_offsets: `[T + 1]`, where each feature starts in `input`, counting the scales and biases.
        output_dtype: 0 for float32, 1 for float16 or 5 for bfloat16.

    Returns:
        `[B, total_D]`, in `output_dtype`.

    Example:
        >>> coded = ops.FloatToFused8BitRowwiseQuantized(tensor([[1.0, 3, 256]]))
        >>> both = torch.cat([coded, coded], dim=1)
        >>> ops.Fused8BitRowwiseQuantizedToFloatMixedDim(both, tensor([0, 11, 22]), 0).tolist()
        [[1.0, 3.0, 256.0, 1.0, 3.0, 256.0]]
    """
