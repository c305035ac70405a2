//! Launches `csrc/sparse/offsets.cu`.

use super::Lengths;
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices, WithScratch};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("sparse/offsets.cu");

/// Fills the offsets of one or two lists.
pub fn offsets(gpu: i32, lists: [Option<(&mut Lengths, &mut Tensor)>; 2]) -> Result<()> {
    let args = OffsetsArgs { lists: lists.map(|list| list.map(ScanArgs::of).unwrap_or_default()) };
    // SAFETY: all tensors are on `gpu`, and each output has an entry for each length.
    unsafe { cuda::launch_with_scratch(gpu, serrate_list_offsets, args) }
}

impl ScanArgs {
    fn of((list, offsets): (&mut Lengths, &mut Tensor)) -> Self {
        let unpicked = Self {
            lengths: Indices::of(list.lengths),
            max_length: list.max_length,
            count: list.count(),
            offsets: offsets.as_mut_ptr(),
            ..Self::default()
        };
        let Some(picking) = &mut list.picking else { return unpicked };
        Self {
            segments: picking.segments.as_mut_ptr(),
            picks: Indices::of(picking.picks),
            num_picks: picking.picks.numel().into(),
            batch_size: picking.batch_size,
            picked_lengths: MutableIndices::optional(picking.lengths.as_deref_mut()),
            ..unpicked
        }
    }
}
