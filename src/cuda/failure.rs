//! Turns a CUDA status into a message that says what to do.

use std::ffi::{CStr, c_char};

use super::{ARCHITECTURES, Status, TOOLKIT_VERSION};

const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const INSUFFICIENT_DRIVER: Status = 35;
const INVALID_DEVICE_FUNCTION: Status = 98;
const NO_KERNEL_IMAGE: Status = 209;
const JIT_COMPILER_NOT_FOUND: Status = 221;
const UNSUPPORTED_PTX_VERSION: Status = 222;
const JIT_DISABLED: Status = 223;

const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
const COMPUTE_CAPABILITY_MINOR: i32 = 76;

// From the static CUDA runtime, which answers with a status where there is no driver.
unsafe extern "C" {
    safe fn cudaDriverGetVersion(version: &mut i32) -> Status;
    safe fn cudaDeviceGetAttribute(value: &mut i32, attribute: i32, gpu: i32) -> Status;
    safe fn cudaGetErrorString(status: Status) -> *const c_char;
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchFailure {
    #[error(
        "serrate was built with CUDA {TOOLKIT_VERSION}, but the NVIDIA driver supports only CUDA \
         {major}.{minor}. Update the driver (CUDA 13 needs 580 or later), or point CUDA_HOME at a \
         toolkit that it supports (12.4 or later) and reinstall serrate from source"
    )]
    DriverTooOld { major: i32, minor: i32 },

    #[error(
        "serrate was built for {ARCHITECTURES} and has no code that runs on this \
         sm_{major}{minor} GPU. Reinstall it from source with \
         TORCH_CUDA_ARCH_LIST={major}.{minor} in the environment"
    )]
    NoCodeForGpu { major: i32, minor: i32 },

    #[error("CUDA out of memory. The driver has no room to load the kernel")]
    OutOfMemory,

    #[error(
        "CUDA error {NOT_INITIALIZED}: initialization error. A forked child cannot use its \
         parent's CUDA, so start it with the \"spawn\" method"
    )]
    NotInitialized,

    #[error("CUDA error {status}: {description}")]
    Other { status: Status, description: String },
}

impl LaunchFailure {
    pub(super) fn diagnose(status: Status, gpu: i32) -> Self {
        match status {
            INSUFFICIENT_DRIVER => {
                let mut version = 0;
                cudaDriverGetVersion(&mut version);
                Self::DriverTooOld { major: version / 1000, minor: version % 1000 / 10 }
            }
            INVALID_DEVICE_FUNCTION
            | NO_KERNEL_IMAGE
            | JIT_COMPILER_NOT_FOUND
            | UNSUPPORTED_PTX_VERSION
            | JIT_DISABLED => {
                let (mut major, mut minor) = (0, 0);
                cudaDeviceGetAttribute(&mut major, COMPUTE_CAPABILITY_MAJOR, gpu);
                cudaDeviceGetAttribute(&mut minor, COMPUTE_CAPABILITY_MINOR, gpu);
                Self::NoCodeForGpu { major, minor }
            }
            OUT_OF_MEMORY => Self::OutOfMemory,
            NOT_INITIALIZED => Self::NotInitialized,
            _ => {
                // SAFETY: the runtime has a static string for any status.
                let description = unsafe { CStr::from_ptr(cudaGetErrorString(status)) };
                Self::Other { status, description: description.to_string_lossy().into() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(status: Status) -> String {
        LaunchFailure::diagnose(status, 0).to_string()
    }

    #[test]
    fn our_statuses_are_the_runtimes() {
        // SAFETY: the runtime has a static string for any status.
        let text = |status| unsafe { CStr::from_ptr(cudaGetErrorString(status)) }.to_str().unwrap();
        assert!(text(OUT_OF_MEMORY).contains("out of memory"));
        assert!(text(NOT_INITIALIZED).contains("initialization error"));
        assert!(text(INSUFFICIENT_DRIVER).contains("driver version is insufficient"));
        assert!(text(INVALID_DEVICE_FUNCTION).contains("invalid device function"));
        assert!(text(NO_KERNEL_IMAGE).contains("no kernel image"));
        for status in [JIT_COMPILER_NOT_FOUND, UNSUPPORTED_PTX_VERSION, JIT_DISABLED] {
            assert!(text(status).contains("PTX"));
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
        let hopper = LaunchFailure::NoCodeForGpu { major: 9, minor: 0 }.to_string();
        assert!(hopper.contains("this sm_90 GPU") && hopper.contains("TORCH_CUDA_ARCH_LIST=9.0"));
    }

    #[test]
    fn other_statuses_keep_cudas_words() {
        assert_eq!(message(1), "CUDA error 1: invalid argument");
    }
}
