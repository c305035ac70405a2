//! Jagged tensors: `values [R, D]`, cut into nested segments by one or more levels of offsets.
//!
//! The first level has `B + 1` entries, each level indexes the segments of the next, and the last
//! indexes rows. The dense form is `[B, L1, .., Ln, D]`: a segment longer than its `Lk` keeps its
//! first entries, and a shorter one is padded on the right. A row without a dense position is
//! *dropped*.

#[cfg(feature = "tch")]
mod api;
mod bmm;
mod convert;
mod cuda;
mod cumsum;
mod elementwise;
mod fit;
mod gather;
mod matmul;
mod pack;
mod picks;
mod range;
mod reduce;
mod rows;
mod select;
mod selection;
mod shape;
mod splice;

#[cfg(feature = "tch")]
pub use api::*;

use crate::torch::Op;

/// The private ops are the kernels that Python wraps with their gradients.
pub(crate) const OPS: &[Op] = &[
    bmm::BY_DENSE,
    bmm::BY_JAGGED,
    convert::TO_DENSE,
    convert::TO_DENSE_WITHOUT_DEFAULT,
    convert::MATRIX_TO_DENSE,
    convert::VECTOR_TO_DENSE,
    convert::TO_JAGGED,
    cumsum::INCLUSIVE,
    cumsum::EXCLUSIVE,
    cumsum::COMPLETE,
    cumsum::BATCHED_COMPLETE,
    elementwise::ADD_TO_DENSE,
    elementwise::ADD,
    elementwise::ADD_BOTH,
    elementwise::MULTIPLY,
    elementwise::PADDED_PRODUCT,
    elementwise::TO_DENSE_WITH,
    elementwise::TO_JAGGED_WITH,
    elementwise::COMBINE_VALUES,
    fit::TO_DENSE,
    fit::TO_RAGGED,
    matmul::WEIGHTED_SUMS,
    matmul::DOT_PRODUCTS,
    matmul::OUTER_PRODUCTS,
    pack::PACK,
    pack::UNPACK,
    pack::PAD_KEYS,
    picks::GATHER,
    picks::POOL,
    picks::POOL_GRADIENT,
    picks::SEGMENT_IDS,
    picks::SEGMENT_MEAN,
    picks::SEGMENT_SUM,
    picks::TILE,
    picks::TILE_GRADIENT,
    range::OFFSETS_RANGE,
    range::LENGTHS_RANGE,
    reduce::REDUCE,
    reduce::SOFTMAX,
    reduce::SOFTMAX_GRADIENT,
    select::SELECT,
    select::INDEX_ADD,
    splice::BROADCAST,
    splice::CONCAT,
    splice::MASKED_SELECT,
    splice::SLICE,
    splice::SLICE_INTO,
    splice::SPLICE,
    splice::SPLIT,
    splice::TRUNCATE,
];
