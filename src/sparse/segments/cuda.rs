//! Launches the kernels of `features.cu` and `segments.cu`, in `csrc/sparse/`.

use super::FeaturePermutation;
use super::moves::{SegmentMoves, SegmentStarts, SourceRows};
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::cuda::{self, Facts, Indices, MutableIndices};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("sparse/features.cu");
cuda::declarations!("sparse/segments.cu");

/// Up to this many vectors cannot fill an H100, so copying them takes as long as one thread does.
const MAX_SMALL_OUTPUT: usize = 1 << 18;

impl MovesArgs {
    fn of(moves: &SegmentMoves) -> Self {
        let starts_args = |SegmentStarts { offsets, num_omitted }| StartsArgs {
            offsets: Indices::of(offsets),
            num_omitted,
        };
        let picks = Indices::of(moves.picks);
        Self { picks, source: starts_args(moves.source), output: starts_args(moves.output) }
    }
}

pub fn feature_lengths(
    gpu: i32,
    features: FeaturePermutation,
    max_length: usize,
    totals: &mut Tensor,
    permuted: &mut Tensor,
) -> Result<()> {
    let args = FeatureLengthsArgs {
        lengths: Indices::of(features.lengths),
        permute: Indices::of(features.permute),
        permuted_lengths: MutableIndices::of(permuted),
        totals: totals.as_mut_ptr(),
        num_features: features.num_features,
        batch_size: features.batch_size,
        max_length,
    };
    // SAFETY: all tensors are on `gpu`, and have the sizes that `features` gives them.
    unsafe { cuda::launch(gpu, serrate_measure_features, &args) }
}

pub fn copy(
    gpu: i32,
    moves: &SegmentMoves,
    source: &SourceRows,
    output: &mut Tensor,
) -> Result<()> {
    let vector_bytes = access_bytes([source.tensor.as_ptr().addr(), source.row_bytes()]);
    let vectors_per_row = source.row_bytes() / vector_bytes;
    let num_vectors = output.sizes()[0] * vectors_per_row;
    let args = CopySegmentsArgs {
        moves: MovesArgs::of(moves),
        source: source.tensor.as_ptr(),
        num_source_rows: source.count,
        num_vectors,
        output: output.as_mut_ptr(),
        vectors_per_row: vectors_per_row.into(),
        vector_bytes: vector_bytes as u32,
        is_small: num_vectors <= Facts::of(gpu).scale(MAX_SMALL_OUTPUT),
    };
    // SAFETY: all tensors are on `gpu`, and the output's rows are like the source's.
    unsafe { cuda::launch(gpu, serrate_copy_segments, &args) }
}

pub fn origins(gpu: i32, moves: &SegmentMoves, output: &mut Tensor) -> Result<()> {
    let args = OriginsArgs { moves: MovesArgs::of(moves), output: MutableIndices::of(output) };
    // SAFETY: all tensors are on `gpu`.
    unsafe { cuda::launch(gpu, serrate_segment_origins, &args) }
}
