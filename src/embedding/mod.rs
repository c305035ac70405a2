//! Table-batched embeddings: one call looks up the bags of many features. Beside the lookups are
//! the ops that prepare their ids, and their tables.

#[cfg(feature = "tch")]
mod api;
mod bags;
mod format;
mod host_memory;
mod index;
mod int8;
mod lookup;

#[cfg(feature = "tch")]
pub use api::*;

use crate::torch::Op;

pub(crate) fn ops() -> impl Iterator<Item = &'static Op> {
    [lookup::OPS, int8::OPS, index::OPS, host_memory::OPS].into_iter().flatten()
}
