//! Selects segments by index, and adds their gradients back up.

mod cpu;
mod cuda;

use super::gather::Gather;
use super::{cumsum, shape};
use crate::check;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const SELECT: Op = op!(
    "_jagged_index_select(Tensor values, Tensor lengths, Tensor indices, \
     SymInt? num_dense_output_rows) -> (Tensor, Tensor)",
    select,
);

/// Returns the rows of the segments `indices`, one after the other, and their lengths.
pub fn select(
    values: &Tensor,
    lengths: &Tensor,
    indices: &Tensor,
    num_rows: Option<i64>,
) -> Result<(Tensor, Tensor)> {
    ensure!(
        values.rank() == 2,
        "jagged_index_select supports only 2D inputs, got values of shape {:?}",
        values.sizes()
    );
    let [_, width] = shape::matrix("values", values)?;
    let selection = Selection::new(lengths, indices, values.device())?;
    let num_rows = match num_rows {
        Some(num_rows) => check::size("num_dense_output_rows", num_rows)?,
        None => check::size("the sum of lengths", selection.output_offsets.last_index()?)?,
    };
    Ok((Gather::select(values, &selection, &[num_rows, width]).copy()?, selection.lengths))
}

pub const INDEX_ADD: Op = op!(
    "_jagged_index_select_backward(Tensor grad_output, Tensor lengths, Tensor indices, \
     SymInt num_rows) -> Tensor",
    index_add,
);

/// For each row of the values, the sum of its copies in `grad`, added in the order of `indices`.
pub fn index_add(
    grad: &Tensor,
    lengths: &Tensor,
    indices: &Tensor,
    num_rows: i64,
) -> Result<Tensor> {
    check::dtype("grad_output", grad, DType::NUMBERS)?;
    let [_, width] = shape::matrix("grad_output", grad)?;
    let sizes = [check::size("num_rows", num_rows)?, width];
    let selection = Selection::new(lengths, indices, grad.device())?;
    let mut sums = Tensor::empty(&sizes, grad.dtype(), grad.device())?;
    match sums.device() {
        _ if sums.is_empty() => {}
        Device::Cpu => cpu::index_add(grad, &selection, &mut sums)?,
        Device::Cuda(gpu) => cuda::index_add(gpu, grad, &selection, &mut sums)?,
    }
    Ok(sums)
}

/// A negative length counts as 0, and an index out of range selects an empty segment.
pub struct Selection<'a> {
    pub indices: &'a Tensor,
    /// `indices` as uint32, with the number of segments for one that is out of range.
    pub segments: Tensor,
    /// Of the selected segments, in the caller's dtype.
    lengths: Tensor,
    /// Both are int64, since int32 lengths may add up to more than 2^31.
    pub source_offsets: Tensor,
    pub output_offsets: Tensor,
}

/// What one pass over `lengths` and `indices` writes.
struct Measures {
    selected_lengths: Tensor,
    source_counts: Tensor,
    output_counts: Tensor,
    segments: Tensor,
}

impl<'a> Selection<'a> {
    fn new(lengths: &Tensor, indices: &'a Tensor, device: Device) -> Result<Self> {
        check::indices("lengths", lengths, device)?;
        check::indices("indices", indices, device)?;
        let count = lengths.numel();
        ensure!(
            u32::try_from(count).is_ok(),
            "lengths must have fewer than 2^32 entries, got {count}"
        );

        let mut measures = Measures {
            selected_lengths: Tensor::empty(indices.sizes(), lengths.dtype(), device)?,
            source_counts: Tensor::empty(lengths.sizes(), DType::I64, device)?,
            output_counts: Tensor::empty(indices.sizes(), DType::I64, device)?,
            segments: Tensor::empty(indices.sizes(), DType::U32, device)?,
        };
        match device {
            _ if lengths.is_empty() && indices.is_empty() => {}
            Device::Cpu => cpu::measure(&lengths.indices()?, &indices.indices()?, &mut measures),
            Device::Cuda(gpu) => cuda::measure(gpu, lengths, indices, &mut measures)?,
        }
        Ok(Self {
            indices,
            source_offsets: cumsum::complete(&measures.source_counts)?,
            output_offsets: cumsum::complete(&measures.output_counts)?,
            segments: measures.segments,
            lengths: measures.selected_lengths,
        })
    }

    fn num_segments(&self) -> usize {
        self.source_offsets.numel() - 1
    }
}
