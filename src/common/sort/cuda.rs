//! Calls `csrc/common/sort.cu`.

use super::Sort;
use crate::cuda::{self, Indices, WithScratch};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("common/sort.cu");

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
