//! The twins of the structs in `features.cu` and `segments.cu`, in `csrc/sparse/`.

use super::Features;
use super::moves::{Moves, Rows, Starts};
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::cuda::{self, Indices, MutableIndices, Status, Stream};
use crate::error::Result;
use crate::torch::Tensor;

#[repr(C)]
struct FeaturesArgs {
    lengths: Indices,
    permute: Indices,
    permuted_lengths: MutableIndices,
    totals: *mut u8,
    num_features: usize,
    batch_size: usize,
    longest: usize,
}

#[repr(C)]
struct DeviceStarts {
    offsets: Indices,
    omitted: usize,
}

#[repr(C)]
struct DeviceMoves {
    picks: Indices,
    source: DeviceStarts,
    output: DeviceStarts,
}

#[repr(C)]
struct MoveArgs {
    moves: DeviceMoves,
    source: *const u8,
    num_source_rows: usize,
    output: *mut u8,
    num_units: usize,
    units_per_row: Divisor,
    unit_bytes: u32,
}

#[repr(C)]
struct OriginsArgs {
    moves: DeviceMoves,
    output: MutableIndices,
}

const _: () = assert!(size_of::<FeaturesArgs>() == 128);
const _: () = assert!(size_of::<MoveArgs>() == 168 && size_of::<OriginsArgs>() == 144);

unsafe extern "C" {
    fn serrate_measure_features(args: &FeaturesArgs, stream: Stream) -> Status;
    fn serrate_move_segments(args: &MoveArgs, stream: Stream) -> Status;
    fn serrate_segment_origins(args: &OriginsArgs, stream: Stream) -> Status;
}

impl DeviceMoves {
    fn of(moves: &Moves) -> Self {
        let twin =
            |Starts { offsets, omitted }| DeviceStarts { offsets: Indices::of(offsets), omitted };
        let picks = Indices::of(moves.picks);
        Self { picks, source: twin(moves.source), output: twin(moves.output) }
    }
}

pub fn measure(
    gpu: i32,
    features: Features,
    longest: usize,
    totals: &mut Tensor,
    permuted: &mut Tensor,
) -> Result<()> {
    let args = FeaturesArgs {
        lengths: Indices::of(features.lengths),
        permute: Indices::of(features.permute),
        permuted_lengths: MutableIndices::of(permuted),
        totals: totals.as_mut_ptr(),
        num_features: features.num_features,
        batch_size: features.batch_size,
        longest,
    };
    // SAFETY: all tensors are on `gpu`, and have the sizes that `features` gives them.
    unsafe { cuda::launch(gpu, serrate_measure_features, &args) }
}

pub fn copy(gpu: i32, moves: &Moves, source: &Rows, output: &mut Tensor) -> Result<()> {
    let unit_bytes = access_bytes([source.tensor.as_ptr().addr(), source.row_bytes()]);
    let units_per_row = source.row_bytes() / unit_bytes;
    let args = MoveArgs {
        moves: DeviceMoves::of(moves),
        source: source.tensor.as_ptr(),
        num_source_rows: source.count,
        num_units: output.sizes()[0] * units_per_row,
        output: output.as_mut_ptr(),
        units_per_row: units_per_row.into(),
        unit_bytes: unit_bytes as u32,
    };
    // SAFETY: all tensors are on `gpu`, and the output's rows are like the source's.
    unsafe { cuda::launch(gpu, serrate_move_segments, &args) }
}

pub fn origins(gpu: i32, moves: &Moves, output: &mut Tensor) -> Result<()> {
    let args = OriginsArgs { moves: DeviceMoves::of(moves), output: MutableIndices::of(output) };
    // SAFETY: all tensors are on `gpu`.
    unsafe { cuda::launch(gpu, serrate_segment_origins, &args) }
}
