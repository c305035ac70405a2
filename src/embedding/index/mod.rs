//! Ops on ids alone: they sort, deduplicate and check them.

pub mod bounds;
mod runs;
pub mod sorts;
pub mod transpose;
pub mod unique;

pub use runs::{RunOutputs, Runs};

use crate::torch::Op;

pub const OPS: &[Op] = &[
    bounds::CHECK,
    sorts::RADIX_SORT,
    sorts::WARP_SORT,
    transpose::TRANSPOSE,
    transpose::TRANSPOSE_WITH_BAG_NUMBERS,
    unique::UNIQUE,
    unique::UNIQUE_WITH_POSITIONS,
];
