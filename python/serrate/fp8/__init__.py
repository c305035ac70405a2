"""TensorRT-LLM's FP8 quantisation."""

from serrate.fp8._ops import fused_cat_fp8

__all__ = ["fused_cat_fp8"]
