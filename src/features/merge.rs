//! Joins the offsets of columns whose values have been concatenated.

use super::columns::InputColumns;
use super::cuda;
use super::operands::IdOperands;
use crate::common::check::{self, Item};
use crate::common::scan;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const MERGE: Op = op!("merge_offsets(Tensor[] offsets, Tensor max_value) -> Tensor", merge);
pub const MERGE_TRACED: Op =
    op!("_merge_offsets(Tensor[] offsets, Tensor max_value) -> Tensor", merge);

/// `counts` has each column's number of values, and may stay on the host.
pub fn merge(offsets: &[Tensor], counts: &Tensor) -> Result<Tensor> {
    check::rank("max_value", counts, 1)?;
    let counts = check::int64s("max_value", counts)?;
    IdOperands::of(&counts).check("max_value", "offsets", offsets)?;
    let mut columns = InputColumns::listed("offsets", offsets, DType::INDICES)?
        .ok_or_else(|| invalid!("offsets must have at least one column, got none"))?;
    let most = if columns.dtype == DType::I32 { i32::MAX as usize } else { i64::MAX as usize };
    let mut total = 0;
    for (index, list) in offsets.iter().enumerate() {
        let name = Item("offsets", index);
        check::rank(name, list, 1)?;
        ensure!(!list.is_empty(), "{name} must have at least one entry, got none");
        if let Some(&count) = IdOperands::of(&counts).on_host().get(index) {
            let count = check::size(Item("max_value", index), count)?;
            check::offsets(name, list, Some((count, "values of max_value")))?;
            total += count;
            ensure!(total <= most, "max_value must add up to at most {most}, got {total} or more");
        }
        // The next column's first offset takes the place of this one's last.
        columns.inputs[index].1.size -= usize::from(index + 1 < offsets.len());
    }

    let shifts = scan::offsets(&counts)?;
    let shifts = IdOperands::of(&shifts);
    let size = columns.sizes().fold(0_usize, |size, &more| size.saturating_add(more));
    columns.with_output(&[size], columns.dtype, |merged| match (columns.device, columns.dtype) {
        (Device::Cuda(gpu), _) => cuda::shift(gpu, &columns, shifts, &mut merged[0]),
        (_, DType::I32) => columns.map(merged, |column| {
            let (shift, offset_at) = (shifts.on_host()[column.index], column.values::<i32>());
            move |position| offset_at(position) + shift as i32
        }),
        _ => columns.map(merged, |column| {
            let (shift, offset_at) = (shifts.on_host()[column.index], column.values::<i64>());
            move |position| offset_at(position) + shift
        }),
    })
}
