//! RecIS's fused feature ops, which transform many columns in one launch.
//!
//! Each op comes twice. The public one returns parts of one allocation. The private one allocates
//! each output on its own, because tracing assumes that outputs share no storage.

mod bucketize;
mod columns;
mod modulo;

use crate::torch::Op;

pub const OPS: &[Op] =
    &[bucketize::BUCKETIZE, bucketize::BUCKETIZE_TRACED, modulo::MODULO, modulo::MODULO_TRACED];
