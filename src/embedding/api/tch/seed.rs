//! Draws the seed of stochastic rounding, for Rust programs. Python draws its own.

use crate::error::Result;
use crate::torch::tch::{Input, Output};
use crate::torch::{DType, Tensor};

/// There is a seed only if rows of the dtype `source` can lose bits when they are stored in `tables`.
pub fn seed_for(tables: &Tensor, source: DType, is_stochastic: bool) -> Result<Option<Tensor>> {
    if !is_stochastic || [DType::F32, source].contains(&tables.dtype()) {
        return Ok(None);
    }
    let mut seed = Tensor::empty(&[1], DType::I64, tables.device())?.into_tch();
    seed.f_random_to_(1 << 62)?.own("seed").map(Some)
}
