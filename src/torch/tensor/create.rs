//! New tensors, and copies and views of others.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr;

use smallvec::{SmallVec, smallvec};

use super::Tensor;
use crate::error::{Error, Result, invalid};
use crate::layout::{Dim, MAX_ACCESS_BYTES, collapse};
use crate::torch::{DType, Device, abi};

/// An input, or a contiguous copy of it where a kernel cannot follow its strides.
pub enum MaybeCopied<'a> {
    Original(&'a Tensor),
    Copy(Tensor),
}

impl Deref for MaybeCopied<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        match self {
            Self::Original(tensor) => tensor,
            Self::Copy(tensor) => tensor,
        }
    }
}

/// A part of another tensor, to be read.
pub struct View<'a>(Tensor, PhantomData<&'a Tensor>);

impl Deref for View<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl Tensor {
    /// A contiguous tensor with arbitrary contents, aligned for any access.
    pub fn empty(sizes: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let bytes = checked_numel(sizes, dtype)? * dtype.size();
        let strides = contiguous_strides(sizes);
        let (device_type, device_index) = device.code_and_index();
        // SAFETY: both arrays have `sizes.len()` entries that fit an i64, and the handle is new.
        unsafe {
            let handle = abi::aoti_torch_empty_strided(
                sizes.len() as i64,
                sizes.as_ptr().cast(),
                strides.as_ptr().cast(),
                dtype.code(),
                device_type,
                device_index,
            );
            Self::from_handle(handle.map_err(|_| Error::OutOfMemory { device, bytes })?)
        }
    }

    pub fn zeros(sizes: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let tensor = Self::empty(sizes, dtype, device)?;
        // SAFETY: the handle is a live tensor.
        unsafe { abi::aoti_torch_zero_(tensor.raw()) }?;
        Ok(tensor)
    }

    /// Like [`Self::empty`], in the memory that `allocate` returns for a number of bytes, which is
    /// never zero. Its owner is dropped with the last view of the tensor, on any thread.
    ///
    /// # Safety
    /// While its owner lives, the memory is usable on `device`, and nothing else uses it.
    pub unsafe fn empty_in<Owner: Send + 'static>(
        sizes: &[usize],
        dtype: DType,
        device: Device,
        allocate: impl FnOnce(usize) -> Result<(*mut u8, Owner)>,
    ) -> Result<Self> {
        unsafe extern "C" fn delete<Owner>(_data: *mut c_void, owner: *mut c_void) {
            // SAFETY: this is the box from below, and PyTorch calls a deleter once.
            drop(unsafe { Box::from_raw(owner.cast::<Owner>()) });
        }
        let len = checked_numel(sizes, dtype)?.max(1);
        let (data, owner) = allocate(len * dtype.size())?;
        let (device_type, device_index) = device.code_and_index();
        let mut handle = ptr::null_mut();
        // SAFETY: the memory has `len` elements, of which the alias is the only view that is left.
        unsafe {
            abi::torch_from_blob(
                data.cast(),
                1,
                &(len as i64),
                &1,
                0,
                dtype.code(),
                device_type,
                device_index,
                &mut handle,
                abi::codes().strided,
                ptr::null(),
                0,
                delete::<Owner>,
                Box::into_raw(Box::new(owner)).cast(),
            )?;
            Self::from_handle(handle)?.alias(sizes, &contiguous_strides(sizes), 0)
        }
    }

    /// Like [`Self::empty`], a number of times for each shape, but as disjoint parts of one
    /// allocation, which costs a fraction of the time when there are hundreds.
    pub fn empty_parts<'s>(
        shapes: impl Iterator<Item = (&'s [usize], usize)>,
        dtype: DType,
        device: Device,
    ) -> Result<Vec<Self>> {
        let mut runs = Vec::with_capacity(shapes.size_hint().0);
        let (mut num_parts, mut total) = (0_usize, 0_usize);
        for (sizes, count) in shapes {
            let stride = Self::part_stride(checked_numel(sizes, dtype)?, dtype);
            runs.push((sizes, count, stride));
            num_parts += count;
            total = total.saturating_add(stride.saturating_mul(count));
        }
        let buffer = Self::empty(&[total], dtype, device)?;
        let (mut parts, mut start) = (Vec::with_capacity(num_parts), 0);
        for (sizes, count, stride) in runs {
            let strides = contiguous_strides(sizes);
            for _ in 0..count {
                // SAFETY: the parts lie one after the other inside `buffer`, which is dropped.
                parts.push(unsafe { buffer.alias(sizes, &strides, start) }?);
                start += stride;
            }
        }
        Ok(parts)
    }

    /// From a part with `len` elements to the next one, which is aligned for any access.
    pub fn part_stride(len: usize, dtype: DType) -> usize {
        (len * dtype.size()).next_multiple_of(MAX_ACCESS_BYTES) >> dtype.size().ilog2()
    }

    /// A contiguous copy, converted as `Tensor.to` does.
    pub fn copy_as(&self, dtype: DType) -> Result<Self> {
        self.copy_to(dtype, self.device)
    }

    /// From a GPU, this waits for the stream.
    pub fn to_host(&self) -> Result<Self> {
        self.copy_to(self.dtype, Device::Cpu)
    }

    fn copy_to(&self, dtype: DType, device: Device) -> Result<Self> {
        let copy = Self::empty(self.sizes(), dtype, device)?;
        // SAFETY: both handles are live tensors.
        unsafe { abi::aoti_torch_copy_(copy.raw(), self.raw(), 0) }?;
        Ok(copy)
    }

    #[inline]
    pub fn copy_unless(&self, is_usable: bool) -> Result<MaybeCopied<'_>> {
        Ok(match is_usable {
            true => MaybeCopied::Original(self),
            false => MaybeCopied::Copy(self.copy_as(self.dtype)?),
        })
    }

    #[inline]
    pub fn contiguous(&self) -> Result<MaybeCopied<'_>> {
        self.copy_unless(self.is_contiguous())
    }

    #[inline]
    pub fn contiguous_as(&self, dtype: DType) -> Result<MaybeCopied<'_>> {
        match self.dtype == dtype {
            true => self.contiguous(),
            false => self.copy_as(dtype).map(MaybeCopied::Copy),
        }
    }

    /// With all dims after the first contiguous.
    pub fn with_dense_rows(&self) -> Result<MaybeCopied<'_>> {
        let row = collapse(&self.sizes()[1..], &self.strides()[1..]);
        self.copy_unless(row.is_some_and(|[row]| row.size <= 1 || row.stride == 1))
    }

    /// The elements in row-major order, one stride apart.
    #[inline]
    pub fn flattened(&self) -> Result<(MaybeCopied<'_>, Dim)> {
        let flat = self.flat();
        let dim = flat.unwrap_or_else(|| Dim { size: self.numel(), stride: 1 });
        Ok((self.copy_unless(flat.is_some())?, dim))
    }

    /// A view with these sizes, which repeats dims of size 1, and dims that are missing at the end.
    pub fn expanded(&self, sizes: &[usize]) -> Result<impl Deref<Target = Self> + use<'_>> {
        if sizes == self.sizes() {
            return Ok(MaybeCopied::Original(self));
        }
        let mut strides = vec![0; sizes.len()];
        for (dim, &size) in self.sizes().iter().enumerate().filter(|&(_, &size)| size != 1) {
            assert_eq!(size, sizes[dim]);
            strides[dim] = self.strides()[dim];
        }
        checked_numel(sizes, self.dtype)?;
        // SAFETY: the caller can only read the view.
        unsafe { self.alias(sizes, &strides, 0) }.map(MaybeCopied::Copy)
    }

    /// The first `len` elements of a row of a matrix.
    pub fn front_of_row(&self, row: usize, len: usize) -> Result<View<'_>> {
        assert!(self.rank == 2 && row < self.sizes()[0] && len <= self.sizes()[1]);
        // SAFETY: the view is inside, and can only be read.
        let view = unsafe { self.alias(&[len], &self.strides()[1..], row * self.strides()[0]) }?;
        Ok(View(view, PhantomData))
    }

    /// Some elements of a vector.
    pub fn part(&self, range: Range<usize>) -> Result<View<'_>> {
        assert!(self.rank == 1 && range.start <= range.end && range.end <= self.sizes()[0]);
        let start = range.start * self.strides()[0];
        // SAFETY: the view is inside, and can only be read.
        Ok(View(unsafe { self.alias(&[range.len()], self.strides(), start) }?, PhantomData))
    }

    /// The first elements of a contiguous tensor, with these sizes.
    pub fn into_front(self, sizes: &[usize]) -> Result<Self> {
        if sizes == self.sizes() {
            return Ok(self);
        }
        assert!(self.is_contiguous() && checked_numel(sizes, self.dtype)? <= self.numel());
        // SAFETY: the alias is inside, and replaces `self`.
        unsafe { self.alias(sizes, &contiguous_strides(sizes), 0) }
    }

    /// Itself, or a copy if its elements are misaligned, as `torch.frombuffer` allows.
    #[inline]
    pub(in crate::torch) fn aligned(self) -> Result<Self> {
        if self.is_aligned() { Ok(self) } else { self.copy_as(self.dtype) }
    }

    #[inline]
    pub(super) fn is_aligned(&self) -> bool {
        self.data.addr() & (self.dtype.size() - 1) == 0
    }

    /// The last element of a tensor of ids or offsets. On a GPU, this waits for the stream.
    pub fn last_index(&self) -> Result<i64> {
        let last = self.span().checked_sub(1).expect("the tensor is not empty");
        // SAFETY: the alias is one element of `self`, and is only read.
        unsafe { abi::aoti_torch_item_int64(self.alias(&[], &[], last)?.raw()) }
    }

    /// A tensor on the same storage, `start` elements further on.
    ///
    /// # Safety
    /// The result lies inside `self`. It is not written while another tensor reads or writes the
    /// same elements.
    #[inline]
    unsafe fn alias(&self, sizes: &[usize], strides: &[usize], start: usize) -> Result<Self> {
        let data = match sizes.contains(&0) {
            true => ptr::null_mut(),
            false => self.data.wrapping_add(start * self.dtype.size()),
        };
        // SAFETY: both arrays have `sizes.len()` entries, and the handle is new.
        unsafe {
            let handle = abi::aoti_torch__reinterpret_tensor(
                self.raw(),
                sizes.len() as i64,
                sizes.as_ptr().cast(),
                strides.as_ptr().cast(),
                start as i64,
            )?;
            Self::from_new_handle(handle, self, sizes.len(), data)
        }
    }
}

/// Fails unless every stride in bytes fits an i64, which holds for tensors without elements too.
#[inline]
fn checked_numel(sizes: &[usize], dtype: DType) -> Result<usize> {
    let bytes = sizes.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bytes.is_some_and(|bytes| i64::try_from(bytes).is_ok()) {
        true => Ok(sizes.iter().product()),
        false => Err(invalid!("an output of shape {sizes:?} is too large to address")),
    }
}

#[inline]
fn contiguous_strides(sizes: &[usize]) -> SmallVec<[usize; 6]> {
    let mut strides = smallvec![1; sizes.len()];
    for dim in (1..sizes.len()).rev() {
        strides[dim - 1] = strides[dim] * sizes[dim].max(1);
    }
    strides
}
