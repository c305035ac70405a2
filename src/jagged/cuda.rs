//! The twins of the structs that several jagged kernels take.

use crate::common::divisor::Divisor;
use crate::cuda::Indices;
use crate::torch::Tensor;

/// The twin of `Extent` in `csrc/jagged/tile.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Extent {
    pub num_units: usize,
    pub units_per_piece: Divisor,
}

/// The twin of `JaggedOutput` in `csrc/jagged/by_place.cuh`.
#[repr(C)]
pub struct JaggedOutput {
    data: *mut u8,
    extent: Extent,
    offsets: Indices,
}

const _: () = assert!(size_of::<JaggedOutput>() == 64);

impl JaggedOutput {
    /// For a kernel that stores `unit` elements at a time.
    pub fn new(output: &mut Tensor, offsets: &Tensor, unit: usize) -> Self {
        let num_units = output.numel() / unit;
        let extent = Extent { num_units, units_per_piece: (num_units / output.sizes()[0]).into() };
        Self { data: output.as_mut_ptr(), extent, offsets: Indices::of(offsets) }
    }
}
