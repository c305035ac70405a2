//! Ids and offsets as the kernels take them.

use crate::common::layout::Dim;
use crate::torch::{DType, InPlace, Tensor};

/// The twin of `Indices` in `csrc/common/indices.cuh`: ids or offsets of either width.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Indices {
    data: *const u8,
    stride_bytes: usize,
    size: usize,
    is_int64: bool,
}

const _: () = assert!(size_of::<Indices>() == 32);

impl Indices {
    /// Of a tensor that has passed [`crate::common::check::indices`], or a contiguous one of any rank.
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

    /// With null data for `None`.
    pub fn optional(tensor: Option<&Tensor>) -> Self {
        tensor.map(Self::of).unwrap_or_default()
    }

    /// Every `step`-th entry, from the first on, `count` of them.
    pub fn every(self, step: usize, count: usize) -> Self {
        assert!(step * (count - 1) < self.size);
        Self { stride_bytes: self.stride_bytes * step, size: count, ..self }
    }
}

/// The twin of `MutableIndices`.
#[repr(transparent)]
pub struct MutableIndices(Indices);

impl MutableIndices {
    pub fn of(tensor: &mut Tensor) -> Self {
        Self(Indices::of(tensor))
    }

    pub fn optional(tensor: Option<&mut Tensor>) -> Self {
        Self(Indices::optional(tensor.as_deref()))
    }

    pub fn in_place(tensor: &InPlace) -> Self {
        Self(Indices { data: tensor.as_target(), ..Indices::of(tensor) })
    }
}
