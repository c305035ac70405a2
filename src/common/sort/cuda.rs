//! Calls `csrc/common/sort.cu`.

use super::Sort;
use crate::cuda::{self, Indices, Status, Stream, WithScratch};
use crate::error::Result;
use crate::torch::Tensor;

#[repr(C)]
struct SortArgs {
    keys: Indices,
    values: *const u8,
    sorted_keys: *mut u8,
    sorted_values: *mut u8,
    begin_bit: u32,
    end_bit: u32,
    has_wide_keys: bool,
    has_wide_values: bool,
}

const _: () = assert!(size_of::<WithScratch<SortArgs>>() == 88);

unsafe extern "C" {
    fn serrate_sort(call: &WithScratch<SortArgs>, stream: Stream) -> Status;
}

pub fn sort(
    gpu: i32,
    sort: &Sort,
    values: Option<&Tensor>,
    sorted_keys: &mut Tensor,
    sorted_values: Option<&mut Tensor>,
) -> Result<()> {
    let is_wide = |tensor: &Tensor| tensor.dtype().size() == 8;
    let args = SortArgs {
        keys: Indices::of(sort.keys),
        values: cuda::optional_input(values),
        begin_bit: sort.bits.start,
        end_bit: sort.bits.end,
        has_wide_keys: is_wide(sorted_keys),
        has_wide_values: sorted_values.as_deref().is_some_and(is_wide),
        sorted_keys: sorted_keys.as_mut_ptr(),
        sorted_values: cuda::optional_output(sorted_values),
    };
    // SAFETY: `Sort` has checked that all are on `gpu`, and have an entry for each key.
    unsafe { cuda::launch_with_scratch(gpu, serrate_sort, args) }
}
