//! RecIS's fused feature ops, which transform many columns in one launch.
//!
//! Each op's module has its schemas, its checks and its CPU kernel. `cuda` has the launches that
//! share the kernel for columns.

// Each op on lists also has a private `_TRACED` copy, which traced graphs call. Its fake kernel may
// do what the fake kernel of an op with upstream's name may not.
//
// The `_packed` ops take all columns in one tensor, and serve the Python modules.

#[cfg(feature = "tch")]
mod api;
mod bucketize;
mod columns;
mod cpu;
mod cross;
#[allow(unsafe_code)]
mod cuda;
mod cutoff;
mod decimal;
mod hash;
mod ids;
mod merge;
mod multi_hash;
mod number_mask;
mod operands;
mod partition;
mod sorted;
mod string_mask;
mod strings;

#[cfg(feature = "tch")]
pub use api::*;

use crate::torch::Op;

pub(crate) const OPS: &[Op] = &[
    bucketize::BUCKETIZE,
    bucketize::BUCKETIZE_TRACED,
    bucketize::PACKED,
    cross::CROSS,
    cutoff::ONE_LEVEL,
    cutoff::TWO_LEVELS,
    decimal::TO_STRING,
    decimal::TO_STRING_TRACED,
    hash::HASH,
    hash::HASH_TRACED,
    ids::MODULO,
    ids::MODULO_TRACED,
    ids::MODULO_BY_LIST,
    ids::PACKED_MODULO,
    ids::ENCODE,
    ids::ENCODE_TRACED,
    ids::ENCODE_BY_LIST,
    ids::PACKED_ENCODE,
    merge::MERGE,
    merge::MERGE_TRACED,
    multi_hash::MULTI_HASH,
    multi_hash::MULTI_HASH_TRACED,
    multi_hash::MULTI_HASH_STACKED,
    multi_hash::PACKED,
    number_mask::MASK,
    number_mask::MASK_TRACED,
    number_mask::MASK_ANY_RANK,
    number_mask::MASK_ANY_RANK_TRACED,
    number_mask::PACKED,
    partition::PARTITION,
    string_mask::MASK,
    string_mask::MASK_TRACED,
    string_mask::PACKED,
];
