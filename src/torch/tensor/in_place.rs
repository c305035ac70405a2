//! An argument that the schema marks as written, `Tensor(a!)`.

use std::ops::Deref;

use super::Tensor;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, abi};

/// It may share memory with any other argument, so it is never a `&mut` slice. A CPU kernel reads
/// it like any tensor, works out what must change, and then [stores](Self::store_index) that.
pub struct InPlace {
    target: Tensor,
    /// The copy that is read, if the target's elements are misaligned.
    copy: Option<Tensor>,
}

impl InPlace {
    pub(in crate::torch) fn new(mut target: Tensor) -> Result<Self> {
        if !target.is_empty() {
            // SAFETY: the handle is a live tensor. If it is a lazy clone, this gives it its own
            // memory.
            target.data = unsafe { abi::torch_get_mutable_data_ptr(target.raw()) }?.cast();
        }
        let copy = (!target.is_aligned()).then(|| target.copy_as(target.dtype)).transpose()?;
        Ok(Self { target, copy })
    }

    /// Checks that it is contiguous and aligned, so that it can be written as a block of memory.
    pub fn check_is_plain(&self, name: &str) -> Result<()> {
        self.check_is_aligned(name)?;
        self.check_is_contiguous(name)
    }

    /// Checks that it is read where it is written, and not from a copy.
    pub fn check_is_aligned(&self, name: &str) -> Result<()> {
        ensure!(self.copy.is_none(), "{name} must be aligned to the size of its elements");
        Ok(())
    }

    /// The first element's address. On the CPU, the tensor must [be plain](Self::check_is_plain).
    pub fn as_target(&self) -> *mut u8 {
        assert!(self.copy.is_none(), "PyTorch aligns the elements of a GPU tensor");
        self.target.data
    }

    /// The first element's address, however it is aligned, and the strides that go with it.
    pub fn as_strided_target(&self) -> (*mut u8, &[usize]) {
        (self.target.data, self.target.strides())
    }

    /// Copies a tensor of the same shape into this one, from any device and dtype.
    ///
    /// # Safety
    /// No slice of any of the op's arguments is in use.
    pub unsafe fn overwrite_with(&self, source: &Tensor) -> Result<()> {
        // SAFETY: both handles are live tensors, and the caller vouches that nothing borrows this.
        unsafe { abi::aoti_torch_copy_(self.target.raw(), source.raw(), 0) }
    }

    /// Overwrites a part of a plain CPU tensor.
    ///
    /// # Safety
    /// No slice of any of the op's arguments is in use.
    pub unsafe fn store_bytes(&self, start: usize, bytes: &[u8]) {
        assert!(self.is_contiguous() && start + bytes.len() <= self.bytes().len());
        // SAFETY: the part is the tensor's, and the caller vouches that nothing borrows it.
        unsafe { self.as_target().add(start).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Sets one element of a CPU tensor of int32 or int64.
    ///
    /// # Safety
    /// No slice of any of the op's arguments is in use.
    pub unsafe fn store_index(&self, index: &[usize], value: i64) {
        let target = &self.target;
        assert!(target.device == Device::Cpu && index.len() == target.rank);
        assert!(index.iter().zip(target.sizes()).all(|(at, size)| at < size));
        let offset = index.iter().zip(target.strides()).map(|(at, stride)| at * stride).sum();
        // SAFETY: the element is the tensor's, and the caller vouches that nothing borrows it.
        unsafe {
            match target.dtype {
                DType::I64 => target.data.cast::<i64>().add(offset).write_unaligned(value),
                DType::I32 => target.data.cast::<i32>().add(offset).write_unaligned(value as i32),
                other => panic!("indices are not {other}"),
            }
        }
    }
}

impl Deref for InPlace {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.copy.as_ref().unwrap_or(&self.target)
    }
}

/// An argument that is written although its schema says `Tensor`, to hide that from tracing.
pub struct Undeclared(pub(in crate::torch) InPlace);

impl Deref for Undeclared {
    type Target = InPlace;

    fn deref(&self) -> &InPlace {
        &self.0
    }
}
