//! The ops with which TorchRec moves features: between keys, between ranks, and into groups.
//!
//! On the CPU an index, a length or an offset that is out of range is an error. On a GPU the host
//! cannot see them without waiting, so what they name counts as empty, or as zeros.

#[cfg(feature = "tch")]
mod api;
mod bucketize;
mod columns;
mod invert;
mod offsets;
mod regroup;
mod rows;
mod segments;
mod sums;
mod table;
mod unique;

#[cfg(feature = "tch")]
pub use api::*;

use crate::torch::Op;

/// The private ones are the gradient-free kernels behind `python/serrate/_ops/sparse/`.
pub(crate) const OPS: &[Op] = &[
    bucketize::BUCKETIZE,
    columns::PERMUTE_POOLED,
    columns::PERMUTE_MULTI,
    invert::INVERT,
    regroup::REGROUP_ARGUMENTS,
    rows::BATCH_SELECT,
    rows::GROUP_SELECT,
    segments::EXPAND,
    segments::PERMUTE_1D,
    segments::PERMUTE_2D,
    segments::PERMUTE_2D_FLAT,
    segments::SELECT_BY_KEY,
    segments::SELECT_BY_OFFSETS,
    sums::SEGMENT_SUMS,
    unique::UNIQUE,
];
