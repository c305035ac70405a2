//! Calls the launchers of `csrc/` on the right GPU and stream.

mod failure;
mod indices;
mod mapped;
mod number;
mod upload;

use std::ffi::c_void;
use std::ptr;

pub use failure::LaunchFailure;
pub use indices::{Indices, MutableIndices};
pub use mapped::{MappedMemory, is_shared_with_host};
pub use number::{Number, VectorType};
pub use upload::{upload, upload_all, upload_structs};

use crate::error::Result;
use crate::torch::{CudaGuard, DType, Device, InPlace, Tensor};

/// Of the compiler that built the kernels, as in "13.0".
pub const TOOLKIT_VERSION: &str = env!("SERRATE_CUDA_VERSION");
/// The GPUs that the build has machine code for, as in "sm_80, sm_90".
pub const ARCHITECTURES: &str = env!("SERRATE_CUDA_ARCHITECTURES");

/// A `cudaStream_t`.
pub type Stream = *mut c_void;
/// A `cudaError_t`.
pub type Status = i32;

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
    check(unsafe { launcher(args, guard.current_stream()?) }, gpu)
}

/// Queues the zeroing of some bytes, in a fraction of the time that PyTorch's `zero_` takes to call.
///
/// # Safety
/// They are on `gpu`, and may be written.
pub unsafe fn clear(gpu: i32, data: *mut u8, len: usize) -> Result<()> {
    // SAFETY: the caller vouches for the bytes.
    unsafe { set_bytes(gpu, data, len, 0) }
}

/// The same for a tensor that an op has allocated.
pub fn zero(gpu: i32, tensor: &mut Tensor) -> Result<()> {
    fill(gpu, tensor, 0)
}

/// Sets every byte of such a tensor.
pub fn fill(gpu: i32, tensor: &mut Tensor, byte: u8) -> Result<()> {
    assert!(tensor.device() == Device::Cuda(gpu) && tensor.is_contiguous());
    // SAFETY: these are all of its bytes, and nobody else sees it.
    unsafe { set_bytes(gpu, tensor.as_mut_ptr(), tensor.numel() * tensor.dtype().size(), byte) }
}

unsafe fn set_bytes(gpu: i32, data: *mut u8, len: usize, byte: u8) -> Result<()> {
    unsafe extern "C" {
        fn cudaMemsetAsync(data: *mut u8, value: i32, len: usize, stream: Stream) -> Status;
    }
    let guard = CudaGuard::new(gpu)?;
    // SAFETY: the caller vouches for the bytes.
    check(unsafe { cudaMemsetAsync(data, byte.into(), len, guard.current_stream()?) }, gpu)
}

/// Fails if a GPU takes no more work, as after a device-side assertion or in a forked child.
pub fn check_context(gpu: i32) -> Result<()> {
    unsafe extern "C" {
        safe fn cudaMemGetInfo(free: &mut usize, total: &mut usize) -> Status;
    }
    // If the guard fails, so does the question, which has the better words for it.
    let _guard = CudaGuard::new(gpu);
    check_and_clear(cudaMemGetInfo(&mut 0, &mut 0), gpu)
}

/// A failure would otherwise stay on record, and pass for that of the next launch.
fn check_and_clear(status: Status, gpu: i32) -> Result<()> {
    unsafe extern "C" {
        safe fn cudaGetLastError() -> Status;
    }
    check(status, gpu).inspect_err(|_| _ = cudaGetLastError())
}

fn check(status: Status, gpu: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        status => Err(LaunchFailure::diagnose(status, gpu).into()),
    }
}

/// The address of an input that a launcher may do without, or null.
pub fn optional_input(tensor: Option<&Tensor>) -> *const u8 {
    tensor.map_or(ptr::null(), Tensor::as_ptr)
}

/// The same for an output.
pub fn optional_output(tensor: Option<&mut Tensor>) -> *mut u8 {
    tensor.map_or(ptr::null_mut(), Tensor::as_mut_ptr)
}

/// The same for an argument that is written.
pub fn optional_in_place(tensor: Option<&InPlace>) -> *mut u8 {
    tensor.map_or(ptr::null_mut(), InPlace::as_target)
}

/// Asks a launcher how much scratch it needs, and launches it with that much from PyTorch.
///
/// # Safety
/// As for [`launch`].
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
