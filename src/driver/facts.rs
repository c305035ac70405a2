//! What a launch plan knows about its GPU.

use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};

use super::{MAX_GPUS, attribute};
use crate::error::Result;

/// The size of a GPU. It may change how fast a kernel runs but never its result, so a plan that
/// decides the order of float additions must not use it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Facts {
    pub multiprocessors: usize,
    pub threads_per_multiprocessor: usize,
    /// An H200 has more than an H100.
    pub l2_bytes: usize,
    /// The major compute capability, such as 9 for an H100.
    pub generation: usize,
}

impl Facts {
    /// The GPU on which the plans were tuned.
    pub const H100: Self = Self {
        multiprocessors: 132,
        threads_per_multiprocessor: 2048,
        l2_bytes: 50 << 20,
        generation: 9,
    };

    /// Asks the driver once for each GPU. If the driver fails, so will the launch, which says why.
    #[inline]
    pub fn of(gpu: i32) -> Self {
        static KNOWN: [OnceLock<Facts>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
        *KNOWN[gpu as usize].get_or_init(|| Self::query(gpu).unwrap_or(Self::H100))
    }

    fn query(gpu: i32) -> Result<Self> {
        let ask = |name| attribute(name, gpu);
        Ok(Self {
            multiprocessors: ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            threads_per_multiprocessor: ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            l2_bytes: ask(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            generation: ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        })
    }

    /// How many threads the GPU runs at once.
    pub const fn resident_threads(self) -> usize {
        self.multiprocessors * self.threads_per_multiprocessor
    }

    /// Scales a number of threads, blocks or items that fills an H100 to one that fills this GPU.
    /// On an H100 or an H200 it stays the same, and it never becomes zero.
    pub const fn scale(self, on_h100: usize) -> usize {
        (on_h100 * self.resident_threads()).div_ceil(Self::H100.resident_threads())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_scale_with_the_threads_that_run_at_once() {
        assert_eq!(Facts::H100.scale(1000), 1000);
        assert_eq!(Facts { multiprocessors: 66, ..Facts::H100 }.scale(1000), 500);
        assert_eq!(Facts { threads_per_multiprocessor: 1536, ..Facts::H100 }.scale(1000), 750);
        assert_eq!(Facts { multiprocessors: 1, ..Facts::H100 }.scale(4), 1);
    }
}
