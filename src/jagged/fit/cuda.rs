//! Launches `csrc/jagged/fit.cu`.

use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::jagged::cuda::StridedMatrix;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("jagged/fit.cu");

/// Waits for the length of each level's longest segment.
pub fn longest(
    gpu: i32,
    levels: &[Tensor],
    child_counts: impl Iterator<Item = usize>,
) -> Result<Vec<usize>> {
    let mut all = Tensor::empty(&[levels.len()], DType::I64, Device::Cuda(gpu))?;
    cuda::zero(gpu, &mut all)?;
    for (depth, (offsets, num_children)) in levels.iter().zip(child_counts).enumerate() {
        let longest = all.as_mut_ptr().wrapping_add(depth * size_of::<i64>());
        let args = LongestArgs { offsets: Indices::of(offsets), num_children, longest };
        if offsets.numel() > 1 {
            // SAFETY: both tensors are on `gpu`, and there is a segment.
            unsafe { cuda::launch(gpu, serrate_longest, &args) }?;
        }
    }
    Ok(all.to_host()?.elements::<i64>().iter().map(|&length| length as usize).collect())
}

pub fn trim(gpu: i32, dense: &Tensor, padding: PaddingBits, lengths: &mut Tensor) -> Result<()> {
    let args = TrimArgs {
        dense: StridedMatrix::of(dense, 1),
        width: dense.sizes()[1],
        padding,
        element_bytes: dense.dtype().size() as u32,
        lengths: MutableIndices::of(lengths),
    };
    // SAFETY: both tensors are on `gpu`, each row has a length, and an element has up to 8 bytes.
    unsafe { cuda::launch(gpu, serrate_trim, &args) }
}
