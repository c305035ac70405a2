//! A stable radix sort of ids, for every family.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use std::ops::Range;

use crate::cuda::Indices;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Tensor, parallel};

/// Orders signed keys by a range of their bits. Equal keys keep their order.
pub struct Sort<'a> {
    /// The keys have passed [`crate::common::check::indices`].
    keys: &'a Tensor,
    bits: Range<u32>,
    /// The dtype of the sorted keys. If it is narrower than the input's, keys are clamped to it.
    key_dtype: DType,
    tables: Option<ByTable>,
}

/// Says that the keys number the rows of some tables, and that they come table by table.
#[derive(Clone, Copy)]
pub struct ByTable {
    /// The first position of each feature, and the first key of its table. Those never fall.
    pub starts: Indices,
    pub first_keys: Indices,
    /// No first key is more than this below the next, or below `no_key`.
    pub max_rows: usize,
    /// The largest key, which any table may have.
    pub no_key: usize,
}

impl<'a> Sort<'a> {
    pub fn new(keys: &'a Tensor, bits: Range<u32>) -> Self {
        assert!(bits.start <= bits.end && bits.end <= 8 * keys.dtype().size() as u32);
        Self { keys, bits, key_dtype: keys.dtype(), tables: None }
    }

    /// Sorts keys from 0 to `2^num_bits - 1`, which come out as int32 if that holds them.
    pub fn on_low_bits(keys: &'a Tensor, num_bits: u32) -> Self {
        let key_dtype = if num_bits < i32::BITS { DType::I32 } else { keys.dtype() };
        Self { keys, bits: 0..num_bits.min(8 * key_dtype.size() as u32), key_dtype, tables: None }
    }

    /// Sorts keys from 0 to `max_key`, which come out as int32 if that holds them.
    pub fn up_to(keys: &'a Tensor, max_key: u64) -> Self {
        Self::on_low_bits(keys, u64::BITS - max_key.leading_zeros())
    }

    /// Lets a GPU take short cuts. It may then leave each `no_key` at the end of its own table.
    pub fn by_table(self, tables: Option<ByTable>) -> Self {
        Self { tables, ..self }
    }

    pub fn keys(&self) -> Result<Tensor> {
        self.run(None, None)
    }

    /// Returns the sorted keys, and the int32 position that each had in the input.
    pub fn with_positions(&self) -> Result<(Tensor, Tensor)> {
        let mut positions = self.output(DType::I32)?;
        Ok((self.run(None, Some(&mut positions))?, positions))
    }

    /// Returns the sorted keys, and their values in the same order. A value has 4 or 8 bytes, and
    /// values beyond the last key are ignored.
    pub fn pairs(&self, values: &Tensor) -> Result<(Tensor, Tensor)> {
        assert!(values.device() == self.keys.device() && values.numel() >= self.keys.numel());
        assert!(matches!(values.dtype().size(), 4 | 8));
        let mut sorted = self.output(values.dtype())?;
        Ok((self.run(Some(&*values.contiguous()?), Some(&mut sorted))?, sorted))
    }

    fn output(&self, dtype: DType) -> Result<Tensor> {
        let count = self.keys.numel();
        ensure!(u32::try_from(count).is_ok(), "can sort fewer than 2^32 entries, got {count}");
        Tensor::empty(&[count], dtype, self.keys.device())
    }

    /// Without `values`, each key's value is its position.
    fn run(&self, values: Option<&Tensor>, sorted_values: Option<&mut Tensor>) -> Result<Tensor> {
        let mut keys = self.output(self.key_dtype)?;
        match keys.device() {
            _ if keys.is_empty() => {}
            Device::Cpu => cpu::sort(self, values, &mut keys, sorted_values)?,
            Device::Cuda(gpu) => cuda::sort(gpu, self, values, &mut keys, sorted_values)?,
        }
        Ok(keys)
    }
}

/// Returns the int64 offsets of the keys from 0 to `num_keys - 1` in a sorted list.
pub fn starts(sorted: &Tensor, num_keys: usize) -> Result<Tensor> {
    let mut starts = Tensor::empty(&[num_keys.saturating_add(1)], DType::I64, sorted.device())?;
    if let Device::Cuda(gpu) = sorted.device() {
        return cuda::find_starts(gpu, sorted, &mut starts).map(|()| starts);
    }
    const SEARCH_BYTES: usize = 64;
    let sorted = sorted.indices()?;
    let start = |key| sorted.partition_point(|&other| other < key as i64) as i64;
    parallel::fill_indices(&mut starts, SEARCH_BYTES, start);
    Ok(starts)
}
