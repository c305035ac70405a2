//! Selects segments by index, and adds their gradients back up.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::gather::Gather;
use super::selection::Selection;
use super::{cumsum, shape};
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const SELECT: Op = op!(
    "_jagged_index_select(Tensor values, Tensor lengths, Tensor indices, \
     SymInt? num_dense_output_rows) -> Tensor[]",
    select_for_python,
);

/// Returns the rows, the lengths and then the selection, which spares the gradient three launches.
fn select_for_python(
    values: &Tensor,
    lengths: &Tensor,
    indices: &Tensor,
    num_rows: Option<i64>,
) -> Result<Vec<Tensor>> {
    let (rows, lengths, selection) = select(values, lengths, indices, num_rows)?;
    Ok([rows, lengths].into_iter().chain(selection).collect())
}

/// Returns the rows of the segments `indices`, one after the other, and their lengths.
pub fn select(
    values: &Tensor,
    lengths: &Tensor,
    indices: &Tensor,
    num_rows: Option<i64>,
) -> Result<(Tensor, Tensor, [Tensor; 3])> {
    ensure!(
        values.rank() == 2,
        "jagged_index_select supports only 2D inputs, got values of shape {:?}",
        values.sizes()
    );
    let [num_source_rows, width] = shape::matrix("values", values)?;
    let (lengths, tensors) = measure(lengths, indices, num_source_rows, values.device())?;
    let selection = Selection::of(&tensors, values.device())?;
    let num_rows = match num_rows {
        Some(num_rows) => check::size("num_dense_output_rows", num_rows)?,
        None => check::size("the sum of lengths", selection.output_offsets.last_index()?)?,
    };
    Ok((Gather::select(values, selection, &[num_rows, width]).copy()?, lengths, tensors))
}

pub const INDEX_ADD: Op = op!(
    "_jagged_index_select_backward(Tensor grad_output, Tensor[] selection, SymInt num_rows) \
     -> Tensor",
    index_add,
);

/// Sums the copies that `grad` has of each row of the values, in the order of `indices`.
pub fn index_add(grad: &Tensor, selection: &[Tensor], num_rows: i64) -> Result<Tensor> {
    check::dtype("grad_output", grad, DType::NUMBERS)?;
    let [_, width] = shape::matrix("grad_output", grad)?;
    let sizes = [check::size("num_rows", num_rows)?, width];
    let selection = Selection::of(selection, grad.device())?;
    let mut sums = Tensor::empty(&sizes, grad.dtype(), grad.device())?;
    match sums.device() {
        _ if sums.is_empty() => {}
        Device::Cpu => cpu::index_add(grad, selection, &mut sums)?,
        Device::Cuda(gpu) => cuda::index_add(gpu, grad, selection, &mut sums)?,
    }
    Ok(sums)
}

/// The tensors that one pass over `lengths` and `indices` writes.
struct Measured {
    selected_lengths: Tensor,
    source_counts: Tensor,
    output_counts: Tensor,
    segments: Tensor,
}

/// Returns the selected lengths and the tensors of a [`Selection`], for `lengths` that divide
/// `num_rows` rows.
pub fn measure(
    lengths: &Tensor,
    indices: &Tensor,
    num_rows: usize,
    device: Device,
) -> Result<(Tensor, [Tensor; 3])> {
    check::indices("lengths", lengths, device)?;
    check::indices("indices", indices, device)?;
    check::countable("lengths", lengths)?;
    check::lengths("lengths", lengths, num_rows)?;

    let mut measured = Measured {
        selected_lengths: Tensor::empty(indices.sizes(), lengths.dtype(), device)?,
        source_counts: Tensor::empty(lengths.sizes(), DType::I64, device)?,
        output_counts: Tensor::empty(indices.sizes(), DType::I64, device)?,
        segments: Tensor::empty(indices.sizes(), DType::I32, device)?,
    };
    match device {
        _ if lengths.is_empty() && indices.is_empty() => {}
        Device::Cpu => cpu::measure(&lengths.indices()?, &indices.indices()?, &mut measured)?,
        Device::Cuda(gpu) => cuda::measure(gpu, lengths, indices, &mut measured)?,
    }
    let source_offsets = cumsum::complete(&measured.source_counts)?;
    let output_offsets = cumsum::complete(&measured.output_counts)?;
    Ok((measured.selected_lengths, [measured.segments, source_offsets, output_offsets]))
}
