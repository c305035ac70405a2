//! Calls `csrc/common/upload.cu`.

use super::{Status, Stream, launch};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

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
    let mut tensor = Tensor::empty(&[words.len()], DType::I64, device)?;
    match device {
        Device::Cpu => tensor.elements_mut().copy_from_slice(words),
        Device::Cuda(gpu) => {
            let (source, size) = (words.as_ptr(), words.len());
            let args = UploadArgs { source, target: tensor.as_mut_ptr(), size };
            // SAFETY: both have `size` words, and the launcher has read the source when it returns.
            unsafe { launch(gpu, serrate_upload, &args) }?;
        }
    }
    Ok(tensor)
}
