//! Gives each segment a fixed number of rows: those that its first entries pick, and zeros.

use super::{Entries, Tiles, check_picks, cpu, cuda};
use crate::common::check::{self, Item};
use crate::cuda::upload;
use crate::error::{Result, ensure};
use crate::jagged::gather::Gather;
use crate::jagged::shape;
use crate::torch::{DType, Device, Op, Tensor, op};

impl<'a> Tiles<'a> {
    fn new(
        features: &'a Tensor,
        pads_left: Option<&'a Tensor>,
        (indices, offsets): (&'a Tensor, &'a Tensor),
        num_table_rows: usize,
    ) -> Result<Self> {
        let device = features.device();
        check_picks("indices", indices, num_table_rows, device)?;
        shape::level("offset", offsets, indices.numel(), device)?;
        if let Some(sides) = pads_left {
            check::device("left_pad", sides, device)?;
            check::dtype("left_pad", sides, &[DType::Bool])?;
            check::count(
                "left_pad",
                sides.numel(),
                features.numel() / 3 - 1,
                "one for each feature",
            )?;
        }
        Ok(Self {
            features,
            pads_left: pads_left.map(Tensor::contiguous).transpose()?,
            indices,
            offsets,
        })
    }

    /// Returns the row of the table that each of `num_rows` rows picks.
    fn picks(&self, num_rows: usize) -> Result<Tensor> {
        let mut picks = Tensor::empty(&[num_rows], self.indices.dtype(), self.indices.device())?;
        ensure!(
            num_rows == 0 || self.features.numel() > 3,
            "batch_seq must have a feature for the {num_rows} rows, got none"
        );
        match picks.device() {
            _ if picks.is_empty() => {}
            Device::Cpu => cpu::tile_picks(self, &mut picks)?,
            Device::Cuda(gpu) => cuda::tile_picks(gpu, self, &mut picks)?,
        }
        Ok(picks)
    }
}

pub const TILE: Op = op!(
    "_ragged_tile(Tensor table, SymInt[] batch, SymInt[] seq, Tensor indices, Tensor offset, \
     Tensor? left_pad) -> (Tensor, Tensor, Tensor)",
    tile,
);

/// Returns the rows, the table of features, and the picks.
pub fn tile(
    table: &Tensor,
    batch_sizes: &[i64],
    lengths: &[i64],
    indices: &Tensor,
    offsets: &Tensor,
    pads_left: Option<&Tensor>,
) -> Result<(Tensor, Tensor, Tensor)> {
    let [num_table_rows, width] = shape::matrix("table", table)?;
    check::same_length(("batch", batch_sizes.len()), ("seq", lengths.len()))?;
    let (mut features, mut num_segments, mut num_rows) = (vec![0; 3], 0_i64, 0_i64);
    for (feature, (&batch_size, &length)) in batch_sizes.iter().zip(lengths).enumerate() {
        check::size(Item("batch", feature), batch_size)?;
        check::size(Item("seq", feature), length)?;
        num_segments = num_segments.saturating_add(batch_size);
        num_rows = num_rows.saturating_add(batch_size.saturating_mul(length));
        features.extend([num_segments, num_rows, length]);
    }
    let features = upload(&features, table.device())?;
    let tiles = Tiles::new(&features, pads_left, (indices, offsets), num_table_rows)?;
    let expected = num_segments as usize + 1;
    check::count("offset", offsets.numel(), expected, "one more than the sum of batch")?;
    let picks = tiles.picks(num_rows as usize)?;
    drop(tiles);
    Ok((Gather::pick(table, &picks, &[picks.numel(), width]).copy()?, features, picks))
}

pub const TILE_GRADIENT: Op = op!(
    "_ragged_tile_back(Tensor dy, Tensor batch_seq, SymInt num_rows, Tensor indices, \
     Tensor offset, Tensor? left_pad) -> (Tensor, Tensor)",
    tile_gradient,
);

/// Returns the table's gradient, and the picks.
pub fn tile_gradient(
    grad: &Tensor,
    features: &Tensor,
    num_table_rows: i64,
    indices: &Tensor,
    offsets: &Tensor,
    pads_left: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    let num_table_rows = check::size("the rows of the table", num_table_rows)?;
    let [count, _] = shape::matrix("dy", grad)?;
    check::indices("batch_seq", features, grad.device())?;
    let len = features.numel();
    ensure!(
        len > 0 && len.is_multiple_of(3),
        "batch_seq must have three entries for each feature and three more, got {len}"
    );
    let tiles = Tiles::new(features, pads_left, (indices, offsets), num_table_rows)?;
    if grad.device() == Device::Cpu {
        let expected = features.indices()?[len - 2];
        ensure!(
            expected == count as i64,
            "dy must have the {expected} rows of batch_seq, got {count}"
        );
    }
    let picks = tiles.picks(count)?;
    Ok((Entries::new(("dy", grad), count, None, None)?.scatter(&picks, num_table_rows)?, picks))
}
