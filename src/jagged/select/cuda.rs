//! The twins of the structs in `csrc/jagged/select.cu`.

use super::{Measures, Selection};
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, Status, Stream, VectorType};
use crate::error::Result;
use crate::jagged::cuda::JaggedOutput;
use crate::jagged::rows::{DeviceMatrix, RowLayout};
use crate::torch::{DType, Tensor};

#[repr(C)]
struct MeasureArgs {
    lengths: Indices,
    indices: Indices,
    selected_lengths: *mut u8,
    source_counts: *mut u8,
    output_counts: *mut u8,
    segments: *mut u8,
}

#[repr(C)]
struct IndexAddArgs {
    output: JaggedOutput,
    grad: DeviceMatrix,
    num_grad_rows: usize,
    segments: *const u8,
    first_rows: *const u8,
    num_selections: usize,
    bounds: *mut u8,
    vector_type: VectorType,
}

const _: () = assert!(size_of::<MeasureArgs>() == 96);
const _: () = assert!(size_of::<IndexAddArgs>() == 136);

unsafe extern "C" {
    fn serrate_measure_selection(args: &MeasureArgs, stream: Stream) -> Status;
    fn serrate_index_add(args: &IndexAddArgs, stream: Stream) -> Status;
}

pub fn measure(
    gpu: i32,
    lengths: &Tensor,
    indices: &Tensor,
    measures: &mut Measures,
) -> Result<()> {
    let args = MeasureArgs {
        lengths: Indices::of(lengths),
        indices: Indices::of(indices),
        selected_lengths: measures.selected_lengths.as_mut_ptr(),
        source_counts: measures.source_counts.as_mut_ptr(),
        output_counts: measures.output_counts.as_mut_ptr(),
        segments: measures.segments.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and `measure` gives each its size and dtype.
    unsafe { cuda::launch(gpu, serrate_measure_selection, &args) }
}

pub fn index_add(gpu: i32, grad: &Tensor, selection: Selection, sums: &mut Tensor) -> Result<()> {
    let Selection { segments, source_offsets, output_offsets } = selection;
    let out_of_range = source_offsets.numel() as u64 - 1;
    let (segments, first_rows) = Sort::up_to(segments, out_of_range).pairs(output_offsets)?;
    let mut bounds = Tensor::empty(source_offsets.sizes(), DType::I64, sums.device())?;
    let unit = RowLayout::of(grad).widest_unit();
    let args = IndexAddArgs {
        output: JaggedOutput::new(sums, source_offsets, unit),
        grad: DeviceMatrix::of(grad, unit),
        num_grad_rows: grad.sizes()[0],
        segments: segments.as_ptr(),
        first_rows: first_rows.as_ptr(),
        num_selections: segments.numel(),
        bounds: bounds.as_mut_ptr(),
        vector_type: VectorType::new(grad.dtype(), unit),
    };
    // SAFETY: all tensors are on `gpu`, and `sums` has the width and the dtype of `grad`.
    unsafe { cuda::launch(gpu, serrate_index_add, &args) }
}
