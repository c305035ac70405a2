//! Fast PyTorch ops for sparse and jagged data.
//!
//! With the feature `tch`, the [`jagged`], [`embedding`], [`sparse`], [`features`] and [`fp8`] ops
//! are functions on `tch::Tensor`, which share the tensors' memory and need no Python. They run on
//! the CPU, or on the tensors' GPU and libtorch's current stream. They record no gradient, so they
//! refuse a tensor that is waiting for one. `embedding::Tables` trains embeddings.
//!
//! ```
//! # #[cfg(feature = "tch")] {
//! use serrate::jagged;
//! use tch::Tensor;
//!
//! let device = serrate::cuda_if_available();
//! let values = Tensor::from_slice(&[1, 2, 3]).to(device);
//! let lengths = Tensor::from_slice(&[1, 2]).to(device);
//!
//! let offsets = jagged::asynchronous_complete_cumsum(&lengths)?;
//! let dense = jagged::jagged_to_padded_dense(&values, &[&offsets], &[2], -1.0)?;
//! assert_eq!(dense, Tensor::from_slice2(&[[1, -1], [2, 3]]).to(device));
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A search for an op's name in Python finds its function. `docs/reference/rust.md` has the set-up,
//! and the differences from Python.
//!
//! Inside, each op is a schema beside a safe function that checks its arguments, allocates its
//! outputs and runs a CPU kernel or a CUDA launcher. `docs/internals/architecture.md` is the tour.

// The modules that may use `unsafe` say so: those that speak to PyTorch or the driver, and each
// `cuda.rs`, which launches kernels.
#![deny(unsafe_code)]
// Only Python reaches every op.
#![cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]

mod common;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod driver;
mod error;
mod list;
#[cfg(feature = "python")]
mod python;
#[cfg(feature = "python")]
#[allow(unsafe_code)]
mod server;
#[allow(unsafe_code)]
mod torch;

pub mod embedding;
pub mod features;
pub mod fp8;
pub mod jagged;
pub mod sparse;

#[cfg(feature = "tch")]
pub use torch::tch::{Error, cuda_if_available};

#[cfg(all(doctest, feature = "tch"))]
#[doc = include_str!("../docs/reference/rust.md")]
struct Guide;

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
