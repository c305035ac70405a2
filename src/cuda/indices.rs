use crate::torch::{DType, Tensor};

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
    /// Of a tensor that has passed [`crate::check::indices`].
    pub fn of(tensor: &Tensor) -> Self {
        assert!(tensor.rank() == 1 && DType::INDICES.contains(&tensor.dtype()));
        Self {
            data: tensor.as_ptr(),
            stride_bytes: tensor.stride_bytes(0),
            size: tensor.sizes()[0],
            is_int64: tensor.dtype() == DType::I64,
        }
    }
}
