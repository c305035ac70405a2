//! The two buffers that hold all tables' rows, as `csrc/embedding/tables.cuh` has them.

use crate::torch::{InPlace, Tensor};

/// FBGEMM's `EmbeddingLocation`. Every placement but the first means the host's buffer.
pub const PLACED_ON_DEVICE: i64 = 0;
pub const PLACED_BEHIND_CACHE: i64 = 2;

/// A contiguous tensor. The default has no element.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub data: *mut u8,
    /// In elements.
    pub size: usize,
}

impl Buffer {
    /// Only to be read.
    pub fn of(rows: &Tensor) -> Self {
        Self { data: rows.as_ptr().cast_mut(), size: rows.numel() }
    }

    pub fn in_place(rows: &InPlace) -> Self {
        Self { data: rows.as_target(), size: rows.numel() }
    }
}
