//! Ids and offsets as the kernels take them.

use crate::torch::{DType, Dim, InPlace, Tensor};

super::declarations!("common/indices.cuh");

impl Indices {
    /// Takes a tensor that has passed `check::indices`, or a contiguous one of any rank.
    pub fn of(tensor: &Tensor) -> Self {
        assert!(DType::INDICES.contains(&tensor.dtype()));
        let Dim { size, stride } = tensor.flat().expect("the indices are one stride apart");
        Self {
            data: tensor.as_ptr(),
            stride_bytes: stride * tensor.dtype().size(),
            size,
            is_int64: tensor.dtype() == DType::I64,
        }
    }

    /// The data is null for `None`.
    pub fn optional(tensor: Option<&Tensor>) -> Self {
        tensor.map(Self::of).unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.size
    }

    /// Keeps the entries from this one on.
    pub fn skip(self, count: usize) -> Self {
        let data = self.data.wrapping_add(count * self.stride_bytes);
        Self { data, size: self.size.saturating_sub(count), ..self }
    }

    /// Keeps `count` entries that are `step` apart, beginning with the first.
    pub fn every(self, step: usize, count: usize) -> Self {
        assert!(step * (count - 1) < self.size);
        Self { stride_bytes: self.stride_bytes * step, size: count, ..self }
    }
}

impl MutableIndices {
    pub fn of(tensor: &mut Tensor) -> Self {
        Self::at(tensor.as_mut_ptr(), tensor)
    }

    pub fn optional(tensor: Option<&mut Tensor>) -> Self {
        tensor.map(Self::of).unwrap_or_default()
    }

    pub fn in_place(tensor: &InPlace) -> Self {
        Self::at(tensor.as_target(), tensor)
    }

    /// Serves a kernel that can write, in a call in which it does not.
    pub fn only_read(tensor: &Tensor) -> Self {
        Self::at(tensor.as_ptr().cast_mut(), tensor)
    }

    fn at(data: *mut u8, tensor: &Tensor) -> Self {
        let Indices { stride_bytes, size, is_int64, .. } = Indices::of(tensor);
        Self { data, stride_bytes, size, is_int64 }
    }
}
