//! The memory that holds rows. It may be written in place, so it is handed out as raw pointers.

use std::marker::PhantomData;
use std::ops::Range;
use std::{ptr, slice};

use super::descriptor::{Buffer, Buffers, Location, Region, RowSlots};
use super::format::Format;
use crate::common::check;
use crate::cuda::upload_structs;
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, InPlace, Tensor, Undeclared};

/// One part of all tables, in contiguous buffers. The default holds nothing.
#[derive(Clone, Copy, Default)]
pub struct Storage<'a> {
    pub buffers: Buffers,
    /// The host's copy of the list that `buffers` points to.
    own: &'a [Buffer],
    element_bytes: usize,
}

/// A list of tensors that each hold one part of one table. An empty one leaves its table out.
#[derive(Default)]
pub struct OwnBuffers<'a> {
    list: Vec<Buffer>,
    on_gpu: Option<Tensor>,
    tensors: PhantomData<&'a Tensor>,
}

/// A contiguous matrix of copies of rows, such as the row cache's. The default has no slot.
#[derive(Clone, Copy, Default)]
pub struct Slots<'a> {
    pub matrix: RowSlots,
    tensor: PhantomData<&'a Tensor>,
}

// SAFETY: it only hands out raw pointers.
unsafe impl Sync for Storage<'_> {}
// SAFETY: it only hands out raw pointers.
unsafe impl Sync for OwnBuffers<'_> {}
// SAFETY: it only hands out raw pointers.
unsafe impl Sync for Slots<'_> {}

impl<'a> Storage<'a> {
    /// Takes contiguous tensors that will only be read.
    pub fn to_read(device: &'a Tensor, host: Option<&'a Tensor>, dtype: DType) -> Self {
        let [device, host] =
            [Some(device), host].map(|each| each.map(Buffer::of).unwrap_or_default());
        Self::new(device, host, dtype)
    }

    /// Takes the device's buffer and the host's. An empty one may have any dtype and device.
    pub fn to_write(
        name: &str,
        pair: [Option<&'a Undeclared>; 2],
        dtype: DType,
        on: Device,
    ) -> Result<Self> {
        let [device, host] = pair.map(|tensor| match tensor.filter(|tensor| !tensor.is_empty()) {
            Some(tensor) => Buffer::in_place(name, tensor, &[dtype], on),
            None => Ok(Buffer::default()),
        });
        Ok(Self::new(device?, host?, dtype))
    }

    /// Takes one buffer that holds every table, whatever its location.
    pub fn of_one(name: &str, rows: &'a InPlace, allowed: &[DType], on: Device) -> Result<Self> {
        let buffer = Buffer::in_place(name, rows, allowed, on)?;
        Ok(Self::new(buffer, buffer, rows.dtype()))
    }

    /// Takes a new tensor that stands in for every table, whatever its location.
    pub fn of_output(rows: &'a mut Tensor) -> Self {
        let buffer = Buffer { data: rows.as_mut_ptr(), ..Buffer::of(rows) };
        Self::new(buffer, buffer, rows.dtype())
    }

    fn new(device: Buffer, host: Buffer, dtype: DType) -> Self {
        let buffers = Buffers { device, host, ..Buffers::default() };
        Self { buffers, own: &[], element_bytes: dtype.size() }
    }

    /// Adds this range of a list, in which the first is table 0's.
    pub fn with_own(self, all: &'a OwnBuffers, range: Range<usize>) -> Self {
        let first = all.on_gpu.as_ref().map_or(ptr::null(), Tensor::as_ptr).cast::<Buffer>();
        let (own, num_own) = (first.wrapping_add(range.start), range.len());
        Self { buffers: Buffers { own, num_own, ..self.buffers }, own: &all.list[range], ..self }
    }

    /// Whether vectors of this many elements can be loaded from the start of every buffer.
    pub fn is_aligned_for(&self, width: usize) -> bool {
        self.spans().all(|span| span.start.is_multiple_of(width * self.element_bytes))
    }

    /// The addresses in each buffer.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let all = [&self.buffers.device, &self.buffers.host].into_iter().chain(self.own);
        all.map(|&Buffer { data, num_bytes }| data.addr()..data.addr() + num_bytes)
    }

    pub fn has_host_buffer(&self) -> bool {
        let Buffers { device, host, .. } = self.buffers;
        host.num_bytes > 0 && host.data != device.data
    }

    /// Returns what a buffer on the CPU holds from a region's first row on.
    ///
    /// # Safety
    /// Nothing writes it while the slice is in use.
    pub unsafe fn bytes_from(&self, region: &Region) -> &'a [u8] {
        match self.from(region) {
            Buffer { num_bytes: 0, .. } => &[],
            // SAFETY: these bytes are a borrowed tensor's, and the caller vouches for the rest.
            Buffer { data, num_bytes } => unsafe { slice::from_raw_parts(data, num_bytes) },
        }
    }

    /// The bytes of a row, unless it would leave its buffer. An absent part has no bytes.
    #[inline(always)]
    pub fn locate(&self, region: &Region, row: usize) -> Option<*mut [u8]> {
        let len = region.row_bytes as usize;
        if len == 0 {
            return Some(ptr::slice_from_raw_parts_mut(ptr::dangling_mut::<f32>().cast(), 0));
        }
        let (rows, start) = (self.from(region), row * len);
        let bytes = ptr::slice_from_raw_parts_mut(rows.data.wrapping_add(start), len);
        (start + len <= rows.num_bytes).then_some(bytes)
    }

    #[inline(always)]
    fn from(&self, region: &Region) -> Buffer {
        if region.is_at(Location::Own) {
            return self.own.get(region.start).copied().unwrap_or_default();
        }
        let Buffers { device, host, .. } = self.buffers;
        let shared = if region.is_at(Location::Device) { device } else { host };
        let start = region.start.min(shared.num_bytes);
        Buffer { data: shared.data.wrapping_add(start), num_bytes: shared.num_bytes - start }
    }
}

impl<'a> OwnBuffers<'a> {
    /// Takes tensors that will only be read.
    pub fn to_read(name: &str, tensors: &'a [Tensor], dtype: DType, on: Device) -> Result<Self> {
        let buffers = tensors.iter().map(|tensor| {
            if !tensor.is_empty() {
                check::device(name, tensor, on)?;
                check::dtype(name, tensor, &[dtype])?;
                check::contiguous(name, tensor)?;
            }
            Ok(Buffer::of(tensor))
        });
        Self::new(list::try_collect(buffers)?, on)
    }

    /// Takes each tensor with the dtype that it must have.
    pub fn to_write(
        name: &str,
        tensors: impl Iterator<Item = (&'a Undeclared, DType)>,
        on: Device,
    ) -> Result<Self> {
        let buffers = tensors.map(|(tensor, dtype)| match tensor.is_empty() {
            true => Ok(Buffer::default()),
            false => Buffer::in_place(name, tensor, &[dtype], on),
        });
        Self::new(list::try_collect(buffers)?, on)
    }

    /// A GPU gets the list anew in every call, so a user may replace any tensor at any time.
    fn new(list: Vec<Buffer>, on: Device) -> Result<Self> {
        let on_gpu = match on {
            Device::Cuda(gpu) if !list.is_empty() => Some(upload_structs(&list, gpu)?),
            _ => None,
        };
        Ok(Self { list, on_gpu, tensors: PhantomData })
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }
}

impl<'a> Slots<'a> {
    /// Takes a contiguous matrix that will only be read.
    pub fn to_read(rows: &'a Tensor, format: Format) -> Self {
        Self::new(Buffer::of(rows).data, rows, format)
    }

    /// Takes a matrix whose shape has been checked.
    pub fn to_write(name: &str, rows: &'a InPlace, allowed: &[DType], on: Device) -> Result<Self> {
        let buffer = Buffer::in_place(name, rows, allowed, on)?;
        Ok(Self::new(buffer.data, rows, Format::of(name, rows, allowed)?))
    }

    /// Takes a new float32 matrix.
    pub fn of_output(rows: &'a mut Tensor) -> Self {
        Self::new(rows.as_mut_ptr(), rows, Format::F32)
    }

    fn new(data: *mut u8, rows: &Tensor, format: Format) -> Self {
        let matrix = RowSlots { data, num_slots: rows.sizes()[0], width: rows.sizes()[1], format };
        Self { matrix, tensor: PhantomData }
    }

    pub fn is_empty(&self) -> bool {
        self.span().is_empty()
    }

    /// Whether vectors of this many elements can be loaded from the start of every slot.
    pub fn is_aligned_for(&self, width: usize) -> bool {
        let RowSlots { data, format, .. } = self.matrix;
        self.matrix.width.is_multiple_of(width)
            && data.addr().is_multiple_of(format.row_bytes(width))
    }

    pub fn span(&self) -> Range<usize> {
        let RowSlots { data, num_slots, width, format } = self.matrix;
        data.addr()..data.addr() + num_slots * format.row_bytes(width)
    }

    /// The bytes of a row of `dim` values, if there is such a slot and the row fits it.
    #[inline(always)]
    pub fn locate(&self, slot: usize, dim: usize) -> Option<*mut [u8]> {
        let RowSlots { data, num_slots, width, format } = self.matrix;
        let start = || data.wrapping_add(slot * format.row_bytes(width));
        (slot < num_slots && dim <= width)
            .then(|| ptr::slice_from_raw_parts_mut(start(), format.row_bytes(dim)))
    }
}

impl Buffer {
    fn of(tensor: &Tensor) -> Self {
        Self { data: tensor.as_ptr().cast_mut(), num_bytes: tensor.numel() * tensor.dtype().size() }
    }

    fn in_place(name: &str, tensor: &InPlace, allowed: &[DType], on: Device) -> Result<Self> {
        check::device(name, tensor, on)?;
        check::dtype(name, tensor, allowed)?;
        tensor.check_is_plain(name)?;
        Ok(Self { data: tensor.as_target(), ..Self::of(tensor) })
    }
}

/// Whether two ranges of addresses have one in common.
pub fn overlap(left: &Range<usize>, right: &Range<usize>) -> bool {
    left.start.max(right.start) < left.end.min(right.end)
}

/// Whether no two buffers of these parts have a byte in common.
pub fn are_apart(parts: &[Storage]) -> Result<bool> {
    let mut spans = list::collect(parts.iter().flat_map(Storage::spans))?;
    spans.retain(|span| !span.is_empty());
    spans.sort_unstable_by_key(|span| span.start);
    Ok(spans.windows(2).all(|pair| pair[0].end <= pair[1].start))
}
