//! Turns a CUDA status into a message that says what to do.

use std::ffi::{CStr, c_char};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::cuDriverGetVersion;

use super::{attribute, is_installed};
use crate::error::{Error, Result};

/// The version of the compiler that built the kernels, as in "13.0".
pub const TOOLKIT_VERSION: &str = env!("SERRATE_CUDA_VERSION");
/// The GPUs that the build has machine code for, as in "sm_80, sm_90".
pub const ARCHITECTURES: &str = env!("SERRATE_CUDA_ARCHITECTURES");

/// A `cudaError_t`.
pub type Status = i32;

const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
pub(super) const INSUFFICIENT_DRIVER: Status = 35;
const INVALID_DEVICE_FUNCTION: Status = 98;
const NO_KERNEL_IMAGE: Status = 209;
const JIT_COMPILER_NOT_FOUND: Status = 221;
const UNSUPPORTED_PTX_VERSION: Status = 222;
const JIT_DISABLED: Status = 223;

#[inline]
pub fn check_status(status: Status, gpu: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(diagnose(status, gpu)) }
}

#[cold]
fn diagnose(status: Status, gpu: i32) -> Error {
    Error::Cuda(match status {
        OUT_OF_MEMORY => return Error::DriverOutOfMemory,
        INSUFFICIENT_DRIVER => driver_too_old(),
        INVALID_DEVICE_FUNCTION
        | NO_KERNEL_IMAGE
        | JIT_COMPILER_NOT_FOUND
        | UNSUPPORTED_PTX_VERSION
        | JIT_DISABLED => no_code_for(
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu).unwrap_or(0),
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu).unwrap_or(0),
        ),
        NOT_INITIALIZED => format!(
            "CUDA error {status}: initialization error. A forked child cannot use its parent's \
             CUDA, so start it with the \"spawn\" method"
        ),
        _ => format!("CUDA error {status}: {}", description(status)),
    })
}

fn driver_too_old() -> String {
    let mut version = 0;
    if is_installed() {
        // SAFETY: the driver writes one int.
        unsafe { cuDriverGetVersion(&mut version) };
    }
    let (major, minor) = (version / 1000, version % 1000 / 10);
    format!(
        "serrate was built with CUDA {TOOLKIT_VERSION}, but the NVIDIA driver supports only CUDA \
         {major}.{minor}. Update the driver (CUDA 13 needs 580 or later), or point CUDA_HOME at a \
         toolkit that it supports (12.4 or later) and reinstall serrate from source"
    )
}

fn no_code_for(major: usize, minor: usize) -> String {
    format!(
        "serrate was built for {ARCHITECTURES} and has no code that runs on this \
         sm_{major}{minor} GPU. Reinstall it from source with \
         TORCH_CUDA_ARCH_LIST={major}.{minor} in the environment"
    )
}

/// Asks our static runtime, which has statuses that the driver lacks, and which cudarc cannot load.
fn description(status: Status) -> String {
    unsafe extern "C" {
        safe fn cudaGetErrorString(status: Status) -> *const c_char;
    }
    // SAFETY: the runtime has a static string for any status.
    unsafe { CStr::from_ptr(cudaGetErrorString(status)) }.to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(status: Status) -> String {
        diagnose(status, 0).to_string()
    }

    #[test]
    fn our_statuses_are_the_runtimes() {
        assert!(description(OUT_OF_MEMORY).contains("out of memory"));
        assert!(description(NOT_INITIALIZED).contains("initialization error"));
        assert!(description(INSUFFICIENT_DRIVER).contains("driver version is insufficient"));
        assert!(description(INVALID_DEVICE_FUNCTION).contains("invalid device function"));
        assert!(description(NO_KERNEL_IMAGE).contains("no kernel image"));
        for status in [JIT_COMPILER_NOT_FOUND, UNSUPPORTED_PTX_VERSION, JIT_DISABLED] {
            assert!(description(status).contains("PTX"));
        }
    }

    #[test]
    fn an_old_driver_is_told_both_ways_out() {
        let message = message(INSUFFICIENT_DRIVER);
        assert!(message.contains(&format!("built with CUDA {TOOLKIT_VERSION}")));
        assert!(message.contains("Update the driver") && message.contains("CUDA_HOME"));
    }

    #[test]
    fn a_gpu_without_code_is_told_what_to_build() {
        assert!(message(NO_KERNEL_IMAGE).contains(&format!("built for {ARCHITECTURES}")));
        let hopper = no_code_for(9, 0);
        assert!(hopper.contains("this sm_90 GPU") && hopper.contains("TORCH_CUDA_ARCH_LIST=9.0"));
    }

    #[test]
    fn other_statuses_keep_cudas_words() {
        assert_eq!(message(1), "CUDA error 1: invalid argument");
    }
}
