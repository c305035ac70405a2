//! For each value, the number of its column's boundaries that it is not below.

use std::fmt::Display;

use super::columns::Columns;
use super::cpu::Column;
use super::cuda::ColumnsArgs;
use super::sorted::{self, Sorted, Table, upper_bound};
use crate::common::check::{self, Item};
use crate::cuda::{Status, Stream};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Element, Op, Tensor, op};

const FLOATS: &[DType] = &[DType::F32, DType::F64];

unsafe extern "C" {
    fn serrate_bucketize(args: &ColumnsArgs<Sorted>, stream: Stream) -> Status;
}

pub const BUCKETIZE: Op =
    op!("fused_bucketized(Tensor[] values, Tensor[] boundaries) -> Tensor[]", bucketize);
pub const BUCKETIZE_TRACED: Op =
    op!("_fused_bucketized(Tensor[] values, Tensor[] boundaries) -> Tensor[]", bucketize);

/// Each result is 1-D, whatever its input's shape.
pub fn bucketize(values: &[Tensor], boundaries: &[Tensor]) -> Result<Vec<Tensor>> {
    check::same_length(("values", values.len()), ("boundaries", boundaries.len()))?;
    let Some(columns) = Columns::listed("values", values, FLOATS)? else {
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
        (Device::Cuda(gpu), _) => {
            let sorted = |index: usize| Sorted::new(lists[index].as_ptr(), lists[index].numel());
            // SAFETY: the boundaries are contiguous, and have the columns' dtype and device.
            unsafe { columns.launch(gpu, serrate_bucketize, &mut buckets, sorted) }
        }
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
    let table = Table::packed(buffers, 0, values.device())?;
    let columns = Columns::packed(values, offsets, table.num_columns(), FLOATS)?;
    columns.with_output(values.sizes(), DType::I64, |buckets| {
        match (columns.device, columns.dtype) {
            (Device::Cpu, DType::F32) => columns.map(buckets, |column| {
                on_cpu(column, &table.doubles()[table.range(column.index)], |boundary| {
                    boundary as f32
                })
            }),
            (Device::Cpu, _) => columns.map(buckets, |column| {
                on_cpu(column, &table.doubles()[table.range(column.index)], |boundary| boundary)
            }),
            // SAFETY: the table is on `gpu`, and has offsets for every column.
            (Device::Cuda(gpu), _) => unsafe {
                columns.launch(gpu, serrate_bucketize, buckets, |input| table.sorted(input))
            },
        }
    })
}

fn on_cpu<T: Element + PartialOrd, Boundary: Element>(
    column: Column,
    boundaries: &[Boundary],
    convert: impl Fn(Boundary) -> T + Sync,
) -> impl Fn(usize) -> i64 + Sync {
    let value_at = column.values::<T>();
    move |position| {
        let value = value_at(position);
        upper_bound(boundaries, |boundary| value < convert(boundary)) as i64
    }
}
