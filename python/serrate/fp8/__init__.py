"""TensorRT-LLM's FP8 quantisation."""

import torch
from torch import Tensor

from serrate.fp8 import _ops  # noqa: F401  It registers the ops.

__all__ = ["fused_cat_fp8"]


def fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Joins bfloat16 `pe [..., P]` and `nope [..., 128 - P]`, and quantises each row.

    Returns `out`, float8_e4m3fn `[M, 128]`, and `scale`, float32 `[M, 1]`, where M is the product
    of the leading dims. `out * scale` approximates the input. With `use_ue8m0`, each scale is
    rounded up to a power of two.
    """
    return torch.ops.serrate.fused_cat_fp8.default(pe, nope, use_ue8m0)
