//! Calls `csrc/common/sort.cu`.

use super::{Status, Stream, WithScratch, launch_with_scratch};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

#[repr(C)]
struct SortArgs {
    keys: *const u8,
    values: *const u8,
    sorted_keys: *mut u8,
    sorted_values: *mut u8,
    size: usize,
    key_bits: u32,
}

const _: () = assert!(size_of::<WithScratch<SortArgs>>() == 64);

unsafe extern "C" {
    fn serrate_sort_pairs(call: &WithScratch<SortArgs>, stream: Stream) -> Status;
}

/// Sorts int32 `keys`, all from 0 to `max_key`, with as many int64 `values`. Equal keys keep their
/// order.
pub fn sort_pairs(
    gpu: i32,
    keys: &Tensor,
    values: &Tensor,
    max_key: u32,
) -> Result<(Tensor, Tensor)> {
    let (size, device) = (keys.numel(), Device::Cuda(gpu));
    for (tensor, dtype) in [(keys, DType::I32), (values, DType::I64)] {
        assert!(tensor.dtype() == dtype && tensor.device() == device);
        assert!(tensor.is_contiguous() && tensor.numel() >= size);
    }
    let mut sorted_keys = Tensor::empty(&[size], DType::I32, device)?;
    let mut sorted_values = Tensor::empty(&[size], DType::I64, device)?;
    let args = SortArgs {
        keys: keys.as_ptr(),
        values: values.as_ptr(),
        sorted_keys: sorted_keys.as_mut_ptr(),
        sorted_values: sorted_values.as_mut_ptr(),
        size,
        key_bits: max_key.max(1).ilog2() + 1,
    };
    // SAFETY: all four arrays are on `gpu`, and have `size` items of the types that it sorts.
    unsafe { launch_with_scratch(gpu, serrate_sort_pairs, args) }?;
    Ok((sorted_keys, sorted_values))
}
