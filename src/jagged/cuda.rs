//! The structs and constants that several jagged kernels take.

use crate::common::divisor::Divisor;
use crate::cuda::{self, Facts, Indices, VectorType};
use crate::torch::Tensor;

cuda::declarations!("jagged/by_position.cuh");
cuda::declarations!("jagged/matmul.cuh");
cuda::declarations!("jagged/matrix.cuh");
cuda::declarations!("jagged/segments.cuh");
cuda::declarations!("jagged/tile.cuh");

impl OutputShape {
    /// Short spans are slow to look up, so their tiles shrink: to bound the table in shared memory,
    /// and for a small output until there are enough tiles to fill the GPU.
    pub fn new(num_units: usize, units_per_span: usize, facts: Facts) -> Self {
        const TILES_ON_H100: usize = 2048;
        const LARGEST_TABLE: usize = 2048;
        let num_spans = num_units / units_per_span;
        let spans_per_thread = num_spans.div_ceil(facts.scale(TILES_ON_H100) * TILE_THREADS);
        let max_spans_per_tile = (spans_per_thread * TILE_THREADS).min(LARGEST_TABLE) as u32;
        Self { num_units, units_per_span: units_per_span.into(), max_spans_per_tile }
    }
}

impl JaggedOutput {
    /// Describes an output for a kernel that stores `unit` elements at a time.
    pub fn new(gpu: i32, output: &mut Tensor, offsets: &Tensor, unit: usize) -> Self {
        let num_units = output.numel() / unit;
        let shape = OutputShape::new(num_units, num_units / output.sizes()[0], Facts::of(gpu));
        Self { data: output.as_mut_ptr(), shape, offsets: Indices::of(offsets) }
    }
}

impl StridedMatrix {
    pub fn new(data: *const u8, row_stride: usize, column_stride: usize) -> Self {
        Self { data, row_stride, column_stride }
    }

    /// Describes a 2-D tensor that a kernel reads `unit` elements at a time.
    pub fn of(tensor: &Tensor, unit: usize) -> Self {
        let (row_stride, column_stride) = (tensor.stride_bytes(0), tensor.stride_bytes(1) * unit);
        Self { data: tensor.as_ptr(), row_stride, column_stride }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_grow_once_they_fill_the_gpu() {
        let spans = |rows: usize, facts| OutputShape::new(3 * rows, 3, facts).max_spans_per_tile;
        let on_h100 = [1, 1 << 18, (1 << 18) + 1, 1 << 30].map(|rows| spans(rows, Facts::H100));
        assert_eq!(on_h100, [128, 128, 256, 2048]);
        assert_eq!(spans(1 << 18, Facts { multiprocessors: 33, ..Facts::H100 }), 512);
    }
}
