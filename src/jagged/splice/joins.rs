//! Joins several jagged tensors segment by segment, and takes them apart again.

use super::{Source, Splice, check_per_segment, cpu, cuda, num_rows_of};
use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::jagged::shape;
use crate::torch::{DType, Device, Op, Tensor, op};

pub const CONCAT: Op = op!(
    "_jagged_concat(Tensor[] values, Tensor[] offsets, SymInt? num_rows) -> (Tensor, Tensor)",
    concat,
);

/// By default the result has as many rows as the inputs together, so that nothing waits.
pub fn concat(
    values: &[Tensor],
    offsets: &[Tensor],
    num_rows: Option<i64>,
) -> Result<(Tensor, Tensor)> {
    check::same_length(("values", values.len()), ("offsets", offsets.len()))?;
    ensure!(!values.is_empty(), "there must be at least one jagged tensor, got none");
    check::all_like("values", values, &values[0])?;
    shape::values("values[0]", &values[0])?;
    for (index, each) in values.iter().enumerate() {
        let (sizes, row) = (each.sizes(), &values[0].sizes()[1..]);
        ensure!(
            sizes.get(1..) == Some(row),
            "values[{index}] must have rows of shape {row:?}, got shape {sizes:?}"
        );
    }
    let total = values.iter().fold(0, |total, each| each.sizes()[0].saturating_add(total));
    check_parts(offsets, values[0].device())?;
    for (index, (values, offsets)) in values.iter().zip(offsets).enumerate() {
        check::offsets(Item("offsets", index), offsets, Some((values.sizes()[0], shape::ROWS)))?;
    }

    // The kernel has one stride for the columns of all.
    let copies: Vec<_> = values
        .iter()
        .map(|each| each.copy_unless(each.rank() == 1 || each.strides()[1] == 1))
        .collect::<Result<_>>()?;
    let sources = sources_of(copies.iter().map(|each| &**each), offsets);
    let is_narrow = offsets.iter().all(|each| each.dtype() == DType::I32);
    ensure!(
        !is_narrow || i32::try_from(total).is_ok(),
        "offsets must be int64 for {total} rows, got int32"
    );
    let (joined, pieces) = measure(&sources, if is_narrow { DType::I32 } else { DType::I64 })?;
    let num_rows =
        num_rows.map_or(Ok(total), |given| num_rows_of(&joined, "num_rows", Some(given)))?;
    Ok((Splice::new(&sources, &*pieces.reshaped(&[pieces.numel()])?).copy(num_rows)?, joined))
}

pub const SPLIT: Op =
    op!("_jagged_split(Tensor values, Tensor[] offsets, SymInt[]? num_rows) -> Tensor[]", split);

pub fn split(values: &Tensor, offsets: &[Tensor], num_rows: Option<&[i64]>) -> Result<Vec<Tensor>> {
    shape::values("values", values)?;
    ensure!(!offsets.is_empty(), "offsets must have at least one tensor, got none");
    check_parts(offsets, values.device())?;
    let size_of = |(index, offsets)| {
        check::offsets(Item("offsets", index), offsets, None)?;
        num_rows_of(offsets, "num_rows", num_rows.map(|sizes| sizes[index]))
    };
    check::same_length(
        ("offsets", offsets.len()),
        ("num_rows", num_rows.map_or(offsets.len(), <[_]>::len)),
    )?;
    let sizes: Vec<_> = offsets.iter().enumerate().map(size_of).collect::<Result<_>>()?;
    // Only the offsets are measured, so any values will do.
    let (joined, pieces) = measure(&sources_of(std::iter::repeat(values), offsets), DType::I64)?;
    check::offsets("the joined offsets", &joined, Some((values.sizes()[0], shape::ROWS)))?;
    let part = |(index, (offsets, size))| {
        let starts = pieces.line(1, index)?;
        Splice::new(&[Source { values, offsets: Some(&starts) }], offsets).copy(size)
    };
    offsets.iter().zip(sizes).enumerate().map(part).collect()
}

fn check_parts(offsets: &[Tensor], on: Device) -> Result<()> {
    let count = shape::count_segments("offsets[0]", &offsets[0], on)?;
    let check =
        |(index, each)| check_per_segment(&Item("offsets", index).to_string(), each, count + 1, on);
    offsets.iter().enumerate().try_for_each(check)
}

fn sources_of<'a>(
    values: impl Iterator<Item = &'a Tensor>,
    offsets: &'a [Tensor],
) -> Vec<Source<'a>> {
    values.zip(offsets).map(|(values, offsets)| Source { values, offsets: Some(offsets) }).collect()
}

/// Returns the joined offsets in this dtype, and those of the pieces as `[B + 1, parts]`.
fn measure(sources: &[Source], dtype: DType) -> Result<(Tensor, Tensor)> {
    let lists = || sources.iter().filter_map(|source| source.offsets);
    let first = lists().next().expect("there is a part");
    let mut joined = Tensor::empty(first.sizes(), dtype, first.device())?;
    let mut pieces = Tensor::empty(&[first.numel(), sources.len()], DType::I64, first.device())?;
    match first.device() {
        Device::Cpu => cpu::measure_pieces(lists(), &mut joined, &mut pieces)?,
        Device::Cuda(gpu) => cuda::measure_pieces(gpu, sources, &mut joined, &mut pieces)?,
    }
    Ok((joined, pieces))
}
