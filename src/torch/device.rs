//! Where a tensor lives, and PyTorch's notion of the current GPU and stream.

use std::ffi::c_void;
use std::fmt;

use super::abi::{self, Handle};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(i32),
}

impl Device {
    pub fn gpu(self) -> Option<i32> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpu) => Some(gpu),
        }
    }

    pub(super) fn from_code(code: i32, index: i32) -> Option<Self> {
        match abi::codes() {
            codes if code == codes.cpu => Some(Self::Cpu),
            codes if code == codes.cuda => Some(Self::Cuda(index)),
            _ => None,
        }
    }

    pub(super) fn code_and_index(self) -> (i32, i32) {
        match self {
            Self::Cpu => (abi::codes().cpu, -1),
            Self::Cuda(index) => (abi::codes().cuda, index),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// Makes a GPU this thread's current one until dropped.
pub struct CudaGuard {
    handle: Handle,
    gpu: i32,
}

impl CudaGuard {
    pub fn new(gpu: i32) -> Result<Self> {
        // SAFETY: PyTorch checks the index.
        Ok(Self { handle: unsafe { abi::aoti_torch_create_cuda_guard(gpu) }?, gpu })
    }

    /// The `cudaStream_t` on which PyTorch queues this thread's work.
    pub fn current_stream(&self) -> Result<*mut c_void> {
        // SAFETY: PyTorch checks the index.
        unsafe { abi::aoti_torch_get_current_cuda_stream(self.gpu) }
    }
}

impl Drop for CudaGuard {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        let _ = unsafe { abi::aoti_torch_delete_cuda_guard(self.handle) };
    }
}
