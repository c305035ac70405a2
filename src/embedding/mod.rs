//! Table-batched embeddings: one call looks up the bags of many features. Beside the lookups are
//! their backward pass, and the ops that prepare their ids and their tables.

// The layers, from the bottom up. Each imports only those in the groups above it.
mod tables;

mod batch;

mod index;
mod keyed;
mod quantize;

mod cache;

mod backward;
mod lookup;

pub(crate) mod api;

#[cfg(feature = "tch")]
pub use api::tch::*;

use crate::torch::Op;

pub(crate) fn ops() -> impl Iterator<Item = &'static Op> {
    [
        tables::OPS,
        batch::OPS,
        index::OPS,
        keyed::OPS,
        quantize::OPS,
        quantize::codecs::OPS,
        cache::OPS,
        backward::OPS,
        backward::KEPT_OPS,
        lookup::OPS,
    ]
    .into_iter()
    .flatten()
}
