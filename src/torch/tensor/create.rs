//! New tensors.

use std::ffi::c_void;
use std::ptr;

use smallvec::{SmallVec, smallvec};

use super::Tensor;
use crate::error::{Error, Result, invalid};
use crate::layout::MAX_ACCESS_BYTES;
use crate::torch::{DType, Device, abi};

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
}

/// Fails unless every stride in bytes fits an i64, which holds for tensors without elements too.
#[inline]
pub(super) fn checked_numel(sizes: &[usize], dtype: DType) -> Result<usize> {
    let bytes = sizes.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bytes.is_some_and(|bytes| i64::try_from(bytes).is_ok()) {
        true => Ok(sizes.iter().product()),
        false => Err(invalid!("an output of shape {sizes:?} is too large to address")),
    }
}

#[inline]
pub(super) fn contiguous_strides(sizes: &[usize]) -> SmallVec<[usize; 6]> {
    let mut strides = smallvec![1; sizes.len()];
    for dim in (1..sizes.len()).rev() {
        strides[dim - 1] = strides[dim] * sizes[dim].max(1);
    }
    strides
}
