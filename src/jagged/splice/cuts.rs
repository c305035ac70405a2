//! Keeps some consecutive rows of each segment.

use super::{Cuts, Keep, Source, Splice, check_per_segment, cpu, cuda, num_rows_of, splice};
use crate::common::check;
use crate::error::{Result, invalid};
use crate::jagged::{cumsum, shape};
use crate::torch::{DType, Device, Op, Str, Tensor, op};

impl Cuts {
    fn of(source: Source, keep: Keep, max_length: usize) -> Result<Self> {
        let offsets = source.offsets.expect("it is jagged");
        let list = || Tensor::empty(&[offsets.numel() - 1], offsets.dtype(), offsets.device());
        let mut cuts = Self { lengths: list()?, skips: list()? };
        match (offsets.device(), keep) {
            _ if cuts.lengths.is_empty() => {}
            (Device::Cpu, _) => cpu::measure_cuts(offsets, keep, max_length, &mut cuts)?,
            (Device::Cuda(gpu), _) => {
                if let Some(starts) = cuda::measure_cuts(gpu, source, keep, max_length, &mut cuts)?
                {
                    return Err(bad_start(offsets, starts)?);
                }
            }
        }
        Ok(cuts)
    }

    /// Returns the kept rows and their offsets.
    fn apply(&self, source: Source, num_rows: Option<i64>) -> Result<(Tensor, Tensor)> {
        let (offsets, sources) = (cumsum::complete(&self.lengths)?, [source]);
        let splice = Splice { source_skips: Some(&self.skips), ..Splice::new(&sources, &offsets) };
        Ok((splice.copy(num_rows_of(&offsets, "num_rows", num_rows)?)?, offsets))
    }
}

/// Repeats on the host what a GPU has refused, for the message.
fn bad_start(offsets: &Tensor, starts: &Tensor) -> Result<crate::error::Error> {
    let (offsets, starts) = (offsets.to_host()?, starts.to_host()?);
    let list = || Tensor::empty(starts.sizes(), DType::I64, Device::Cpu);
    let mut cuts = Cuts { lengths: list()?, skips: list()? };
    cpu::measure_cuts(&offsets, Keep::From(&starts), 0, &mut cuts)?;
    Ok(invalid!("x_lengths must add up to at most the rows of the values"))
}

pub const TRUNCATE: Op = op!(
    "_jagged_truncate(Tensor values, Tensor offsets, SymInt max_length, str keep, \
     SymInt? num_rows) -> (Tensor, Tensor, Tensor)",
    truncate,
);

/// Returns the values, their offsets, and the rows that each segment has lost in front.
pub fn truncate(
    values: &Tensor,
    offsets: &Tensor,
    max_length: i64,
    keep: &Str,
    num_rows: Option<i64>,
) -> Result<(Tensor, Tensor, Tensor)> {
    let keep = match keep.as_bytes() {
        b"first" => Keep::First,
        b"last" => Keep::Last,
        other => {
            let other = String::from_utf8_lossy(other);
            return Err(invalid!(r#"keep must be "first" or "last", got {other:?}"#));
        }
    };
    shape::values("values", values)?;
    shape::level("offsets", offsets, values.sizes()[0], values.device())?;
    let source = Source { values, offsets: Some(offsets) };
    let cuts = Cuts::of(source, keep, check::size("max_length", max_length)?)?;
    let (values, offsets) = cuts.apply(source, num_rows)?;
    Ok((values, offsets, cuts.skips))
}

pub const SLICE: Op = op!(
    "_jagged_slice(Tensor x_values, Tensor x_lengths, Tensor? start, SymInt slice_length) \
     -> (Tensor, Tensor, Tensor, Tensor)",
    slice,
);

/// Returns the values and their lengths, and then the offsets of the input and of the output.
pub fn slice(
    values: &Tensor,
    lengths: &Tensor,
    starts: Option<&Tensor>,
    max_length: i64,
) -> Result<(Tensor, Tensor, Tensor, Tensor)> {
    shape::values("x_values", values)?;
    let device = values.device();
    let source_offsets =
        cumsum::offsets_as(DType::I64, "x_lengths", lengths, values.sizes()[0], device)?;
    starts.map(|starts| check_per_segment("start", starts, lengths.numel(), device)).transpose()?;
    let source = Source { values, offsets: Some(&source_offsets) };
    let keep = starts.map_or(Keep::First, Keep::From);
    let cuts = Cuts::of(source, keep, check::size("slice_length", max_length)?)?;
    let (values, offsets) = cuts.apply(source, None)?;
    let is_alike = cuts.lengths.dtype() == lengths.dtype();
    let kept = if is_alike { cuts.lengths } else { cuts.lengths.copy_as(lengths.dtype())? };
    Ok((values, kept, source_offsets, offsets))
}

pub const SLICE_INTO: Op = op!(
    "_jagged_slice_forward(Tensor x_values, Tensor x_lengths, Tensor src_start, \
     Tensor output_lengths, Tensor tgt_start, SymInt num_output_rows, SymInt slice_length) \
     -> Tensor",
    slice_into,
);

pub fn slice_into(
    values: &Tensor,
    lengths: &Tensor,
    source_starts: &Tensor,
    output_lengths: &Tensor,
    output_starts: &Tensor,
    num_rows: i64,
    max_length: i64,
) -> Result<Tensor> {
    shape::values("x_values", values)?;
    let (device, size) = (values.device(), check::size("num_output_rows", num_rows)?);
    let from = cumsum::offsets_of("x_lengths", lengths, values.sizes()[0], device)?;
    check_per_segment("output_lengths", output_lengths, lengths.numel(), device)?;
    let to = cumsum::offsets_of("output_lengths", output_lengths, size, device)?;
    splice(values, &from, Some(source_starts), &to, Some(output_starts), Some(max_length), num_rows)
}
