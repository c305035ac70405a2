//! Table-batched embeddings: one call looks up the bags of many features. Beside the lookups are
//! their backward pass, and the ops that prepare their ids and their tables.

#[cfg(feature = "tch")]
mod api;
mod backward;
mod bags;
mod batch;
mod buffer;
mod cache;
mod columns;
mod faults;
mod format;
mod host_memory;
mod index;
mod int8;
mod lookup;
#[cfg(feature = "tch")]
mod seed;
mod segments;
#[cfg(feature = "tch")]
mod training;

#[cfg(feature = "tch")]
pub use self::{api::*, cache::api::*, training::*};

use crate::torch::Op;

pub(crate) fn ops() -> impl Iterator<Item = &'static Op> {
    const OF_MODULES: &[Op] = &[lookup::FORWARD, segments::LAY_OUT];
    [lookup::OPS, OF_MODULES, backward::OPS, int8::OPS, index::OPS, cache::OPS, host_memory::OPS]
        .into_iter()
        .flatten()
}
