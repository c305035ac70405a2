//! Reaches the NVIDIA driver through cudarc, which loads it on first use.
//!
//! Nothing here runs at import, so importing serrate needs no driver and leaves CUDA uninitialised.

mod facts;
mod failure;

use std::marker::PhantomData;
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUresult};
pub use facts::Facts;
pub use failure::{ARCHITECTURES, Status, TOOLKIT_VERSION, check_status};

use crate::error::Result;

/// PyTorch numbers GPUs with an int8.
const MAX_GPUS: usize = 128;

/// Whether this machine has a driver. Without one, cudarc's functions panic.
fn is_installed() -> bool {
    // SAFETY: loading the driver's library does not initialise CUDA.
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    *IS_INSTALLED
}

/// Checks a result of the driver, which numbers its errors as the runtime does.
pub fn check(result: CUresult, gpu: i32) -> Result<()> {
    check_status(result as Status, gpu)
}

/// Initialises the driver, unless PyTorch has, and returns its handle for a GPU.
fn device(gpu: i32) -> Result<CUdevice> {
    if !is_installed() {
        check_status(failure::INSUFFICIENT_DRIVER, gpu)?;
    }
    let mut device = 0;
    // SAFETY: the driver checks the index, and writes one handle.
    unsafe {
        check(sys::cuInit(0), gpu)?;
        check(sys::cuDeviceGet(&mut device, gpu), gpu)?;
    }
    Ok(device)
}

fn attribute(attribute: CUdevice_attribute, gpu: i32) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the handle is the driver's own, and it writes one int.
    check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device(gpu)?) }, gpu)?;
    Ok(value as usize)
}

/// Makes a GPU's primary context, which PyTorch uses too, current on this thread until dropped.
///
/// The driver's functions need this, because a new thread, such as one of autograd's, has no
/// context. A launch does not, because the runtime makes the context current by itself.
pub struct Context(PhantomData<sys::CUcontext>);

impl Context {
    pub fn enter(gpu: i32) -> Result<Self> {
        // They are never released, since that could destroy one with the pages that we have pinned.
        static RETAINED: [OnceLock<usize>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
        let (device, retained) = (device(gpu)?, &RETAINED[gpu as usize]);
        let mut context = retained.get().copied().unwrap_or(0) as sys::CUcontext;
        if context.is_null() {
            // SAFETY: the handle is the driver's own, and it writes one pointer.
            check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) }, gpu)?;
            _ = retained.set(context as usize);
        }
        // SAFETY: the context stays retained.
        check(unsafe { sys::cuCtxPushCurrent_v2(context) }, gpu).map(|()| Self(PhantomData))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: `enter` has pushed a context on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

/// Fails if a GPU takes no more work, as after a device-side assertion or in a forked child.
pub fn check_is_usable(gpu: i32) -> Result<()> {
    let _context = Context::enter(gpu)?;
    // SAFETY: the driver writes two sizes.
    check(unsafe { sys::cuMemGetInfo_v2(&mut 0, &mut 0) }, gpu)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a driver or without one, this must not panic.
    #[test]
    fn a_gpu_that_does_not_exist_is_an_error() {
        let gpu = MAX_GPUS as i32 - 1;
        assert!(check_is_usable(gpu).is_err_and(|error| !error.is_out_of_memory()));
        assert_eq!(Facts::of(gpu), Facts::H100);
    }
}
