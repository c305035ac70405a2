//! Launches `csrc/embedding/index/bounds.cu`.

use super::BoundsInput;
use crate::cuda::{self, Indices, MutableIndices, WithScratch};
use crate::error::Result;
use crate::torch::{InPlace, Tensor};

cuda::declarations!("embedding/index/bounds.cu");

/// The int64 in which a bounds check counts its faults.
pub enum FaultCount<'a> {
    /// The check only counts, and repairs nothing.
    Own(&'a mut Tensor),
    /// The check repairs, and counts too if the caller wants that.
    Callers(Option<&'a InPlace>),
}

pub(super) fn check_bounds(
    gpu: i32,
    input: BoundsInput,
    [ids, offsets]: [&InPlace; 2],
    num_faults: FaultCount,
) -> Result<()> {
    let args = BoundsArgs {
        ids: MutableIndices::in_place(ids),
        offsets: MutableIndices::in_place(offsets),
        rows_per_table: Indices::of(input.rows_per_table),
        first_bags: Indices::optional(input.first_bags),
        batch_size: input.batch_size,
        repairs: matches!(num_faults, FaultCount::Callers(_)),
        num_faults: match num_faults {
            FaultCount::Own(count) => count.as_mut_ptr(),
            FaultCount::Callers(count) => cuda::optional_in_place(count),
        },
    };
    // SAFETY: lengths, dtypes and devices have been checked, and the kernel checks the contents.
    unsafe { cuda::launch_with_scratch(gpu, serrate_check_bounds, args) }
}
