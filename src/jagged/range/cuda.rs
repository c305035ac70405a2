//! Launches `csrc/jagged/range.cu`.

use crate::cuda::{self, Facts, Indices, WARP_SIZE};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("jagged/range.cu");

pub fn count(gpu: i32, starts: &Tensor, positions: &mut Tensor) -> Result<()> {
    let size = positions.numel();
    let args = RangeArgs {
        starts: Indices::of(starts),
        output: positions.as_mut_ptr(),
        size,
        group_size: group_size(size, starts.numel(), Facts::of(gpu)) as i32,
    };
    // SAFETY: both tensors are on `gpu`, have one dtype, and are not empty.
    unsafe { cuda::launch(gpu, serrate_offsets_range, &args) }
}

/// The number of segments that one warp takes. A small output gets smaller groups, so that more
/// warps work on it. The numbers were chosen on an H100.
fn group_size(size: usize, num_segments: usize, facts: Facts) -> usize {
    let elements_per_group = (size / facts.scale(4096)).clamp(128, 384);
    let mean_length = (size / num_segments).max(1);
    1 << (elements_per_group / mean_length).clamp(1, WARP_SIZE).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_has_a_few_hundred_elements() {
        let of = |size, num_segments| group_size(size, num_segments, Facts::H100);
        assert_eq!([of(5, 10), of(1000, 100), of(1000, 1)], [32, 8, 1]);
        assert_eq!(of(10 << 20, 1 << 20), 32);
    }
}
