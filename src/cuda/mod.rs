//! Calls the launchers of `csrc/` on the right GPU and stream.

mod failure;
mod indices;

use std::ffi::c_void;

pub use failure::LaunchFailure;
pub use indices::Indices;

use crate::error::Result;
use crate::torch::CudaGuard;

/// Of the compiler that built the kernels, as in "13.0".
pub const TOOLKIT_VERSION: &str = env!("SERRATE_CUDA_VERSION");
/// The GPUs that the build has machine code for, as in "sm_80, sm_90".
pub const ARCHITECTURES: &str = env!("SERRATE_CUDA_ARCHITECTURES");

/// A `cudaStream_t`.
pub type Stream = *mut c_void;
/// A `cudaError_t`.
pub type Status = i32;

/// Queues a launcher's kernels on PyTorch's current stream of `gpu`.
///
/// Tensors may be dropped as soon as this returns, because PyTorch's allocator reuses memory in
/// stream order.
///
/// # Safety
/// `args` meets what its twin in `csrc/` asks for, and its device pointers are into `gpu`.
pub unsafe fn launch<Args>(
    gpu: i32,
    launcher: unsafe extern "C" fn(&Args, Stream) -> Status,
    args: &Args,
) -> Result<()> {
    let guard = CudaGuard::new(gpu)?;
    // SAFETY: the caller vouches for `args`.
    match unsafe { launcher(args, guard.current_stream()?) } {
        0 => Ok(()),
        status => Err(LaunchFailure::diagnose(status, gpu).into()),
    }
}
