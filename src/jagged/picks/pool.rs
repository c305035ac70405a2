//! Pools the picked rows of each segment, and computes the table's gradient.

use super::{Entries, check_picks, segment_ids};
use crate::common::check;
use crate::cuda::upload;
use crate::error::{Result, invalid};
use crate::jagged::range::offsets_range;
use crate::jagged::shape;
use crate::torch::{Op, Str, Tensor, op};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Sum,
    Mean,
    /// Every entry is a segment of its own.
    Tile,
}

impl Mode {
    fn named(name: &Str) -> Result<Self> {
        match name.as_bytes() {
            b"sum" => Ok(Self::Sum),
            b"mean" => Ok(Self::Mean),
            b"tile" => Ok(Self::Tile),
            other => Err(invalid!(
                "Invalid mode: {}. mode must be sum, mean or tile",
                String::from_utf8_lossy(other)
            )),
        }
    }
}

pub const POOL: Op = op!(
    "_segment_reduce_forward(Tensor emb, Tensor? weight, Tensor reverse_indices, Tensor offsets, \
     str mode) -> Tensor",
    pool,
);

pub fn pool(
    table: &Tensor,
    weights: Option<&Tensor>,
    picks: &Tensor,
    offsets: &Tensor,
    mode: &Str,
) -> Result<Tensor> {
    let (mode, device) = (Mode::named(mode)?, table.device());
    let entries = Entries::new(("emb", table), picks.numel(), Some(picks), weights)?;
    check_picks("reverse_indices", picks, table.sizes()[0], device)?;
    shape::level("offsets", offsets, entries.count, device)?;
    if mode != Mode::Tile {
        return entries.sum(None, offsets, mode == Mode::Mean);
    }
    let one_each = offsets_range(&upload(&[0_i64], device)?, entries.count as i64 + 1)?;
    entries.sum(None, &one_each, false)
}

pub const POOL_GRADIENT: Op = op!(
    "_segment_reduce_backward(Tensor grad, Tensor? weight, Tensor reverse_indices, \
     Tensor offsets, SymInt unique_size, str mode) -> Tensor",
    pool_gradient,
);

pub fn pool_gradient(
    grad: &Tensor,
    weights: Option<&Tensor>,
    picks: &Tensor,
    offsets: &Tensor,
    num_rows: i64,
    mode: &Str,
) -> Result<Tensor> {
    let (mode, num_rows) = (Mode::named(mode)?, check::size("unique_size", num_rows)?);
    let entries = Entries::new(("grad", grad), picks.numel(), None, weights)?;
    check_picks("reverse_indices", picks, num_rows, grad.device())?;
    let num_segments = shape::level("offsets", offsets, entries.count, grad.device())?;
    let num_results = if mode == Mode::Tile { entries.count } else { num_segments };
    check::sizes("grad", grad, &[num_results, grad.sizes()[1]])?;
    if mode == Mode::Tile {
        return entries.scatter(picks, num_rows);
    }
    let segments = segment_ids(offsets, Some(entries.count as i64))?;
    let mean_offsets = (mode == Mode::Mean).then_some(offsets);
    Entries { picks: Some(&segments), mean_offsets, ..entries }.scatter(picks, num_rows)
}
