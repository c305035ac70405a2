//! Counts, for each value, the boundaries of its column that are not above it.

use std::fmt::Display;

use super::columns::InputColumns;
use super::cpu::HostColumn;
use super::cuda;
use super::sorted::{self, SortedLists, upper_bound};
use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Element, Op, Tensor, op};

const FLOATS: &[DType] = &[DType::F32, DType::F64];

pub const BUCKETIZE: Op =
    op!("fused_bucketized(Tensor[] values, Tensor[] boundaries) -> Tensor[]", bucketize);
pub const BUCKETIZE_TRACED: Op =
    op!("_fused_bucketized(Tensor[] values, Tensor[] boundaries) -> Tensor[]", bucketize);

/// Each result is 1-D, whatever its input's shape.
pub fn bucketize(values: &[Tensor], boundaries: &[Tensor]) -> Result<Vec<Tensor>> {
    check::same_length(("values", values.len()), ("boundaries", boundaries.len()))?;
    let Some(columns) = InputColumns::listed("values", values, FLOATS)? else {
        return Ok(Vec::new());
    };
    check::all_like("boundaries", boundaries, &values[0])?;
    let mut lists = Vec::with_capacity(boundaries.len());
    for (index, list) in boundaries.iter().enumerate() {
        sorted::check_size(Item("boundaries", index), list.numel())?;
        let list = list.contiguous()?;
        match (columns.device, columns.dtype) {
            (Device::Cpu, DType::F32) => check_order::<f32>(index, list.elements())?,
            (Device::Cpu, _) => check_order::<f64>(index, list.elements())?,
            (Device::Cuda(_), _) => {}
        }
        lists.push(list);
    }

    let mut buckets = columns.allocate_flat(DType::I64)?;
    match (columns.device, columns.dtype) {
        (Device::Cpu, DType::F32) => columns.map(&mut buckets, |column| {
            on_cpu(column, lists[column.index].elements(), |boundary: f32| boundary)
        }),
        (Device::Cpu, _) => columns.map(&mut buckets, |column| {
            on_cpu(column, lists[column.index].elements(), |boundary: f64| boundary)
        }),
        (Device::Cuda(gpu), _) => cuda::bucketize(gpu, &columns, &lists, &mut buckets),
    }?;
    Ok(buckets)
}

fn check_order<T: PartialOrd + Display>(column: usize, boundaries: &[T]) -> Result<()> {
    for (index, pair) in (1..).zip(boundaries.windows(2)) {
        let is_in_order = pair[0] <= pair[1];
        ensure!(
            is_in_order,
            "boundaries[{column}] must be sorted, got {} after {} at index {index}",
            pair[1],
            pair[0]
        );
    }
    Ok(())
}

pub const PACKED: Op = op!(
    "_packed_bucketize(Tensor values, Tensor? offsets, Tensor boundary_bits, \
     Tensor boundary_offsets) -> Tensor",
    packed,
);

/// The boundaries are doubles, which are rounded to the values' dtype.
fn packed(
    values: &Tensor,
    offsets: Option<&Tensor>,
    boundary_bits: &Tensor,
    boundary_offsets: &Tensor,
) -> Result<Tensor> {
    let buffers = [("boundary_bits", boundary_bits), ("boundary_offsets", boundary_offsets)];
    let lists = SortedLists::packed(buffers, 0, values.device())?;
    let columns = InputColumns::packed(values, offsets, lists.num_columns(), FLOATS)?;
    let boundaries_of = |column: HostColumn| &lists.doubles()[lists.range(column.index)];
    columns.with_output(values.sizes(), DType::I64, |buckets| {
        match (columns.device, columns.dtype) {
            (Device::Cpu, DType::F32) => columns
                .map(buckets, |column| on_cpu(column, boundaries_of(column), |bound| bound as f32)),
            (Device::Cpu, _) => {
                columns.map(buckets, |column| on_cpu(column, boundaries_of(column), |bound| bound))
            }
            (Device::Cuda(gpu), _) => cuda::bucketize_packed(gpu, &columns, &lists, buckets),
        }
    })
}

fn on_cpu<T: Element + PartialOrd, Boundary: Element>(
    column: HostColumn,
    boundaries: &[Boundary],
    convert: impl Fn(Boundary) -> T + Sync,
) -> impl Fn(usize) -> i64 + Sync {
    let value_at = column.values::<T>();
    move |position| {
        let value = value_at(position);
        upper_bound(boundaries, |boundary| value < convert(boundary)) as i64
    }
}
