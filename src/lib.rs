//! Fast PyTorch ops for sparse and jagged data.
//!
//! With the feature `tch`, the [`jagged`], [`embedding`], [`features`] and [`fp8`] ops are
//! functions on `tch::Tensor`, which copy no input and need no Python. They run on the CPU, or on
//! the tensors' GPU and libtorch's current stream. They record no gradient, so they refuse a tensor
//! that is waiting for one.
//!
//! Inside, each op is a schema beside a safe function that checks its arguments, allocates its
//! outputs and runs a CPU kernel or a CUDA launcher. `docs/architecture.md` is the tour.

// Only Python reaches every op.
#![cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]

mod check;
mod cuda;
mod divisor;
mod error;
mod layout;
mod list;
mod number;
mod offsets;
mod prefetch;
#[cfg(feature = "python")]
mod python;
mod sort;
mod sparse;
mod torch;

pub mod embedding;
pub mod features;
pub mod fp8;
pub mod jagged;

#[cfg(feature = "tch")]
pub use torch::tch::Error;

fn ops() -> impl Iterator<Item = &'static torch::Op> {
    [features::OPS, fp8::OPS, jagged::OPS, sparse::OPS]
        .into_iter()
        .flatten()
        .chain(embedding::ops())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_schema_matches_its_function() {
        for op in super::ops() {
            op.check_signature().unwrap();
        }
    }
}
