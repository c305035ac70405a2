//! Finds the runs of equal keys in a sorted list, as `csrc/embedding/index/runs.cu` describes them.

#[allow(unsafe_code)]
mod cuda;

use crate::error::Result;
use crate::torch::{DType, Device, Tensor, parallel};

/// The optional outputs that a caller wants.
#[derive(Clone, Copy, Default)]
pub struct RunOutputs {
    pub lengths: bool,
    pub starts: bool,
    pub keys: bool,
}

pub struct Runs {
    /// These two are zero after the last run.
    pub values: Tensor,
    pub lengths: Option<Tensor>,
    /// There is one more of these. After the last run, they are the number of keys.
    pub starts: Option<Tensor>,
    /// Its one entry also counts the runs that found no room.
    pub count: Tensor,
    /// The sorted keys, in the dtype of `values`.
    pub keys: Option<Tensor>,
}

impl Runs {
    /// Takes fewer than 2^31 contiguous keys, and makes room for `capacity` runs.
    pub fn of(keys: Tensor, capacity: usize, dtype: DType, wanted: RunOutputs) -> Result<Self> {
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
            Device::Cuda(gpu) => cuda::find_runs(gpu, &keys, &mut runs)?,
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
}
