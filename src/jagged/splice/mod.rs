//! A *splice* fills each segment of a jagged output with consecutive rows of a source's segment,
//! and zeros around them. With its two sides swapped, it is its own gradient.

mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod cuts;
mod joins;

pub use cuts::*;
pub use joins::*;

use super::{cumsum, reduce, shape};
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

#[derive(Clone, Copy)]
struct Source<'a> {
    values: &'a Tensor,
    /// Without these, each segment is one row, repeated.
    offsets: Option<&'a Tensor>,
}

#[derive(Clone, Copy)]
struct Splice<'a> {
    /// Several take turns: segment `b` of source `k` fills the *piece* `b * sources.len() + k`.
    sources: &'a [Source<'a>],
    /// Those of the output's pieces.
    offsets: &'a Tensor,
    /// The rows to pass over in each segment before the copy begins.
    source_skips: Option<&'a Tensor>,
    output_skips: Option<&'a Tensor>,
    max_length: usize,
}

/// Where in its segment a cut begins.
#[derive(Clone, Copy)]
enum Keep<'a> {
    First,
    Last,
    From(&'a Tensor),
}

/// The rows that each segment keeps, and those that it passes over before them.
struct Cuts {
    lengths: Tensor,
    skips: Tensor,
}

impl<'a> Splice<'a> {
    fn new(sources: &'a [Source<'a>], offsets: &'a Tensor) -> Self {
        Self {
            sources,
            offsets,
            source_skips: None,
            output_skips: None,
            max_length: i64::MAX as usize,
        }
    }

    /// The ops check that all lists have an entry for each segment.
    fn copy(&self, num_rows: usize) -> Result<Tensor> {
        let values = self.sources[0].values;
        let sizes = [&[num_rows], &values.sizes()[1..]].concat();
        let mut output = Tensor::empty(&sizes, values.dtype(), values.device())?;
        match output.device() {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::copy(self, &mut output)?,
            Device::Cuda(gpu) => cuda::copy(gpu, self, &mut output)?,
        }
        Ok(output)
    }
}

/// Returns the rows of an output: the argument `name`, or else the last of its offsets, which means
/// waiting for a GPU.
fn num_rows_of(offsets: &Tensor, name: &str, given: Option<i64>) -> Result<usize> {
    let last = || check::size("the last offset", offsets.last_index()?);
    let Some(given) = given else { return last() };
    let (given, needed) =
        (check::size(name, given)?, if offsets.device() == Device::Cpu { last()? } else { 0 });
    ensure!(
        given >= needed,
        "{name} must be at least the {needed} rows of the segments, got {given}"
    );
    Ok(given)
}

fn check_per_segment(name: &str, list: &Tensor, count: usize, on: Device) -> Result<()> {
    check::indices(name, list, on)?;
    check::count(name, list.numel(), count, "one for each segment")
}

pub const SPLICE: Op = op!(
    "_jagged_slice__splice(Tensor values, Tensor source_offsets, Tensor? source_skips, \
     Tensor output_offsets, Tensor? output_skips, SymInt? max_length, SymInt num_rows) -> Tensor",
    splice,
);

pub fn splice(
    values: &Tensor,
    source_offsets: &Tensor,
    source_skips: Option<&Tensor>,
    offsets: &Tensor,
    output_skips: Option<&Tensor>,
    max_length: Option<i64>,
    num_rows: i64,
) -> Result<Tensor> {
    let device = values.device();
    shape::values("values", values)?;
    let count = shape::level("source_offsets", source_offsets, values.sizes()[0], device)?;
    check_per_segment("output_offsets", offsets, count + 1, device)?;
    check::offsets("output_offsets", offsets, None)?;
    for (name, skips) in [("src_start", source_skips), ("tgt_start", output_skips)] {
        skips.map(|skips| check_per_segment(name, skips, count, device)).transpose()?;
    }
    let max_length = check::size("slice_length", max_length.unwrap_or(i64::MAX))?;
    let sources = &[Source { values, offsets: Some(source_offsets) }];
    Splice { sources, offsets, source_skips, output_skips, max_length }
        .copy(check::size("num_rows", num_rows)?)
}

pub const BROADCAST: Op =
    op!("_jagged_broadcast(Tensor dense, Tensor offsets, SymInt? num_rows) -> Tensor", broadcast);

pub fn broadcast(dense: &Tensor, offsets: &Tensor, num_rows: Option<i64>) -> Result<Tensor> {
    shape::values("dense", dense)?;
    check::indices("offsets", offsets, dense.device())?;
    check::count("offsets", offsets.numel(), dense.sizes()[0] + 1, "one more than dense has rows")?;
    check::offsets("offsets", offsets, None)?;
    let num_rows = num_rows_of(offsets, "num_rows", num_rows)?;
    Splice::new(&[Source { values: dense, offsets: None }], offsets).copy(num_rows)
}

pub const MASKED_SELECT: Op = op!(
    "_masked_select_jagged_1d(Tensor values, Tensor lengths, Tensor mask) \
     -> (Tensor, Tensor, Tensor)",
    masked_select,
);

/// Each value is broadcast to a segment of one row or none. The last result has their offsets.
pub fn masked_select(
    values: &Tensor,
    lengths: &Tensor,
    mask: &Tensor,
) -> Result<(Tensor, Tensor, Tensor)> {
    check::rank("values", values, 1)?;
    check::device("mask", mask, values.device())?;
    check::dtype("mask", mask, &[DType::Bool])?;
    check::rank("mask", mask, 1)?;
    let (count, mask_count) = (values.numel(), mask.numel());
    ensure!(
        mask_count == count,
        "mask and values should have the same numel, but got mask numel: {mask_count} values numel: {count}"
    );
    let offsets = cumsum::offsets_as(DType::I64, "lengths", lengths, count, values.device())?;
    let copies = mask.copy_as(offsets.dtype())?;
    let (ranks, kept) = (cumsum::complete(&copies)?, reduce::sum(&copies, &offsets)?);
    let kept = if kept.dtype() == lengths.dtype() { kept } else { kept.copy_as(lengths.dtype())? };
    Ok((broadcast(values, &ranks, None)?, kept, ranks))
}
