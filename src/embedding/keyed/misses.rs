//! The scratch memory of `csrc/embedding/keyed/misses.cuh`.

use crate::cuda::{self, Facts};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("embedding/keyed/misses.cuh");

/// One allocation, which is handed out in arrays. They last as long as it does.
pub struct Scratch {
    tensor: Tensor,
    used: usize,
}

impl Scratch {
    const ALIGNMENT: usize = 16;

    /// Has room for the misses among `num_ids` ids, and for more arrays of these sizes in bytes.
    pub fn new(gpu: i32, num_ids: usize, more: &[usize]) -> Result<Self> {
        let of_misses =
            [size_of::<Miss>(), size_of::<u32>(), 2 * size_of::<Ballot>()].map(|it| it * num_ids);
        let padded = of_misses.iter().chain(more).map(|it| it.next_multiple_of(Self::ALIGNMENT));
        Ok(Self { tensor: Tensor::empty(&[padded.sum()], DType::U8, Device::Cuda(gpu))?, used: 0 })
    }

    pub fn take<T>(&mut self, len: usize) -> *mut T {
        let start = self.used;
        self.used += (len * size_of::<T>()).next_multiple_of(Self::ALIGNMENT);
        assert!(self.used <= self.tensor.numel());
        self.tensor.as_mut_ptr().wrapping_add(start).cast()
    }

    /// `count` points to a word on the GPU that is zero.
    pub fn misses(&mut self, gpu: i32, num_ids: usize, count: *mut u8) -> Misses {
        Misses {
            count,
            list: self.take(num_ids),
            votes: self.take::<u32>(num_ids).cast(),
            ballots: self.take(2 * num_ids),
            num_ids: num_ids as u32,
            num_multiprocessors: Facts::of(gpu).multiprocessors as u32,
        }
    }
}
