//! The two ways in from outside the ops: Rust programs on tch, and what Python's modules ask of Rust.

#[cfg(feature = "python")]
pub mod python;
#[cfg(feature = "tch")]
pub mod tch;
