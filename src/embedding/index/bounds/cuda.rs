//! The twin of the struct in `csrc/embedding/bounds.cu`.

use super::Input;
use crate::cuda::{self, Indices, MutableIndices, Status, Stream, WithScratch};
use crate::error::Result;
use crate::torch::{DType, Device, InPlace, Tensor};

#[repr(C)]
struct BoundsArgs {
    ids: MutableIndices,
    offsets: MutableIndices,
    rows_per_table: Indices,
    first_bags: Indices,
    batch_size: usize,
    num_faults: *mut u8,
    repairs: bool,
}

const _: () = assert!(size_of::<WithScratch<BoundsArgs>>() == 168);

unsafe extern "C" {
    fn serrate_check_bounds(call: &WithScratch<BoundsArgs>, stream: Stream) -> Status;
}

pub fn repair(
    gpu: i32,
    input: Input,
    ids: &InPlace,
    offsets: &InPlace,
    num_faults: Option<&InPlace>,
) -> Result<()> {
    check(gpu, input, [ids, offsets], cuda::optional_in_place(num_faults), true)
}

pub fn count_faults(gpu: i32, input: Input, ids: &InPlace, offsets: &InPlace) -> Result<Tensor> {
    let mut num_faults = Tensor::empty(&[1], DType::I64, Device::Cuda(gpu))?;
    check(gpu, input, [ids, offsets], num_faults.as_mut_ptr(), false)?;
    Ok(num_faults)
}

fn check(
    gpu: i32,
    input: Input,
    [ids, offsets]: [&InPlace; 2],
    num_faults: *mut u8,
    repairs: bool,
) -> Result<()> {
    let args = BoundsArgs {
        ids: MutableIndices::in_place(ids),
        offsets: MutableIndices::in_place(offsets),
        rows_per_table: Indices::of(input.rows_per_table),
        first_bags: Indices::optional(input.first_bags),
        batch_size: input.batch_size,
        num_faults,
        repairs,
    };
    // SAFETY: lengths, dtypes and devices have been checked, and the kernel checks the contents.
    unsafe { cuda::launch_with_scratch(gpu, serrate_check_bounds, args) }
}
