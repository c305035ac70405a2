//! Checks the tensors of keyed tables, and initialises their rows on the CPU.

use std::ptr;

use super::index::{Index, KeyIndex};
use crate::common::check::{self, Item};
use crate::common::hash::mix;
use crate::embedding::tables::{Format, MAX_DIM};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, Undeclared, structure};

crate::cuda::declarations!("embedding/keyed/tables.cuh");

/// A table's rows and candidates together stay below this, so that its index has under 2^32 slots.
pub const MAX_ENTRIES: usize = (1 << 31) - 1;

structure! {
    /// Each list has an entry for each keyed table.
    pub struct KeyedArgs<'a> {
        pub indexes: &'a [Undeclared],
        pub counters: &'a [Undeclared],
        /// On a GPU, these are in the host's memory.
        pub reports: &'a [Undeclared],
        pub weights: &'a [Undeclared],
        pub max_rows: &'a [i64],
        /// Zero admits nothing.
        pub min_counts: &'a [i64],
        pub num_sent: &'a [i64],
        pub init_ranges: &'a [f64],
    }
}

/// A keyed table that has been checked.
pub struct Checked<'a> {
    pub raw: KeyedTable,
    pub index: Index<'a>,
}

impl<'a> KeyedArgs<'a> {
    pub fn checked(self, on: Device) -> Result<Vec<Checked<'a>>> {
        let lengths = [
            ("counters", self.counters.len()),
            ("reports", self.reports.len()),
            ("weights", self.weights.len()),
            ("max_rows", self.max_rows.len()),
            ("min_counts", self.min_counts.len()),
            ("num_sent", self.num_sent.len()),
            ("init_ranges", self.init_ranges.len()),
        ];
        for length in lengths {
            check::same_length(("indexes", self.indexes.len()), length)?;
        }
        list::try_collect((0..self.indexes.len()).map(|number| self.table(number, on)))
    }

    fn table(self, number: usize, on: Device) -> Result<Checked<'a>> {
        let (index, weights) = (Index::to_write(&self.indexes[number], on)?, &self.weights[number]);
        check::device("weights", weights, on)?;
        check::rank("weights", weights, 2)?;
        weights.check_is_plain("weights")?;
        let capacity = check::below("a table's capacity", weights.shape()[0], MAX_ENTRIES)?;
        let max_rows = check::size(Item("max_rows", number), self.max_rows[number])?;
        let raw = KeyedTable {
            index: index.raw,
            counters: words("counters", &self.counters[number], on)?,
            report: words("reports", &self.reports[number], on)?,
            weights: weights.as_target(),
            capacity,
            max_rows: max_rows.min(capacity),
            max_candidates: (index.raw.size / 2).saturating_sub(capacity),
            num_sent: self.num_sent[number],
            min_count: check::below("min_count", self.min_counts[number], 1 << 30)? as u32,
            dim: check::below("a table's width", weights.shape()[1], MAX_DIM + 1)? as u32,
            init_range: self.init_ranges[number] as f32,
            format: Format::of("weights", weights, Format::FLOATS)?,
        };
        Ok(Checked { raw, index })
    }
}

/// Takes a tensor that holds one struct of int64.
fn words<T>(name: &str, tensor: &Undeclared, on: Device) -> Result<*mut T> {
    check::device(name, tensor, on)?;
    check::dtype(name, tensor, &[DType::I64])?;
    let (expected, actual) = (size_of::<T>() / size_of::<i64>(), tensor.numel());
    ensure!(actual == expected, "{name} must have {expected} entries each, got {actual}");
    tensor.check_is_plain(name)?;
    Ok(tensor.as_target().cast())
}

/// These need a table on the CPU, which no other thread uses.
impl Checked<'_> {
    pub fn counters(&self) -> Counters {
        assert_eq!(self.index.device, Device::Cpu);
        // SAFETY: the tensor has these words.
        unsafe { self.raw.counters.read() }
    }

    /// Reports the counters, and stores them without the candidates that have got rows.
    pub fn publish(&self, mut counters: Counters, num_promoted: i64) {
        let KeyedTable { num_sent, .. } = self.raw;
        let report = Report {
            not_rows: num_sent.wrapping_sub(counters.num_rows),
            not_candidates: num_sent.wrapping_sub(counters.num_candidates),
            num_sent,
            num_refused: counters.num_refused,
            has_moved: 0,
        };
        counters.num_candidates = counters.num_candidates.wrapping_sub(num_promoted);
        assert_eq!(self.index.device, Device::Cpu);
        // SAFETY: the tensors have these words. No user sees them, so no slice has them too.
        unsafe { (self.raw.counters.write(counters), self.raw.report.write(report)) };
    }

    /// Gives a row the values of `NewRow::initialise`. `buffer` has room for the widest row.
    pub fn initialise(&self, row: usize, id: i64, buffer: &mut [f32]) {
        let KeyedTable { weights, capacity, dim, format, init_range, .. } = self.raw;
        let (values, row_bytes) = (&mut buffer[..dim as usize], format.row_bytes(dim as usize));
        let of_row = mix(mix(id as u64).wrapping_add(self.counters().seed as u64));
        for (value, count) in values.iter_mut().zip(1_u64..) {
            let bits = mix(of_row.wrapping_add(count.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
            *value = (bits as i64 >> 39 | 1) as f32 / (1 << 24) as f32 * init_range;
        }
        assert!(row < capacity);
        let bytes = ptr::slice_from_raw_parts_mut(weights.wrapping_add(row * row_bytes), row_bytes);
        if row_bytes > 0 {
            // SAFETY: the row is inside the weights, whose floats no slice of ids shares.
            format.store(values, None, unsafe { &mut *bytes });
        }
    }
}
