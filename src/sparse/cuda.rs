//! Launches the kernels of the ops that have no folder, and passes lists to those of the others.

use std::mem::MaybeUninit;
use std::ptr;

use crate::cuda::{self, Indices, Number};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("sparse/inline_list.cuh");
cuda::declarations!("sparse/invert.cu");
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
