//! Threads take equal chunks of the output, and copy a run of rows at a time.

use std::borrow::Cow;

use super::{Cuts, Keep, Splice};
use crate::common::by_position::fill_by_position;
use crate::common::offsets::{SegmentPosition, clamped};
use crate::error::{Result, ensure};
use crate::torch::{Tensor, parallel};

fn optional(list: Option<&Tensor>) -> Result<Option<Cow<'_, [i64]>>> {
    list.map(Tensor::indices).transpose()
}

fn check_skips(name: &str, skips: &Option<Cow<[i64]>>) -> Result<()> {
    let least = skips.iter().flat_map(|skips| skips.iter()).min().map_or(0, |&least| least);
    ensure!(least >= 0, "{name} must not be negative, got {least}");
    Ok(())
}

pub fn copy(splice: &Splice, output: &mut Tensor) -> Result<()> {
    let sources = splice.sources.iter();
    let sources =
        sources.map(|source| Ok((source.values.contiguous()?, optional(source.offsets)?)));
    let sources: Vec<_> = sources.collect::<Result<_>>()?;
    let (source_skips, output_skips) =
        (optional(splice.source_skips)?, optional(splice.output_skips)?);
    check_skips("src_start", &source_skips)?;
    check_skips("tgt_start", &output_skips)?;
    let row_bytes = output.numel() / output.sizes()[0] * output.dtype().size();

    let fill = |(): &mut (), found: SegmentPosition, run: &mut [u8]| {
        let Some((piece, position)) = found.inside() else { return run.fill(0) };
        let (segment, (values, offsets)) = (piece / sources.len(), &sources[piece % sources.len()]);
        let Some(offsets) = offsets else {
            return repeat(&values.bytes()[segment * row_bytes..][..row_bytes], run);
        };
        let skip = |skips: &Option<Cow<[i64]>>| skips.as_ref().map_or(0, |it| it[segment] as usize);
        let (skipped, lead) = (skip(&source_skips), skip(&output_skips));
        let rows = clamped(offsets[segment], offsets[segment + 1], values.sizes()[0]);
        let count = rows.len().saturating_sub(skipped).min(splice.max_length);
        let bytes_before =
            |end: usize| end.saturating_sub(position).min(run.len() / row_bytes) * row_bytes;
        let (begin, end) = (bytes_before(lead), bytes_before(lead + count));
        run[..begin].fill(0);
        if begin < end {
            let first = rows.start + skipped + position.saturating_sub(lead);
            run[begin..end].copy_from_slice(&values.bytes()[first * row_bytes..][..end - begin]);
        }
        run[end..].fill(0);
    };
    fill_by_position(output, &splice.offsets.indices()?, || (), fill);
    Ok(())
}

/// Doubling makes few copies even of a narrow row.
fn repeat(row: &[u8], target: &mut [u8]) {
    target[..row.len()].copy_from_slice(row);
    let mut filled = row.len();
    while filled < target.len() {
        let count = filled.min(target.len() - filled);
        target.copy_within(..count, filled);
        filled += count;
    }
}

pub fn measure_pieces<'a>(
    parts: impl Iterator<Item = &'a Tensor>,
    joined: &mut Tensor,
    pieces: &mut Tensor,
) -> Result<()> {
    let parts: Vec<_> = parts.map(Tensor::indices).collect::<Result<_>>()?;
    let (pieces, mut offset) = (pieces.elements_mut::<i64>(), 0_i64);
    for (segment, pieces) in pieces.chunks_mut(parts.len()).enumerate() {
        for (piece, offsets) in pieces.iter_mut().zip(&parts) {
            *piece = offset;
            let length = offsets.get(segment + 1).map_or(0, |end| end - offsets[segment]);
            offset = offset.saturating_add(length);
        }
    }
    parallel::fill_indices(joined, 8, |segment| pieces[segment * parts.len()]);
    Ok(())
}

pub fn measure_cuts(
    offsets: &Tensor,
    keep: Keep,
    max_length: usize,
    cuts: &mut Cuts,
) -> Result<()> {
    let (offsets, max_length) = (offsets.indices()?, max_length as i64);
    let starts = optional(if let Keep::From(starts) = keep { Some(starts) } else { None })?;
    let length_of = |segment: usize| offsets[segment + 1].wrapping_sub(offsets[segment]);
    for (segment, &start) in starts.iter().flat_map(|starts| starts.iter()).enumerate() {
        let length = length_of(segment);
        ensure!(
            start <= length,
            "start should be <= len, got start[{segment}] = {start} for {length}"
        );
        ensure!(start >= 0, "start should be always be positive, got start[{segment}] = {start}");
    }
    let skip_of = |segment: usize| match (&starts, keep) {
        (Some(starts), _) => starts[segment],
        (_, Keep::Last) => (length_of(segment) - max_length).max(0),
        _ => 0,
    };
    parallel::fill_indices(&mut cuts.skips, 8, skip_of);
    parallel::fill_indices(&mut cuts.lengths, 8, |it| {
        (length_of(it) - skip_of(it)).min(max_length)
    });
    Ok(())
}
