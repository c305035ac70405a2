//! Where rows and their states are. The structs are those of `csrc/embedding/backward/storage.cuh`.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use bytemuck::{Pod, Zeroable};

use crate::common::check;
use crate::embedding::buffer::{Buffer, PLACED_ON_DEVICE};
use crate::embedding::format::Format;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, Tensor, Undeclared};

/// The weights, and the two states.
pub const NUM_PARTS: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Place {
    placement: i64,
    start: usize,
}

impl Place {
    /// In a storage of one buffer.
    pub fn at(start: usize) -> Self {
        Self { placement: PLACED_ON_DEVICE, start }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TableLayout {
    pub first_row: i64,
    pub dim: usize,
    pub places: [Place; NUM_PARTS],
}

impl TableLayout {
    pub fn check(tables: &Tensor, on: Device) -> Result<()> {
        const WORDS: usize = size_of::<TableLayout>() / size_of::<i64>();
        /// Of the CUDA twin.
        const ALIGNMENT: usize = 16;
        check::device("tables", tables, on)?;
        check::dtype("tables", tables, &[DType::I64])?;
        ensure!(
            matches!(tables.sizes(), [(1..), WORDS])
                && tables.as_ptr().addr().is_multiple_of(ALIGNMENT),
            "tables must come from an embedding module"
        );
        check::contiguous("tables", tables)
    }

    /// The number of the table of a key that has a row.
    pub fn number_of(tables: &[Self], key: i64) -> usize {
        tables.partition_point(|table| table.first_row <= key) - 1
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Extent {
    #[default]
    None,
    PerRow,
    PerColumn,
}

/// One part of all tables, in up to two contiguous buffers that may be written.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Storage<'a> {
    buffers: [Buffer; 2],
    pub format: Format,
    pub extent: Extent,
    tensors: PhantomData<&'a Tensor>,
}

// SAFETY: it only hands out raw pointers.
unsafe impl Sync for Storage<'_> {}

impl<'a> Storage<'a> {
    /// Of the device's buffer and the host's.
    pub fn of_weights(pair: &'a [Undeclared], on: Device) -> Result<Self> {
        Self::new("the weights", pair, Format::TRAINABLE, Extent::PerColumn, on)
    }

    pub fn of_state(pair: &'a [Undeclared], extent: Extent, on: Device) -> Result<Self> {
        match extent {
            Extent::None => Ok(Self::default()),
            _ => Self::new("the optimizer's state", pair, &[DType::F32], extent, on),
        }
    }

    /// A new tensor in the place of the weights, whatever their placement.
    pub fn of_output(rows: &'a mut Tensor) -> Result<Self> {
        let format = Format::of("the weights", rows, Format::FLOATS)?;
        Ok(Self::of_one(Buffer { data: rows.as_mut_ptr(), size: rows.numel() }, format))
    }

    /// Of one buffer, whatever a table's placement.
    pub fn of_rows(name: &str, rows: &'a InPlace, allowed: &[DType], on: Device) -> Result<Self> {
        check::device(name, rows, on)?;
        let format = Format::of(name, rows, allowed)?;
        rows.check_is_plain(name)?;
        Ok(Self::of_one(Buffer::in_place(rows), format))
    }

    fn of_one(buffer: Buffer, format: Format) -> Self {
        Self { buffers: [buffer; 2], format, extent: Extent::PerColumn, tensors: PhantomData }
    }

    fn new(
        name: &str,
        pair: &'a [Undeclared],
        allowed: &[DType],
        extent: Extent,
        on: Device,
    ) -> Result<Self> {
        ensure!(pair.len() == 2, "{name} must be in two buffers, got {}", pair.len());
        let mut storage = Self { extent, ..Self::default() };
        let model = pair.iter().find(|tensor| !tensor.is_empty()).unwrap_or(&pair[0]);
        storage.format = Format::of(name, model, allowed)?;
        for (buffer, tensor) in storage.buffers.iter_mut().zip(pair).filter(|(_, t)| !t.is_empty())
        {
            check::device(name, tensor, on)?;
            check::dtype(name, tensor, &[model.dtype()])?;
            tensor.check_is_plain(name)?;
            *buffer = Buffer::in_place(tensor);
        }
        Ok(storage)
    }

    /// The elements of its first buffer.
    pub fn len(&self) -> usize {
        self.buffers[0].size
    }

    pub fn is_aligned_for(&self, width: usize) -> bool {
        let bytes = width * self.format.dtype().size();
        self.buffers.iter().all(|buffer| buffer.data.addr().is_multiple_of(bytes))
    }

    /// Whether the memory that `tensor` spans meets either buffer.
    pub fn overlaps(&self, tensor: &Tensor) -> bool {
        let steps = tensor.sizes().iter().zip(tensor.strides());
        let last: usize = steps.map(|(size, stride)| size.saturating_sub(1) * stride).sum();
        let start = tensor.as_ptr().addr();
        !tensor.is_empty() && self.meets(&(start..start + (last + 1) * tensor.dtype().size()))
    }

    /// Whether no two of these share memory, so that each part of a row can be borrowed on its own.
    pub fn are_apart(parts: &[Self]) -> bool {
        parts.iter().enumerate().all(|(number, part)| {
            part.spans().all(|span| !parts[..number].iter().any(|earlier| earlier.meets(&span)))
        })
    }

    fn meets(&self, other: &Range<usize>) -> bool {
        self.spans().any(|span| span.start.max(other.start) < span.end.min(other.end))
    }

    fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let element_bytes = self.format.dtype().size();
        self.buffers
            .iter()
            .map(move |&Buffer { data, size }| data.addr()..data.addr() + size * element_bytes)
    }

    pub fn has_host_buffer(&self) -> bool {
        self.buffers[1].size > 0 && self.buffers[1].data != self.buffers[0].data
    }

    /// The bytes of a row, unless it would leave its buffer.
    #[inline(always)]
    pub fn locate(&self, place: Place, row: usize, dim: usize) -> Option<*mut [u8]> {
        let size = self.format.dtype().size();
        let len = match self.extent {
            Extent::None => {
                return Some(ptr::slice_from_raw_parts_mut(ptr::dangling_mut::<f32>().cast(), 0));
            }
            Extent::PerRow => size,
            Extent::PerColumn => self.format.row_bytes(dim),
        };
        let buffer = self.buffers[usize::from(place.placement != PLACED_ON_DEVICE)];
        let start = place.start * size + row * len;
        let row = ptr::slice_from_raw_parts_mut(buffer.data.wrapping_add(start), len);
        (start + len <= buffer.size * size).then_some(row)
    }
}
