//! Launches `csrc/jagged/splice.cu`.

use super::{Cuts, Keep, Source, Splice};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::jagged::cuda::{JaggedOutput, StridedMatrix};
use crate::jagged::rows::RowLayout;
use crate::torch::{DType, Tensor};

cuda::declarations!("jagged/splice.cu");

impl SpliceSource {
    fn of(Source { values, offsets }: Source, unit: usize) -> Self {
        let column_stride = RowLayout::of(values).element_stride * unit;
        Self {
            rows: StridedMatrix::new(values.as_ptr(), values.stride_bytes(0), column_stride),
            num_rows: values.sizes()[0],
            offsets: Indices::optional(offsets),
        }
    }
}

impl SpliceParts {
    /// The tensor must live until the launch.
    fn upload(gpu: i32, sources: &[Source], unit: usize) -> Result<(Self, Tensor)> {
        let sources: Vec<_> =
            sources.iter().map(|&source| SpliceSource::of(source, unit)).collect();
        let table = cuda::upload_structs(&sources, gpu)?;
        Ok((Self { sources: table.as_ptr(), count: sources.len().into() }, table))
    }
}

pub fn copy(gpu: i32, splice: &Splice, output: &mut Tensor) -> Result<()> {
    let widest = splice.sources.iter().map(|source| RowLayout::of(source.values).widest_unit());
    let unit = widest.min().expect("there is a source");
    let parts = (splice.sources.len() > 1).then(|| SpliceParts::upload(gpu, splice.sources, unit));
    let (parts, _table) = parts.transpose()?.unzip();
    let args = SpliceArgs {
        output: JaggedOutput::new(gpu, output, splice.offsets, unit),
        source: SpliceSource::of(splice.sources[0], unit),
        parts: parts.unwrap_or_default(),
        source_skips: Indices::optional(splice.source_skips),
        output_skips: Indices::optional(splice.output_skips),
        max_length: splice.max_length,
        unit_bytes: (unit * output.dtype().size()) as u32,
    };
    // SAFETY: all tensors are on `gpu`, the sources' rows are like the output's, and every list
    // has an entry for each segment.
    unsafe { cuda::launch(gpu, serrate_splice, &args) }
}

pub fn measure_pieces(
    gpu: i32,
    sources: &[Source],
    joined: &mut Tensor,
    pieces: &mut Tensor,
) -> Result<()> {
    let (parts, _table) = SpliceParts::upload(gpu, sources, 1)?;
    let args = PiecesArgs {
        parts,
        joined_offsets: MutableIndices::of(joined),
        piece_offsets: pieces.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and all lists of offsets are equally long.
    unsafe { cuda::launch(gpu, serrate_measure_pieces, &args) }
}

/// Returns the starts if one of them is outside its segment, for which it waits.
pub fn measure_cuts<'a>(
    gpu: i32,
    source: Source,
    keep: Keep<'a>,
    max_length: usize,
    cuts: &mut Cuts,
) -> Result<Option<&'a Tensor>> {
    let starts = if let Keep::From(starts) = keep { Some(starts) } else { None };
    let flag = starts.map(|starts| Tensor::zeros(&[1], DType::I64, starts.device()));
    let mut has_bad_start = flag.transpose()?;
    let args = CutArgs {
        source: SpliceSource::of(source, 1),
        starts: Indices::optional(starts),
        max_length,
        keeps_last: matches!(keep, Keep::Last),
        lengths: MutableIndices::of(&mut cuts.lengths),
        skips: MutableIndices::of(&mut cuts.skips),
        has_bad_start: cuda::optional_output(has_bad_start.as_mut()),
    };
    // SAFETY: all tensors are on `gpu`, and every list has an entry for each segment.
    unsafe { cuda::launch(gpu, serrate_measure_cuts, &args) }?;
    let is_bad = has_bad_start.map(|flag| flag.last_index()).transpose()? == Some(1);
    Ok(starts.filter(|_| is_bad))
}
