//! Calls `csrc/common/upload.cu`.

use std::iter;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Status, Stream, launch};
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Element, Tensor};

#[repr(C)]
struct UploadArgs {
    source: *const i64,
    target: *mut u8,
    size: usize,
}

const _: () = assert!(size_of::<UploadArgs>() == 24);

unsafe extern "C" {
    fn serrate_upload(args: &UploadArgs, stream: Stream) -> Status;
}

/// Makes a tensor of a small table. It never waits for a GPU, and a CUDA graph can capture it.
pub fn upload(words: &[i64], device: Device) -> Result<Tensor> {
    upload_as(words, &[words.len()], device)
}

/// The same for any elements, in any shape.
pub fn upload_as<T: Element>(elements: &[T], sizes: &[usize], device: Device) -> Result<Tensor> {
    let num_words = size_of_val(elements).div_ceil(size_of::<i64>());
    let mut words = list::of(iter::repeat_n(0_i64, num_words))?;
    cast_slice_mut(&mut words)[..elements.len()].copy_from_slice(elements);
    let mut tensor = Tensor::empty(&[size_of_val(&*words) / size_of::<T>()], T::DTYPE, device)?;
    match device {
        Device::Cpu => tensor.bytes_mut().copy_from_slice(cast_slice(&words)),
        Device::Cuda(gpu) => copy_words(gpu, &words, &mut tensor)?,
    }
    tensor.into_front(sizes)
}

/// For the twins of structs, which only a kernel reads.
pub fn upload_structs<T: Copy>(items: &[T], gpu: i32) -> Result<Tensor> {
    let mut tensor = Tensor::empty(&[size_of_val(items)], DType::U8, Device::Cuda(gpu))?;
    copy_words(gpu, items, &mut tensor)?;
    Ok(tensor)
}

fn copy_words<T>(gpu: i32, items: &[T], target: &mut Tensor) -> Result<()> {
    const { assert!(align_of::<T>() == align_of::<i64>()) };
    assert_eq!(size_of_val(items), target.numel() * target.dtype().size());
    let size = size_of_val(items) / size_of::<i64>();
    let args = UploadArgs { source: items.as_ptr().cast(), target: target.as_mut_ptr(), size };
    // SAFETY: both have `size` words, and the launcher has read the source when it returns.
    unsafe { launch(gpu, serrate_upload, &args) }
}
