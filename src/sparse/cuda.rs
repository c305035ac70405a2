//! Launches the kernels of the ops that have no folder, and passes lists to those of the others.

use std::mem::MaybeUninit;
use std::ptr;

use super::offsets::Lengths;
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices, Number, WithScratch};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("sparse/inline_list.cuh");
cuda::declarations!("sparse/invert.cu");
cuda::declarations!("sparse/offsets.cu");
cuda::declarations!("sparse/sums.cu");

impl<Item: Copy> InlineList<Item> {
    /// A long list is uploaded into the returned tensor, which must live until the last launch.
    pub fn of(items: &[Item], gpu: i32) -> Result<(Self, Option<Tensor>)> {
        let mut list =
            Self { uploaded: ptr::null(), size: items.len(), words: MaybeUninit::uninit() };
        if size_of_val(items) > size_of_val(&list.words) {
            let tensor = cuda::upload_structs(items, gpu)?;
            return Ok((Self { uploaded: tensor.as_ptr().cast(), ..list }, Some(tensor)));
        }
        const { assert!(align_of::<Item>() <= align_of::<i64>()) };
        let words = list.words.as_mut_ptr().cast::<Item>();
        // SAFETY: the items fit, and the words are aligned for them.
        unsafe { words.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        Ok((list, None))
    }
}

pub fn invert(gpu: i32, permute: &Tensor, inverse: &mut Tensor) -> Result<()> {
    let args = InvertArgs { permute: Indices::of(permute), inverse: inverse.as_mut_ptr() };
    // SAFETY: both are on `gpu`, and have one dtype and one size, which is not zero.
    unsafe { cuda::launch(gpu, serrate_invert, &args) }
}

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

pub fn segment_sums(
    gpu: i32,
    offsets: &Tensor,
    batch_size: usize,
    values: &Tensor,
    sums: &mut Tensor,
) -> Result<()> {
    let (values, flat) = values.flattened()?;
    let args = SegmentSumsArgs {
        offsets: Indices::of(offsets),
        // A larger batch size selects the same values, and could overflow.
        batch_size: batch_size.min(flat.size),
        values: values.as_ptr(),
        stride: flat.stride,
        num_values: flat.size,
        sums: sums.as_mut_ptr(),
        dtype: Number::of(values.dtype()),
    };
    // SAFETY: all are on `gpu`, and there is a sum in the values' dtype for each segment.
    unsafe { cuda::launch(gpu, serrate_segment_sums, &args) }
}
