//! Each column's boundaries or masks, and the search through them.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::ptr;

use crate::common::check;
use crate::common::offsets::clamped;
use crate::cuda::upload;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Tensor};

/// The twin of `Sorted` in `csrc/features/sorted.cuh`.
#[repr(C)]
pub struct Sorted {
    items: *const u8,
    size: u32,
    offsets: *const u8,
}

const _: () = assert!(size_of::<Sorted>() == 24);

impl Sorted {
    /// `size` has passed [`check_size`].
    pub fn new(items: *const u8, size: usize) -> Self {
        Self { items, size: size as u32, offsets: ptr::null() }
    }
}

pub fn check_size(name: impl std::fmt::Display, size: usize) -> Result<()> {
    ensure!(size < 1 << 31, "{name} must have fewer than 2^31 entries, got {size}");
    Ok(())
}

/// A table of 8-byte items, and which of them belong to each column.
pub struct Table<'a> {
    items: MaybeCopied<'a>,
    num_items: usize,
    owners: Owners<'a>,
}

enum Owners<'a> {
    /// Offsets that the host has made for this call.
    Listed(Vec<usize>),
    /// Offsets on the columns' device, which may hold anything.
    Packed(MaybeCopied<'a>),
}

impl<'a> Table<'a> {
    /// Column `c` has `items[offsets[c]..offsets[c + 1]]`. More items may follow the last column's.
    pub fn listed(items: &[i64], offsets: Vec<usize>, device: Device) -> Result<Self> {
        let num_items = offsets[offsets.len() - 1];
        check_size("masks", num_items)?;
        let items = MaybeCopied::Copy(upload(items, device)?);
        Ok(Self { items, num_items, owners: Owners::Listed(offsets) })
    }

    /// From two int64 buffers of a module. The last `num_spare` items belong to no column.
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
        let owners = Owners::Packed(offsets.contiguous()?);
        Ok(Self { items: items.contiguous()?, num_items: items.numel() - num_spare, owners })
    }

    pub fn num_columns(&self) -> usize {
        match &self.owners {
            Owners::Listed(offsets) => offsets.len() - 1,
            Owners::Packed(offsets) => offsets.numel() - 1,
        }
    }

    pub fn num_items(&self) -> usize {
        self.num_items
    }

    pub fn items(&self) -> &Tensor {
        &self.items
    }

    /// A column's items, for the CPU.
    pub fn range(&self, column: usize) -> Range<usize> {
        match &self.owners {
            Owners::Listed(offsets) => offsets[column]..offsets[column + 1],
            Owners::Packed(offsets) => {
                let offsets = offsets.elements();
                clamped(offsets[column], offsets[column + 1], self.num_items)
            }
        }
    }

    /// All items, read as doubles.
    pub fn doubles(&self) -> &[f64] {
        bytemuck::cast_slice(self.items.elements::<i64>())
    }

    /// An input's items, for the GPU.
    pub fn sorted(&self, input: usize) -> Sorted {
        let items = self.items.as_ptr();
        match &self.owners {
            Owners::Listed(_) => {
                let range = self.range(input);
                Sorted::new(items.wrapping_add(range.start * size_of::<i64>()), range.len())
            }
            Owners::Packed(offsets) => {
                Sorted { offsets: offsets.as_ptr(), ..Sorted::new(items, self.num_items) }
            }
        }
    }
}

/// The number of items that a value is not below. It probes where C++ does, unlike
/// `partition_point`, so that unsorted boundaries give RecIS's answer.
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
