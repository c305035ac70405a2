//! Copies of tensors, most of which are made only if a kernel cannot read the original.

use std::ops::Deref;

use super::Tensor;
use crate::error::Result;
use crate::torch::{DType, Device, Dim, abi, collapse};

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

impl Tensor {
    /// A contiguous copy, converted as `Tensor.to` does.
    pub fn copy_as(&self, dtype: DType) -> Result<Self> {
        self.copy_to(dtype, self.device)
    }

    /// Copies the tensor to the CPU. From a GPU, this waits for the stream.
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

    /// Copies the tensor unless the dims after the first are contiguous.
    pub fn with_dense_rows(&self) -> Result<MaybeCopied<'_>> {
        let row = collapse(&self.sizes()[1..], &self.strides()[1..]);
        self.copy_unless(row.is_some_and(|[row]| row.size <= 1 || row.stride == 1))
    }

    /// Copies the tensor unless its elements, in row-major order, are one stride apart.
    #[inline]
    pub fn flattened(&self) -> Result<(MaybeCopied<'_>, Dim)> {
        let flat = self.flat();
        let dim = flat.unwrap_or_else(|| Dim { size: self.numel(), stride: 1 });
        Ok((self.copy_unless(flat.is_some())?, dim))
    }

    /// Copies the tensor if its elements are misaligned, which `torch.frombuffer` allows.
    #[inline]
    pub(in crate::torch) fn aligned(self) -> Result<Self> {
        if self.is_aligned() { Ok(self) } else { self.copy_as(self.dtype) }
    }

    #[inline]
    pub(super) fn is_aligned(&self) -> bool {
        self.data.addr() & (self.dtype.size() - 1) == 0
    }
}
