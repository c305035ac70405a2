//! Jagged tensors: `values [R, D]`, cut into nested segments by one or more levels of offsets.

mod convert;
mod cumsum;

use crate::torch::Op;

pub const OPS: &[Op] = &[
    convert::TO_DENSE,
    convert::TO_JAGGED,
    cumsum::INCLUSIVE,
    cumsum::EXCLUSIVE,
    cumsum::COMPLETE,
];
