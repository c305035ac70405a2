//! Launches `csrc/embedding/index/warp_sort.cu`.

use crate::cuda::{self, Number};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/index/warp_sort.cu");

pub fn warp_sort(
    gpu: i32,
    [keys, values]: [&Tensor; 2],
    is_ascending: bool,
    [sorted_keys, sorted_values]: [&mut Tensor; 2],
) -> Result<()> {
    let args = WarpSortArgs {
        keys: keys.as_ptr(),
        values: values.as_ptr(),
        sorted_keys: sorted_keys.as_mut_ptr(),
        sorted_values: sorted_values.as_mut_ptr(),
        size: keys.numel(),
        key_dtype: Number::of(keys.dtype()),
        value_dtype: Number::of(values.dtype()),
        is_ascending,
    };
    // SAFETY: all four are contiguous and on `gpu`, with whole rows of these dtypes.
    unsafe { cuda::launch(gpu, serrate_warp_sort, &args) }
}
