"""FBGEMM's codecs, with which TorchRec narrows what it sends between ranks."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from serrate._switch.unoffered import refuse
from serrate.embedding._modules.offered import FLOATS, require
from serrate.embedding.enums import SparseType

_ops = torch.ops.serrate
_ROW_TRAILER_BYTES = 8


class RoundingMode(IntEnum):
    """How the MX4 codec rounds a group's exponent."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


@dataclass
class QuantizationContext:
    """The sizes of one exchange's rows and groups. TorchRec reads them even for a float codec."""

    row_dim: int = 32
    row_dim_quant: int = -1
    mx_group_size: int = 32
    rounding_mode: RoundingMode | None = RoundingMode.even
    padded_dim_sum_per_rank: list[int] | None = None


def _saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`. A value too large for it, even infinity, becomes its largest one."""
    largest = torch.finfo(dtype).max
    return tensor.clamp(-largest, largest).to(dtype)


def fp32_to_fp16_with_clamp(tensor: Tensor) -> Tensor:
    return _saturated(tensor, torch.float16)


def fp32_to_bf16_with_clamp(tensor: Tensor) -> Tensor:
    return _saturated(tensor, torch.bfloat16)


def fp16_to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float()


def bf16_to_fp32(tensor: Tensor) -> Tensor:
    """Takes the bits as any 16-bit dtype."""
    return tensor.view(torch.bfloat16).float()


def fp32_to_hfp8_with_clamp(
    tensor: Tensor, ebits: int = 4, mbits: int = 3, bias: int = 15
) -> Tensor:
    largest = 2.0 ** (2**ebits - 2 - bias) * (2 - 2.0**-mbits)
    return _ops.FloatToHFP8Quantized(tensor, ebits, bias, largest)


def hfp8_to_fp32(tensor: Tensor, ebits: int = 4, bias: int = 15) -> Tensor:
    return _ops.HFP8QuantizedToFloat(tensor.view(torch.uint8), ebits, bias)


def _check_is_e2m1(function: str, ebits: int, mbits: int) -> None:
    if (ebits, mbits) != (2, 1):
        refuse(function, f"MX4 with ebits={ebits} and mbits={mbits}")


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Pads each row with zeros to whole groups."""
    _check_is_e2m1("fp32_to_mx4", ebits, mbits)
    if stochastic_casting or rounding_mode == RoundingMode.stochastic:
        refuse("fp32_to_mx4", "stochastic rounding to MX4")
    if padding := -tensor.shape[-1] % group_size:
        tensor = functional.pad(tensor, (0, padding))
    return _ops.float_to_mx4(
        tensor, group_size, int(RoundingMode.even if rounding_mode is None else rounding_mode)
    )


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | None = None,
) -> Tensor:
    _check_is_e2m1("mx4_to_float", ebits, mbits)
    return _ops.mx4_to_float(
        tensor.view(torch.uint8), group_size, SparseType(output_dtype or SparseType.FP32).as_int()
    )


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


class QuantizedCommCodec:
    """Sends float32 as it is, times `loss_scale` as float16 or bfloat16, or as INT8, FP8 or MX4.

    `row_dim` is the size of MX4's groups, or of the rows by which FP8 is scaled.
    """

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: RoundingMode | None = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        # TorchRec reads this attribute.
        self._comm_precision = precision = SparseType(comm_precision)
        if precision not in (*FLOATS, SparseType.FP8, SparseType.INT8, SparseType.MX4):
            raise ValueError(f"comm_precision={precision} is not supported")
        if precision not in (SparseType.FP16, SparseType.BF16) and loss_scale is not None:
            warnings.warn(
                f"the {precision.name} codec ignores loss_scale, got {loss_scale}", stacklevel=2
            )
            loss_scale = None
        self._row_dim = (32 if precision == SparseType.MX4 else -1) if row_dim is None else row_dim
        if precision == SparseType.FP8 and self._row_dim <= 0:
            warnings.warn(
                "without a row_dim, the FP8 codec has no scale, and clips values at 0.9375. Set "
                "fp8_quantize_dim in TorchRec's QCommsConfig",
                stacklevel=2,
            )
        self._loss_scale, self._is_fwd, self._dtype = loss_scale, is_fwd, precision.as_dtype()
        self._rounding_mode = RoundingMode.even if rounding_mode is None else rounding_mode
        self._output_dtype = SparseType(output_dtype or SparseType.FP32)

    @property
    def quantized_dtype(self) -> torch.dtype:
        return self._dtype

    def create_context(self) -> QuantizationContext:
        if self._comm_precision == SparseType.FP8:
            return QuantizationContext(self._row_dim)
        if self._comm_precision == SparseType.MX4:
            return QuantizationContext(self._row_dim, -1, self._row_dim, self._rounding_mode)
        return QuantizationContext()

    def _rows(self, ctx: QuantizationContext | None) -> tuple[int, int]:
        """Returns how many values share a scale, and what they take when they are sent."""
        ctx = ctx or self.create_context()
        match self._comm_precision:
            case SparseType.MX4:
                return ctx.mx_group_size, ctx.mx_group_size // 2 + 1
            case SparseType.INT8:
                return ctx.row_dim, ctx.row_dim + _ROW_TRAILER_BYTES
            case SparseType.FP8 if ctx.row_dim > 0:
                return ctx.row_dim, -(-ctx.row_dim // 4) * 4 + _ROW_TRAILER_BYTES
        return 1, 1

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        num_values, size = self._rows(ctx)
        require(
            input_len % num_values == 0,
            f"input_len {input_len} is not a multiple of row dim {num_values}. Please "
            "check your batch size",
        )
        return input_len // num_values * size

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        precision, (num_values, size) = self._comm_precision, self._rows(ctx)
        if precision == SparseType.FP32:
            return input_tensor
        if precision in FLOATS:
            scaled = input_tensor if self._loss_scale is None else input_tensor * self._loss_scale
            return _saturated(scaled, self._dtype)
        if precision == SparseType.MX4:
            mode = self._rounding_mode if ctx is None else ctx.rounding_mode
            return fp32_to_mx4(input_tensor, num_values, rounding_mode=mode).view(-1)
        if size == 1:
            return fp32_to_hfp8_with_clamp(input_tensor)
        self.calc_quantized_size(input_tensor.numel(), ctx)
        if ctx is not None:
            ctx.row_dim_quant = size
        rows = input_tensor.reshape(-1, num_values)
        if precision == SparseType.INT8:
            return _ops.FloatToFused8BitRowwiseQuantized(rows).view(-1)
        return _ops.FloatToFP8RowwiseQuantized(rows, self._is_fwd).view(-1)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if input_tensor.dtype != self._dtype:
            raise AssertionError(
                f"decode: input_tensor must be {self._dtype}, got {input_tensor.dtype}"
            )
        precision, (num_values, size) = self._comm_precision, self._rows(ctx)
        if precision in FLOATS:
            # FBGEMM divides before it widens, which rounds once more.
            unscaled = input_tensor if self._loss_scale is None else input_tensor / self._loss_scale
            return unscaled.float()
        if precision == SparseType.MX4:
            return mx4_to_float(input_tensor, num_values, output_dtype=self._output_dtype)
        if size == 1:
            return hfp8_to_fp32(input_tensor)
        rows = input_tensor.reshape(-1, size)
        if precision == SparseType.INT8:
            return _ops.Fused8BitRowwiseQuantizedToFloat(rows).view(-1)
        padded = _ops.FP8RowwiseQuantizedToFloat(rows, self._is_fwd, self._output_dtype.as_int())
        return padded[:, :num_values].flatten()

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: Sequence[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext,
    ) -> tuple[int, int]:
        """Returns the width to send, and how much of that is padding."""
        if input_tensor.dim() == 1:
            return input_tensor.shape[0], 0
        pads_fp8 = os.environ.get("TORCHREC_ENABLE_FP8_ROWWISE_PADDING") == "1"
        num_values, size = self._rows(qcomm_ctx)
        if not (
            self._comm_precision == SparseType.MX4
            or (self._comm_precision == SparseType.FP8 and pads_fp8 and size > 1)
        ):
            return input_tensor.shape[1], 0
        widths = qcomm_ctx.padded_dim_sum_per_rank = [
            dim + -dim % num_values for dim in dim_per_rank
        ]
        return widths[my_rank], widths[my_rank] - dim_per_rank[my_rank]
