"""The ops that turn floats into N-bit integers, FP8 and MX4, and back."""

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.torch_internals import check
from serrate._native import embedding as native
from serrate.embedding._ops.int8 import float_dtype

__all__ = [
    "FP8RowwiseQuantizedToFloat",
    "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf",
    "FloatToFP8RowwiseQuantized",
    "FloatToFusedNBitRowwiseQuantizedSBHalf",
    "FloatToHFP8Quantized",
    "FusedNBitRowwiseQuantizedSBHalfToFloat",
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
    "HFP8QuantizedToFloat",
    "float_to_mx4",
    "mx4_to_float",
]

_FBGEMM = public.Replaces("fbgemm", "[Any rank and strides, on both devices](quantized.md#codecs)")
_SCALED_FP8_TRAILER_BYTES = 8


def _with_width(rows: Tensor, width: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], width), dtype=dtype)


def _codes_per_byte(bit_rate: int) -> int:
    check(bit_rate in (2, 4, 8), lambda: f"bit_rate must be 2, 4 or 8, got {bit_rate}")
    return 8 // bit_rate


def _fake_to_integers(rows: Tensor, bit_rate: int) -> Tensor:
    return _with_width(
        rows, rows.shape[-1] // _codes_per_byte(bit_rate) + native.SERVED_RANGE_BYTES
    )


def _fake_from_integers(
    rows: Tensor, bit_rate: int, output_dtype: int = 0, is_last: bool = True
) -> Tensor:
    width = (rows.shape[-1] - native.SERVED_RANGE_BYTES) * _codes_per_byte(bit_rate)
    return _with_width(rows, width, float_dtype(output_dtype))


def _fake_to_scaled_fp8(rows: Tensor, forward: bool) -> Tensor:
    return _with_width(rows, (rows.shape[-1] + 3) // 4 * 4 + _SCALED_FP8_TRAILER_BYTES)


def _fake_from_scaled_fp8(rows: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    return _with_width(rows, rows.shape[-1] - _SCALED_FP8_TRAILER_BYTES, float_dtype(output_dtype))


def _fake_to_mx4(rows: Tensor, group_size: int = 32, rounding_mode: int = 2) -> Tensor:
    return _with_width(rows, rows.shape[-1] // group_size * (group_size // 2 + 1))


def _fake_from_mx4(rows: Tensor, group_size: int = 32, output_dtype: int = 0) -> Tensor:
    width = rows.shape[-1] // (group_size // 2 + 1) * group_size
    return _with_width(rows, width, float_dtype(output_dtype))


@public.native(_fake_to_integers, _FBGEMM)
def FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int) -> Tensor:
    """Quantises each row to packed integers, which a float16 scale and bias follow.

    A code stands for `code * scale + bias`. The bias is the row's minimum, ignoring NaN. A row
    whose minimum or scale lies beyond float16's range decodes to NaN.

    Args:
        input: `[..., D]`, as float32, float16 or bfloat16. The codes must fill whole bytes.
        bit_rate: 2, 4 or 8. The first code of a byte is in its lowest bits.

    Returns:
        uint8 `[..., D * bit_rate / 8 + 4]`.

    Example:
        >>> rows = tensor([[-1, 0, 0.5, 2]])
        >>> bytes(ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(rows, 8)[0]).hex(" ")
        '00 55 80 ff 06 22 00 bc'
    """


@public.native(_fake_to_integers, _FBGEMM)
def FloatToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int) -> Tensor:
    """The same as `FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf`, under another of FBGEMM's names.

    Example:
        >>> rows = tensor([[-1, 0, 0.5, 2]])
        >>> bytes(ops.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 4)[0]).hex(" ")
        '50 f8 66 32 00 bc'
    """


@public.native(_fake_from_integers, _FBGEMM)
def FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    input: Tensor, bit_rate: int, output_dtype: int = 0, scale_bias_last: bool = True
) -> Tensor:
    """Decodes rows of packed integers, as `code * scale + bias`.

    Args:
        input: uint8 `[..., D * bit_rate / 8 + 4]`.
        bit_rate: 2, 4 or 8.
        output_dtype: 0 for float32, 1 for float16 or 5 for bfloat16.
        scale_bias_last: Otherwise they come first, as in a quantised table.

    Returns:
        `[..., D]`, in `output_dtype`.

    Example:
        >>> coded = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(tensor([[1.0, 3, 7, 3]]), 2)
        >>> ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(coded, 2, output_dtype=1)
        tensor([[1., 3., 7., 3.]], dtype=torch.float16)
    """


@public.native(_fake_from_integers, _FBGEMM)
def FusedNBitRowwiseQuantizedSBHalfToFloat(input: Tensor, bit_rate: int) -> Tensor:
    """Decodes rows of packed integers, which their scale and bias follow, to float32.

    Example:
        >>> coded = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(tensor([[1.0, 3, 7, 3]]), 2)
        >>> ops.FusedNBitRowwiseQuantizedSBHalfToFloat(coded, 2).tolist()
        [[1.0, 3.0, 7.0, 3.0]]
    """


@public.native(lambda floats, *_: floats.new_empty(floats.shape, dtype=torch.uint8), _FBGEMM)
def FloatToHFP8Quantized(input: Tensor, ebits: int, exponent_bias: int, max_pos: float) -> Tensor:
    """Rounds each value to a float of eight bits, which has neither infinity nor NaN.

    Args:
        input: Any shape, as float32, float16 or bfloat16.
        ebits: The bits of the exponent, from 1 to 7. The fraction has the rest of seven.
        exponent_bias: From 0 to 120.
        max_pos: Larger magnitudes, and NaN, become this. Ties go to the even code.

    Returns:
        uint8, in the shape of `input`.

    Example:
        >>> bytes(ops.FloatToHFP8Quantized(tensor([-1, 0, 0.5, 2]), 4, 7, 240)).hex(" ")
        'b8 00 30 40'
    """


@public.native(lambda codes, *_: codes.new_empty(codes.shape, dtype=torch.float32), _FBGEMM)
def HFP8QuantizedToFloat(input: Tensor, ebits: int, exponent_bias: int) -> Tensor:
    """Decodes the uint8 of `FloatToHFP8Quantized` to float32.

    Example:
        >>> ops.HFP8QuantizedToFloat(tensor([0xB8, 0x7F]).byte(), 4, 7).tolist()
        [-1.0, 480.0]
    """


@public.native(_fake_to_scaled_fp8, _FBGEMM)
def FloatToFP8RowwiseQuantized(t: Tensor, forward: bool) -> Tensor:
    """Scales each row to fill the range of a float of eight bits, and rounds it to that.

    Args:
        t: `[..., D]`, as float32, float16 or bfloat16.
        forward: Whether the exponent has 4 bits, for activations, or else 5, for gradients.

    Returns:
        uint8 rows: the codes, padded with zeros to a multiple of 4, the float32 factor, and four
        zeros.

    Example:
        >>> bytes(ops.FloatToFP8RowwiseQuantized(tensor([-1, 0, 0.5, 2]), True)).hex(" ")
        'ef 00 67 77 00 00 f0 3e 00 00 00 00'
    """


@public.native(_fake_from_scaled_fp8, _FBGEMM)
def FP8RowwiseQuantizedToFloat(input: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    """Decodes the rows of `FloatToFP8RowwiseQuantized`, with their padding.

    Args:
        input: uint8 `[..., D + 8]`.
        forward: As it was given for encoding.
        output_dtype: 0 for float32, 1 for float16 or 5 for bfloat16.

    Returns:
        `[..., D]`, in `output_dtype`.

    Example:
        >>> coded = ops.FloatToFP8RowwiseQuantized(tensor([-1, 0.5, 2]), True)
        >>> ops.FP8RowwiseQuantizedToFloat(coded, True).tolist()
        [-1.0, 0.5, 2.0, 0.0]
    """


@public.native(_fake_to_mx4, None)
def float_to_mx4(input: Tensor, group_size: int = 32, rounding_mode: int = 2) -> Tensor:
    """Rounds to MX4: each value is 0, 0.5, 1, 1.5, 2, 3, 4 or 6 times its group's power of two.

    Args:
        input: `[..., D]`, as float32, float16 or bfloat16. `D` is a multiple of `group_size`.
        group_size: So many values, an even number, share a power of two.
        rounding_mode: How the group's largest value gives that power: 0 (nearest), 1 (floor),
            2 (up from a significand of 1.75) or 4 (ceil).

    Returns:
        uint8 rows. Each group has two codes in a byte, and then a byte with its exponent plus 127.

    Example:
        >>> bytes(ops.float_to_mx4(tensor([-1, 0, 0.5, 2]), group_size=4)).hex(" ")
        '0c 62 7e'
    """


@public.native(_fake_from_mx4, None)
def mx4_to_float(input: Tensor, group_size: int = 32, output_dtype: int = 0) -> Tensor:
    """Decodes MX4 to float32 (`output_dtype` 0), float16 (1) or bfloat16 (5).

    Example:
        >>> ops.mx4_to_float(tensor([0x0C, 0x62, 0x7E]).byte(), group_size=4).tolist()
        [-1.0, 0.0, 0.5, 2.0]
    """
