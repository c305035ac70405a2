"""FBGEMM's float codecs, with which TorchRec narrows what it sends between ranks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from serrate._switch.unoffered import refuse
from serrate.embedding.enums import SparseType


class RoundingMode(IntEnum):
    """How FBGEMM's MX4 codec rounds. The float codecs ignore it."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


@dataclass
class QuantizationContext:
    """The settings of FBGEMM's other codecs. TorchRec reads them even for a float codec."""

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


class QuantizedCommCodec:
    """Sends float32 as it is, or times `loss_scale` as float16 or bfloat16.

    The other arguments, and every `ctx`, only matter to codecs that we do not offer.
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
        if precision not in (SparseType.FP32, SparseType.FP16, SparseType.BF16):
            refuse(type(self).__name__, f"the {precision.name} codec")
        if precision == SparseType.FP32 and loss_scale is not None:
            warnings.warn(f"the FP32 codec ignores loss_scale, got {loss_scale}", stacklevel=2)
            loss_scale = None
        self._loss_scale, self._dtype = loss_scale, precision.as_dtype()

    @property
    def quantized_dtype(self) -> torch.dtype:
        return self._dtype

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if self._dtype == torch.float32:
            return input_tensor
        scaled = input_tensor if self._loss_scale is None else input_tensor * self._loss_scale
        return _saturated(scaled, self._dtype)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if input_tensor.dtype != self._dtype:
            raise AssertionError(
                f"decode: input_tensor must be {self._dtype}, got {input_tensor.dtype}"
            )
        # FBGEMM divides before it widens, which rounds once more.
        unscaled = input_tensor if self._loss_scale is None else input_tensor / self._loss_scale
        return unscaled.float()

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        return input_len

    def create_context(self) -> QuantizationContext:
        return QuantizationContext()

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: Sequence[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext | None,
    ) -> tuple[int, int]:
        """Returns the width to send, and how much of that is padding."""
        return input_tensor.shape[0 if input_tensor.dim() == 1 else 1], 0
