//! FBGEMM's six schemas, each turned into a [`FbgemmLookup`].
//!
//! One kernel serves every width, so none needs `max_D` or `is_experimental`. And `uvm_cache_stats`
//! only promises hits, which costs us nothing to find out.

#![expect(clippy::too_many_arguments, reason = "FBGEMM's schemas")]

use super::{FbgemmLookup, SplitTensors, module, served};
use crate::error::Result;
use crate::torch::{Op, Tensor, op};

pub const OPS: &[Op] = &[
    module::FORWARD,
    served::OF_FBGEMM,
    served::OF_MODULE,
    op!(
        "dense_embedding_codegen_forward_unweighted_cuda(Tensor dev_weights, \
         Tensor weights_offsets, Tensor D_offsets, SymInt total_D, SymInt max_D, Tensor indices, \
         Tensor offsets, int pooling_mode, int output_dtype, bool is_experimental) -> Tensor",
        dense_unweighted,
    ),
    op!(
        "dense_embedding_codegen_forward_weighted_cuda(Tensor dev_weights, \
         Tensor weights_offsets, Tensor D_offsets, SymInt total_D, SymInt max_D, Tensor indices, \
         Tensor offsets, int pooling_mode, Tensor indice_weights, int output_dtype, \
         bool is_experimental) -> Tensor",
        dense_weighted,
    ),
    op!(
        "dense_embedding_nobag_codegen_forward_unweighted_cuda(Tensor dev_weights, \
         Tensor weights_offsets, SymInt D, Tensor indices, Tensor offsets, int output_dtype, \
         bool is_experimental) -> Tensor",
        dense_unpooled,
    ),
    op!(
        "split_embedding_codegen_forward_unweighted_cuda(Tensor dev_weights, Tensor uvm_weights, \
         Tensor lxu_cache_weights, Tensor weights_placements, Tensor weights_offsets, \
         Tensor D_offsets, SymInt total_D, SymInt max_D, Tensor indices, Tensor offsets, \
         int pooling_mode, Tensor lxu_cache_locations, Tensor uvm_cache_stats, int output_dtype, \
         bool is_experimental) -> Tensor",
        split_unweighted,
    ),
    op!(
        "split_embedding_codegen_forward_weighted_cuda(Tensor dev_weights, Tensor uvm_weights, \
         Tensor lxu_cache_weights, Tensor weights_placements, Tensor weights_offsets, \
         Tensor D_offsets, SymInt total_D, SymInt max_D, Tensor indices, Tensor offsets, \
         int pooling_mode, Tensor indice_weights, Tensor lxu_cache_locations, \
         Tensor uvm_cache_stats, int output_dtype, bool is_experimental) -> Tensor",
        split_weighted,
    ),
    op!(
        "split_embedding_nobag_codegen_forward_unweighted_cuda(Tensor dev_weights, \
         Tensor uvm_weights, Tensor lxu_cache_weights, Tensor weights_placements, \
         Tensor weights_offsets, SymInt D, Tensor indices, Tensor offsets, \
         Tensor lxu_cache_locations, Tensor uvm_cache_stats, int output_dtype, \
         bool is_experimental) -> Tensor",
        split_unpooled,
    ),
];

fn dense_unweighted(
    dev_weights: &Tensor,
    weights_offsets: &Tensor,
    dim_offsets: &Tensor,
    total_dim: i64,
    _max_dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    pooling_mode: i64,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    FbgemmLookup { dev_weights, split: None, weights_offsets, ids, offsets, output_dtype }.pool(
        dim_offsets,
        total_dim,
        pooling_mode,
        None,
    )
}

fn dense_weighted(
    dev_weights: &Tensor,
    weights_offsets: &Tensor,
    dim_offsets: &Tensor,
    total_dim: i64,
    _max_dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    pooling_mode: i64,
    sample_weights: &Tensor,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    FbgemmLookup { dev_weights, split: None, weights_offsets, ids, offsets, output_dtype }.pool(
        dim_offsets,
        total_dim,
        pooling_mode,
        Some(sample_weights),
    )
}

fn dense_unpooled(
    dev_weights: &Tensor,
    weights_offsets: &Tensor,
    dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    FbgemmLookup { dev_weights, split: None, weights_offsets, ids, offsets, output_dtype }
        .gather(dim)
}

fn split_unweighted(
    dev_weights: &Tensor,
    uvm_weights: &Tensor,
    cache_weights: &Tensor,
    placements: &Tensor,
    weights_offsets: &Tensor,
    dim_offsets: &Tensor,
    total_dim: i64,
    _max_dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    pooling_mode: i64,
    cache_locations: &Tensor,
    _cache_stats: &Tensor,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    let split = Some(SplitTensors { uvm_weights, placements, cache_weights, cache_locations });
    FbgemmLookup { dev_weights, split, weights_offsets, ids, offsets, output_dtype }.pool(
        dim_offsets,
        total_dim,
        pooling_mode,
        None,
    )
}

fn split_weighted(
    dev_weights: &Tensor,
    uvm_weights: &Tensor,
    cache_weights: &Tensor,
    placements: &Tensor,
    weights_offsets: &Tensor,
    dim_offsets: &Tensor,
    total_dim: i64,
    _max_dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    pooling_mode: i64,
    sample_weights: &Tensor,
    cache_locations: &Tensor,
    _cache_stats: &Tensor,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    let split = Some(SplitTensors { uvm_weights, placements, cache_weights, cache_locations });
    FbgemmLookup { dev_weights, split, weights_offsets, ids, offsets, output_dtype }.pool(
        dim_offsets,
        total_dim,
        pooling_mode,
        Some(sample_weights),
    )
}

fn split_unpooled(
    dev_weights: &Tensor,
    uvm_weights: &Tensor,
    cache_weights: &Tensor,
    placements: &Tensor,
    weights_offsets: &Tensor,
    dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    cache_locations: &Tensor,
    _cache_stats: &Tensor,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    let split = Some(SplitTensors { uvm_weights, placements, cache_weights, cache_locations });
    FbgemmLookup { dev_weights, split, weights_offsets, ids, offsets, output_dtype }.gather(dim)
}
