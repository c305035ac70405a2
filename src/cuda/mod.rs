//! Calls the launchers of `csrc/` on the right GPU and stream.
//!
//! A family's `cuda.rs` gets its launchers and their arguments from [`declarations!`], plans with
//! the GPU's [`Facts`], and calls [`launch`].

mod indices;
mod mapped;
mod number;
mod upload;

use std::ffi::c_void;
use std::ptr;

pub use indices::{Indices, MutableIndices};
pub use mapped::{MappedMemory, is_shared_with_host};
pub use number::{Number, VectorType};
pub use upload::{upload, upload_all, upload_structs};

use crate::driver::check_status;
pub use crate::driver::{Facts, Status};
use crate::error::Result;
use crate::torch::{CudaGuard, DType, Device, InPlace, Tensor};

/// A `cudaStream_t`.
pub type Stream = *mut c_void;

/// Declares the launchers of a file in `csrc/`, and the types and constants that it tags with
/// `[rust]`. `build/declarations/mod.rs` has the rules.
macro_rules! declarations {
    ($path:literal) => {
        include!(concat!(env!("OUT_DIR"), "/generated/", $path, ".rs"));
    };
}

pub(crate) use declarations;

declarations!("common/launch.cuh");

/// Queues a launcher's kernels on PyTorch's current stream of `gpu`.
///
/// Tensors may be dropped as soon as this returns, because PyTorch's allocator reuses memory in
/// stream order.
///
/// # Safety
/// `args` meets what its declaration in `csrc/` asks for, and its device pointers are into `gpu`.
pub unsafe fn launch<Args>(
    gpu: i32,
    launcher: unsafe extern "C" fn(&Args, Stream) -> Status,
    args: &Args,
) -> Result<()> {
    let guard = CudaGuard::new(gpu)?;
    // SAFETY: the caller vouches for `args`.
    check_status(unsafe { launcher(args, guard.current_stream()?) }, gpu)
}

/// Queues the zeroing of some bytes, in a fraction of the time that PyTorch's `zero_` takes to
/// call.
///
/// # Safety
/// The bytes are on `gpu`, and may be written.
pub unsafe fn clear(gpu: i32, data: *mut u8, len: usize) -> Result<()> {
    // SAFETY: the caller vouches for the bytes.
    unsafe { set_bytes(gpu, data, len, 0) }
}

/// Queues the zeroing of a tensor that an op has allocated.
pub fn zero(gpu: i32, tensor: &mut Tensor) -> Result<()> {
    fill(gpu, tensor, 0)
}

/// Queues the setting of every byte of a tensor that an op has allocated.
pub fn fill(gpu: i32, tensor: &mut Tensor, byte: u8) -> Result<()> {
    assert!(tensor.device() == Device::Cuda(gpu) && tensor.is_contiguous());
    // SAFETY: these are all of its bytes, and nobody else sees it.
    unsafe { set_bytes(gpu, tensor.as_mut_ptr(), tensor.numel() * tensor.dtype().size(), byte) }
}

/// Calls the runtime, which unlike the driver makes the context current on a thread that has none.
unsafe fn set_bytes(gpu: i32, data: *mut u8, len: usize, byte: u8) -> Result<()> {
    unsafe extern "C" {
        fn cudaMemsetAsync(data: *mut u8, value: i32, len: usize, stream: Stream) -> Status;
    }
    let guard = CudaGuard::new(gpu)?;
    // SAFETY: the caller vouches for the bytes.
    check_status(unsafe { cudaMemsetAsync(data, byte.into(), len, guard.current_stream()?) }, gpu)
}

/// The address of an input that a launcher may do without, or null.
pub fn optional_input(tensor: Option<&Tensor>) -> *const u8 {
    tensor.map_or(ptr::null(), Tensor::as_ptr)
}

/// The address of an optional output, or null.
pub fn optional_output(tensor: Option<&mut Tensor>) -> *mut u8 {
    tensor.map_or(ptr::null_mut(), Tensor::as_mut_ptr)
}

/// The address of an optional argument that is written in place, or null.
pub fn optional_in_place(tensor: Option<&InPlace>) -> *mut u8 {
    tensor.map_or(ptr::null_mut(), InPlace::as_target)
}

/// Asks a launcher how much scratch it needs, and launches it with that much from PyTorch.
///
/// # Safety
/// The caller owes the same as for [`launch`].
pub unsafe fn launch_with_scratch<Args>(
    gpu: i32,
    launcher: unsafe extern "C" fn(&WithScratch<Args>, Stream) -> Status,
    args: Args,
) -> Result<()> {
    let mut bytes = 0;
    let mut call = WithScratch { args, scratch: ptr::null_mut(), scratch_bytes: &raw mut bytes };
    // SAFETY: without scratch, the launcher only writes its size.
    unsafe { launch(gpu, launcher, &call) }?;
    let mut scratch = Tensor::empty(&[bytes.max(1)], DType::U8, Device::Cuda(gpu))?;
    call.scratch = scratch.as_mut_ptr();
    // SAFETY: the caller vouches for `args`, and the scratch has the size that was asked for.
    unsafe { launch(gpu, launcher, &call) }
}
