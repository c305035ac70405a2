//! The runs of equal keys in a sorted list, as `csrc/embedding/runs.cu` describes them.

use crate::cuda::{self, Indices, MutableIndices, Status, Stream, WithScratch};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor, parallel};

/// Which of the outputs that cost something are wanted.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub lengths: bool,
    pub starts: bool,
    pub keys: bool,
}

pub struct Runs {
    /// These two are zero after the last run.
    pub values: Tensor,
    pub lengths: Option<Tensor>,
    /// Has one entry more. After the last run, these are the number of keys.
    pub starts: Option<Tensor>,
    /// One entry, which also counts the runs that found no room.
    pub count: Tensor,
    /// The sorted keys, in the dtype of `values`.
    pub keys: Option<Tensor>,
}

impl Runs {
    /// Of fewer than 2^31 contiguous keys, with room for `capacity` runs.
    pub fn of(keys: Tensor, capacity: usize, dtype: DType, wanted: Wanted) -> Result<Self> {
        let device = keys.device();
        let new = if keys.is_empty() { Tensor::zeros } else { Tensor::empty };
        let new_if = |is_wanted: bool, len, dtype| is_wanted.then(|| new(&[len], dtype, device));
        let mut runs = Self {
            values: new(&[capacity], dtype, device)?,
            lengths: new_if(wanted.lengths, capacity, DType::I32).transpose()?,
            starts: new_if(wanted.starts, capacity + 1, DType::I32).transpose()?,
            count: new(&[1], DType::I32, device)?,
            keys: new_if(wanted.keys && keys.dtype() != dtype, keys.numel(), dtype).transpose()?,
        };
        match device {
            _ if keys.is_empty() => {}
            Device::Cpu => runs.find_on_cpu(&keys)?,
            Device::Cuda(gpu) => runs.find_on_gpu(gpu, &keys)?,
        }
        runs.keys = runs.keys.or(wanted.keys.then_some(keys));
        Ok(runs)
    }

    fn find_on_cpu(&mut self, keys: &Tensor) -> Result<()> {
        const ITEM_BYTES: usize = 16;
        let keys = keys.indices()?;
        let mut heads = Tensor::empty(&[keys.len()], DType::I32, Device::Cpu)?;
        let (heads, mut count) = (heads.elements_mut::<i32>(), 0);
        for position in 0..keys.len() {
            heads[count] = position as i32;
            count += usize::from(position == 0 || keys[position] != keys[position - 1]);
        }
        self.count.elements_mut()[0] = count as i32;

        let start = |run: usize| heads[..count].get(run).map_or(keys.len(), |&head| head as usize);
        let value = |run| keys.get(start(run)).copied().unwrap_or(0);
        parallel::fill_indices(&mut self.values, ITEM_BYTES, value);
        if let Some(lengths) = &mut self.lengths {
            parallel::fill_indices(lengths, ITEM_BYTES, |run| (start(run + 1) - start(run)) as i64);
        }
        if let Some(starts) = &mut self.starts {
            parallel::fill_indices(starts, ITEM_BYTES, |run| start(run) as i64);
        }
        if let Some(widened) = &mut self.keys {
            widened.elements_mut().copy_from_slice(&keys);
        }
        Ok(())
    }

    fn find_on_gpu(&mut self, gpu: i32, keys: &Tensor) -> Result<()> {
        let args = RunsArgs {
            keys: Indices::of(keys),
            widened_keys: cuda::optional_output(self.keys.as_mut()),
            values: MutableIndices::of(&mut self.values),
            lengths: cuda::optional_output(self.lengths.as_mut()),
            starts: cuda::optional_output(self.starts.as_mut()),
            num_runs: self.count.as_mut_ptr(),
        };
        // SAFETY: `of` has given every output its size and dtype, on `gpu`.
        unsafe { cuda::launch_with_scratch(gpu, serrate_runs, args) }
    }
}

#[repr(C)]
struct RunsArgs {
    keys: Indices,
    widened_keys: *mut u8,
    values: MutableIndices,
    lengths: *mut u8,
    starts: *mut u8,
    num_runs: *mut u8,
}

const _: () = assert!(size_of::<WithScratch<RunsArgs>>() == 112);

unsafe extern "C" {
    fn serrate_runs(call: &WithScratch<RunsArgs>, stream: Stream) -> Status;
}
