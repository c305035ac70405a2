//! Each column's sorted boundaries or masks, and the binary search through them.

use std::hint::select_unpredictable;
use std::ops::Range;

use crate::common::check;
use crate::common::offsets::clamped;
use crate::cuda::upload;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Tensor};

/// The kernels index a list with 32 bits.
pub fn check_size(name: impl std::fmt::Display, size: usize) -> Result<()> {
    ensure!(size < 1 << 31, "{name} must have fewer than 2^31 entries, got {size}");
    Ok(())
}

/// A sorted list of 8-byte items for each column. The lists lie one after the other in one tensor.
pub struct SortedLists<'a> {
    pub items: MaybeCopied<'a>,
    /// The number of leading items that belong to columns.
    pub num_items: usize,
    pub offsets: ListOffsets<'a>,
}

pub enum ListOffsets<'a> {
    /// Offsets that the host has made for this call.
    Listed(Vec<usize>),
    /// Offsets on the columns' device, which may hold anything.
    Packed(MaybeCopied<'a>),
}

impl<'a> SortedLists<'a> {
    /// Column `c` has `items[offsets[c]..offsets[c + 1]]`. More items may follow the last column's.
    pub fn listed(items: &[i64], offsets: Vec<usize>, device: Device) -> Result<Self> {
        let num_items = offsets[offsets.len() - 1];
        check_size("masks", num_items)?;
        let items = MaybeCopied::Copy(upload(items, device)?);
        Ok(Self { items, num_items, offsets: ListOffsets::Listed(offsets) })
    }

    /// Takes a module's two int64 buffers: the items and the offsets. The last `num_spare` items
    /// belong to no column.
    pub fn packed(
        buffers: [(&str, &'a Tensor); 2],
        num_spare: usize,
        device: Device,
    ) -> Result<Self> {
        for ((name, buffer), fewest) in buffers.into_iter().zip([num_spare, 1]) {
            check::indices(name, buffer, device)?;
            check::dtype(name, buffer, &[DType::I64])?;
            check_size(name, buffer.numel())?;
            ensure!(buffer.numel() >= fewest, "{name} must not be empty");
        }
        let [(_, items), (_, offsets)] = buffers;
        let offsets = ListOffsets::Packed(offsets.contiguous()?);
        Ok(Self { items: items.contiguous()?, num_items: items.numel() - num_spare, offsets })
    }

    pub fn num_columns(&self) -> usize {
        match &self.offsets {
            ListOffsets::Listed(offsets) => offsets.len() - 1,
            ListOffsets::Packed(offsets) => offsets.numel() - 1,
        }
    }

    /// The range of a column's items. The offsets must be on the host.
    pub fn range(&self, column: usize) -> Range<usize> {
        match &self.offsets {
            ListOffsets::Listed(offsets) => offsets[column]..offsets[column + 1],
            ListOffsets::Packed(offsets) => {
                let offsets = offsets.elements();
                clamped(offsets[column], offsets[column + 1], self.num_items)
            }
        }
    }

    /// All items, read as doubles.
    pub fn doubles(&self) -> &[f64] {
        bytemuck::cast_slice(self.items.elements::<i64>())
    }
}

/// Counts the items that are not above a value. Unlike `partition_point`, it probes where C++'s
/// `std::upper_bound` does, so that unsorted boundaries give RecIS's answer.
pub fn upper_bound<T: Copy>(items: &[T], is_below: impl Fn(T) -> bool) -> usize {
    let probe = |(low, high): (usize, usize)| {
        let middle = (low + high) / 2;
        select_unpredictable(is_below(items[middle]), (low, middle), (middle + 1, high))
    };
    // The number of steps depends on the value only at the very end, so branches predict well.
    let sure_steps = (items.len() + 1).ilog2();
    let (low, high) = (0..sure_steps).fold((0, items.len()), |range, _| probe(range));
    if low < high { probe((low, high)).0 } else { low }
}
