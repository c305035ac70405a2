//! Allocates tensors.

use std::ffi::c_void;
use std::ptr;

use smallvec::{SmallVec, smallvec};

use super::Tensor;
use crate::driver;
use crate::error::{Error, Reason, Result, invalid};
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
                abi::codes().of(dtype),
                device_type,
                device_index,
            );
            Self::from_handle(handle.map_err(|error| explain(error, device, bytes))?)
        }
    }

    pub fn zeros(sizes: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let tensor = Self::empty(sizes, dtype, device)?;
        // SAFETY: the handle is a live tensor.
        unsafe { abi::aoti_torch_zero_(tensor.raw()) }?;
        Ok(tensor)
    }

    /// Makes an empty tensor in memory from `allocate`, which is never asked for zero bytes. The
    /// memory's owner is dropped with the last view of the tensor, on any thread.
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
                abi::codes().of(dtype),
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
}

/// Finds out why an allocation has failed. A broken CUDA context fails it too, and must not pass
/// for a lack of memory, because no smaller batch would help.
#[cold]
fn explain(error: Error, device: Device, bytes: usize) -> Error {
    const OUT_OF_MEMORY: [&str; 3] = ["out of memory", "can't allocate memory", "bad_alloc"];
    let gpu = device.gpu();
    match error {
        Error::Torch { reason: Reason(Some(words)), .. }
            if OUT_OF_MEMORY.iter().any(|phrase| words.contains(phrase)) =>
        {
            Error::OutOfMemory { gpu, bytes, reason: Reason(Some(words)) }
        }
        Error::Torch { reason: Reason(Some(_)), .. } => error,
        _ => match gpu.map(driver::check_is_usable) {
            Some(Err(error)) if !error.is_out_of_memory() => error,
            _ => Error::out_of_memory(gpu, bytes),
        },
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
