//! Fast PyTorch ops for sparse and jagged data.
//!
//! Each op is a schema beside a safe function that checks its arguments, allocates its outputs and
//! runs a CPU kernel or a CUDA launcher. `docs/architecture.md` is the tour.

// Python is the ops' only caller.
#![cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]

mod check;
mod cuda;
mod divisor;
mod error;
mod layout;
#[cfg(feature = "python")]
mod python;
mod torch;

mod embedding;
mod features;
mod fp8;
mod jagged;

fn ops() -> impl Iterator<Item = &'static torch::Op> {
    [embedding::OPS, features::OPS, fp8::OPS, jagged::OPS].into_iter().flatten()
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
