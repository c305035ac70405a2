"""TensorRT-LLM's quantisation of its indexer's rows, and the cache that keeps them."""

from serrate.fp8._ops import fused_cat_fp4, fused_cat_fp8, indexer_k_cache_scatter_op

__all__ = ["fused_cat_fp4", "fused_cat_fp8", "indexer_k_cache_scatter_op"]
