//! Turns raw 64-bit ids into rows: for keyed tables, and for FBGEMM's zero-collision hashing.

pub mod index;
mod misses;
pub mod rows;
#[allow(unsafe_code)]
pub mod tables;
pub mod zch;

use crate::torch::Op;

pub const OPS: &[Op] = &[index::FIND, index::INSERT, rows::ROWS, zch::FIND, zch::INSERT, zch::HASH];
