//! The ops with which TorchRec moves features: between keys, between ranks, and into groups.
//!
//! On the CPU, an index, a length or an offset that is out of range is an error. On a GPU, the host
//! cannot see those without waiting, so whatever they refer to counts as empty, or as zeros.
//!
//! A *pick* is an index that selects a segment or a row, as opposed to an embedding's id.

#[cfg(feature = "tch")]
mod api;
mod bucketize;
mod columns;
#[allow(unsafe_code)]
mod cuda;
mod invert;
mod offsets;
mod regroup;
mod reorder;
mod rows;
mod segments;
mod sums;
mod unique;

#[cfg(feature = "tch")]
pub use api::*;

use crate::torch::Op;

/// The private ops have no gradient. Python wraps them in the public ops that do.
pub(crate) const OPS: &[Op] = &[
    bucketize::BUCKETIZE,
    bucketize::BUCKETIZE_FOR_INFERENCE,
    columns::PERMUTE_POOLED,
    columns::PERMUTE_MULTI,
    invert::INVERT,
    regroup::REGROUP_ARGUMENTS,
    reorder::LENGTHS,
    reorder::VALUES,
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
