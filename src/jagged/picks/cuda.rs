//! Launches `csrc/jagged/picks.cu`, and the picked sum of `reduce.cu`.

use super::{Entries, Tiles};
use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::jagged::cuda::{JaggedOutput, StridedMatrix};
use crate::jagged::matmul::Matmul;
use crate::jagged::matmul::cuda::{PICKED_SUM, Picks, Reduction};
use crate::torch::{DType, Tensor};

cuda::declarations!("jagged/picks.cu");

/// A gradient's windows suit a row that has one in this many entries, as popular rows do.
const HOTTEST_SHARE: usize = 256;

pub fn sum(
    gpu: i32,
    entries: &Entries,
    order: Option<&Tensor>,
    segments: &Matmul,
    take_mean: bool,
    sums: &mut Tensor,
) -> Result<()> {
    let column =
        |weights: &Tensor| StridedMatrix::new(weights.as_ptr(), weights.stride_bytes(0), 0);
    let picks = Picks {
        order: Indices::optional(order),
        rows: Indices::optional(entries.picks),
        num_rows: entries.table.sizes()[0],
        weights: entries.weights.map(column).unwrap_or_default(),
        mean_offsets: Indices::optional(entries.mean_offsets),
    };
    let longest = order.map(|_| entries.count / HOTTEST_SHARE);
    let reduction = Reduction { picks: Some(picks), longest, take_mean, ..PICKED_SUM };
    reduction.launch(gpu, segments, entries.table, sums)
}

pub fn target_keys(gpu: i32, targets: &Tensor, num_rows: usize, keys: &mut Tensor) -> Result<()> {
    let args = TargetsArgs { ids: Indices::of(targets), num_rows, keys: MutableIndices::of(keys) };
    // SAFETY: both lists are on `gpu`, and equally long.
    unsafe { cuda::launch(gpu, serrate_target_keys, &args) }
}

pub fn shares(
    gpu: i32,
    weights: &Tensor,
    sums: &Tensor,
    targets: &Tensor,
    shares: &mut Tensor,
) -> Result<()> {
    let args = SharesArgs {
        weights: weights.as_ptr(),
        sums: sums.as_ptr(),
        num_sums: sums.numel(),
        ids: Indices::of(targets),
        shares: shares.as_mut_ptr(),
        is_float64: sums.dtype() == DType::F64,
    };
    // SAFETY: the floats are contiguous and of one dtype, and each id has a weight and a share.
    unsafe { cuda::launch(gpu, serrate_shares, &args) }
}

pub fn segment_ids(gpu: i32, offsets: &Tensor, ids: &mut Tensor) -> Result<()> {
    let is_int64 = ids.dtype() == DType::I64;
    let args = SegmentIdsArgs { output: JaggedOutput::new(gpu, ids, offsets, 1), is_int64 };
    // SAFETY: both lists are on `gpu`, and neither is empty.
    unsafe { cuda::launch(gpu, serrate_segment_ids, &args) }
}

pub fn tile_picks(gpu: i32, tiles: &Tiles, picks: &mut Tensor) -> Result<()> {
    let features = Indices::of(tiles.features);
    let [first_segments, first_rows, lengths] =
        [0, 1, 2].map(|field| features.skip(field).every(3, features.len() / 3));
    let args = TileArgs {
        first_segments,
        first_rows,
        lengths,
        pads_left: cuda::optional_input(tiles.pads_left.as_deref()),
        indices: Indices::of(tiles.indices),
        offsets: Indices::of(tiles.offsets),
        picks: MutableIndices::of(picks),
    };
    // SAFETY: all tensors are on `gpu`, and `pads_left` is contiguous, with a side for each feature.
    unsafe { cuda::launch(gpu, serrate_tile_picks, &args) }
}
