//! RecIS's fused feature ops, which transform many columns in one launch.

// An op on lists comes twice. Traced graphs name the private twin, whose fake kernel may do what
// that of an op with upstream's name may not.
//
// The `_packed` ops serve the modules of `python/serrate/_packed.py`.

#[cfg(feature = "tch")]
mod api;
mod bucketize;
mod columns;
mod cpu;
mod cuda;
mod decimal;
mod hash;
mod ids;
mod multi_hash;
mod number_mask;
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
    multi_hash::MULTI_HASH,
    multi_hash::MULTI_HASH_TRACED,
    multi_hash::MULTI_HASH_STACKED,
    multi_hash::PACKED,
    number_mask::MASK,
    number_mask::MASK_TRACED,
    number_mask::MASK_ANY_RANK,
    number_mask::MASK_ANY_RANK_TRACED,
    number_mask::PACKED,
    string_mask::MASK,
    string_mask::MASK_TRACED,
    string_mask::PACKED,
];
