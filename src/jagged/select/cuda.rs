//! Launches `csrc/jagged/select.cu`.

use super::{Measured, Selection};
use crate::common::sort::{self, Sort};
use crate::cuda::{self, Indices, VectorType};
use crate::error::Result;
use crate::jagged::cuda::{JaggedOutput, StridedMatrix};
use crate::jagged::rows::RowLayout;
use crate::torch::Tensor;

cuda::declarations!("jagged/select.cu");

pub fn measure(
    gpu: i32,
    lengths: &Tensor,
    indices: &Tensor,
    measured: &mut Measured,
) -> Result<()> {
    let args = MeasureArgs {
        lengths: Indices::of(lengths),
        indices: Indices::of(indices),
        selected_lengths: measured.selected_lengths.as_mut_ptr(),
        source_counts: measured.source_counts.as_mut_ptr(),
        output_counts: measured.output_counts.as_mut_ptr(),
        segments: measured.segments.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and `measure` gives each its size and dtype.
    unsafe { cuda::launch(gpu, serrate_measure_selection, &args) }
}

pub fn index_add(gpu: i32, grad: &Tensor, selection: Selection, sums: &mut Tensor) -> Result<()> {
    let Selection { segments, source_offsets, output_offsets } = selection;
    let out_of_range = source_offsets.numel() as u64 - 1;
    let (segments, first_rows) = Sort::up_to(segments, out_of_range).pairs(output_offsets)?;
    let bounds = sort::starts(&segments, out_of_range as usize)?;
    let unit = RowLayout::of(grad).widest_unit();
    let args = IndexAddArgs {
        output: JaggedOutput::new(gpu, sums, source_offsets, unit),
        grad: StridedMatrix::of(grad, unit),
        num_grad_rows: grad.sizes()[0],
        bounds: bounds.as_ptr(),
        first_rows: first_rows.as_ptr(),
        vector_type: VectorType::new(grad.dtype(), unit),
    };
    // SAFETY: all tensors are on `gpu`, and `sums` has the width and the dtype of `grad`.
    unsafe { cuda::launch(gpu, serrate_index_add, &args) }
}
