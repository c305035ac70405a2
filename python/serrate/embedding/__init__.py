"""FBGEMM's table-batched embeddings: the modules that train and serve, and their functions.

The functions have FBGEMM's argument lists of 2022. Each calls an op in `torch.ops.serrate`, on the
GPU or the CPU. None has a gradient. A lookup ignores `unused`. Without an `output_dtype` it returns
float32, or float64 for such tables.
"""

import torch
from torch import Tensor

from serrate.embedding import _ops  # noqa: F401  It registers the ops.
from serrate.embedding._modules.dense import DenseTableBatchedEmbeddingBagsCodegen
from serrate.embedding._modules.split import (
    DoesNotHavePrefix,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from serrate.embedding._served.layout import rounded_row_size_in_bytes, unpadded_row_size_in_bytes
from serrate.embedding._served.module import IntNBitTableBatchedEmbeddingBagsCodegen, move_optional
from serrate.embedding.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    OptimType,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    UVMCacheStatsIndex,
    WeightDecayMode,
)

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "DoesNotHavePrefix",
    "EmbOptimType",
    "EmbeddingLocation",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "OptimType",
    "PoolingMode",
    "RecordCacheMetrics",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "UVMCacheStatsIndex",
    "WeightDecayMode",
    "dense_embedding_codegen_forward_unweighted_cuda",
    "dense_embedding_codegen_forward_weighted_cuda",
    "dense_embedding_nobag_codegen_forward_unweighted_cuda",
    "get_unique_indices_cuda",
    "lru_cache_find_uncached_cuda",
    "rounded_row_size_in_bytes",
    "split_embedding_codegen_forward_unweighted_cuda",
    "split_embedding_codegen_forward_weighted_cuda",
    "split_embedding_nobag_codegen_forward_unweighted_cuda",
    "transpose_embedding_input",
    "unpadded_row_size_in_bytes",
]

# Pickles must name the public path of a class.
for _class in (
    DenseTableBatchedEmbeddingBagsCodegen,
    DoesNotHavePrefix,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
    move_optional,
):
    _class.__module__ = __name__

_torch_ops = torch.ops.serrate
_FP32 = 0


def _without_stats(locations: Tensor) -> tuple[Tensor, Tensor]:
    """The ops never read `uvm_cache_stats`, so any tensor that is at hand will do."""
    return locations, locations


def dense_embedding_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    unused: int,
) -> Tensor:
    """Pools the bags of `T` features and `B` samples into `[B, total_D]`."""
    tables = dev_weights, weights_offsets, D_offsets, total_D, max_D
    op = _torch_ops.dense_embedding_codegen_forward_unweighted_cuda.default
    return op(*tables, indices, offsets, pooling_mode, _FP32, False)


def dense_embedding_codegen_forward_weighted_cuda(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor,
    unused: int,
) -> Tensor:
    """Pools as the unweighted form does, with each row times its id's weight."""
    tables = dev_weights, weights_offsets, D_offsets, total_D, max_D
    op = _torch_ops.dense_embedding_codegen_forward_weighted_cuda.default
    return op(*tables, indices, offsets, pooling_mode, indice_weights, _FP32, False)


def dense_embedding_nobag_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D: int,
    indices: Tensor,
    offsets: Tensor,
    unused: int,
) -> Tensor:
    """Returns the row of each id, `[N, D]`."""
    op = _torch_ops.dense_embedding_nobag_codegen_forward_unweighted_cuda.default
    return op(dev_weights, weights_offsets, D, indices, offsets, _FP32, False)


def split_embedding_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    lxu_cache_locations: Tensor,
    output_dtype: int,
    unused: int,
) -> Tensor:
    """Pools as the dense form does, with rows on the device, on the host or in the cache."""
    tables = dev_weights, uvm_weights, lxu_cache_weights, weights_placements, weights_offsets
    bags = D_offsets, total_D, max_D, indices, offsets, pooling_mode
    op = _torch_ops.split_embedding_codegen_forward_unweighted_cuda.default
    return op(*tables, *bags, *_without_stats(lxu_cache_locations), output_dtype, False)


def split_embedding_codegen_forward_weighted_cuda(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor,
    lxu_cache_locations: Tensor,
    output_dtype: int,
    unused: int,
) -> Tensor:
    """Pools as the unweighted form does, with each row times its id's weight."""
    tables = dev_weights, uvm_weights, lxu_cache_weights, weights_placements, weights_offsets
    bags = D_offsets, total_D, max_D, indices, offsets, pooling_mode, indice_weights
    op = _torch_ops.split_embedding_codegen_forward_weighted_cuda.default
    return op(*tables, *bags, *_without_stats(lxu_cache_locations), output_dtype, False)


def split_embedding_nobag_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    D: int,
    indices: Tensor,
    offsets: Tensor,
    lxu_cache_locations: Tensor,
    unused: int,
) -> Tensor:
    """Returns the row of each id, `[N, D]`, from the device, the host or the cache."""
    tables = dev_weights, uvm_weights, lxu_cache_weights, weights_placements, weights_offsets
    bags = D, indices, offsets
    op = _torch_ops.split_embedding_nobag_codegen_forward_unweighted_cuda.default
    return op(*tables, *bags, *_without_stats(lxu_cache_locations), _FP32, False)


def get_unique_indices_cuda(
    linear_indices: Tensor, max_indices: int, compute_count: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the distinct ids in order, their number, and their counts. Zeros fill the rest."""
    return _torch_ops.get_unique_indices.default(linear_indices, max_indices, compute_count)


def lru_cache_find_uncached_cuda(
    unique_indices: Tensor,
    unique_indices_length: Tensor,
    max_indices: int,
    lxu_cache_state: Tensor,
    time_stamp: int,
    lru_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Stamps the hits, and returns sets and ids: the misses by set, and then all else."""
    return _torch_ops.lru_cache_find_uncached.default(
        unique_indices, unique_indices_length, max_indices, lxu_cache_state, time_stamp, lru_state
    )


def transpose_embedding_input(
    hash_size_cumsum: Tensor,
    total_hash_size_bits: int,
    indices: Tensor,
    offsets: Tensor,
    nobag: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Runs the op of this name, but a pooled id's info is the number of its bag, `t * B + b`."""
    return _torch_ops._transpose_embedding_input__2022.default(
        hash_size_cumsum, total_hash_size_bits, indices, offsets, nobag
    )
