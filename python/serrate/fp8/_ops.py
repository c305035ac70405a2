"""The FP8 ops."""

import math

import torch
from torch import Tensor

from serrate._core import public


def _fake_fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    num_rows = math.prod(pe.shape[:-1])
    return (
        pe.new_empty(num_rows, 128, dtype=torch.float8_e4m3fn),
        pe.new_empty(num_rows, 1, dtype=torch.float32),
    )


@public.native(
    _fake_fused_cat_fp8,
    public.Replaces("trtllm", "[Takes more layouts and widths](ops.md#fp8)"),
    no_derivative_for=("pe", "nope"),
)
def fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Concatenates two tensors into rows of 128, and quantises each row to FP8 with its own scale.

    A row's scale is `max(|row|, 1e-12) / 448`, ignoring NaN. There is no gradient.

    Args:
        pe: bfloat16 `[..., P]`, with two or more dims. The last dim has stride 1.
        nope: bfloat16 `[..., 128 - P]`, likewise.
        use_ue8m0: Whether to round each scale up to a power of two.

    Returns:
        `out`, float8_e4m3fn `[M, 128]`, and `scale`, float32 `[M, 1]`, where `M` is the product of
        the leading dims. `out * scale` approximates the input.

    Example:
        >>> pe, nope = torch.full((1, 64), 896.0).bfloat16(), torch.ones(1, 64).bfloat16()
        >>> out, scale = ops.fused_cat_fp8(pe, nope)
        >>> out[0, 0].item(), out[0, 64].item(), scale.item()
        (448.0, 0.5, 2.0)
    """
