//! Checks the moves, and copies them on several threads, a contiguous run of rows at a time.

use std::borrow::Cow;

use bytemuck::cast_slice_mut;

use super::FeaturePermutation;
use super::moves::{SegmentMoves, SegmentStarts, SourceRows};
use crate::common::check::{self, Item};
use crate::common::number::Wide;
use crate::error::{Result, ensure};
use crate::torch::{DType, Tensor, parallel};

/// Sums each feature's lengths into `totals`, and permutes the lengths.
pub fn feature_lengths(
    features: FeaturePermutation,
    max_length: usize,
    totals: &mut Tensor,
    permuted: &mut Tensor,
) -> Result<()> {
    let FeaturePermutation { num_features, batch_size, .. } = features;
    let (lengths, permute) = (features.lengths.indices()?, features.permute.indices()?);
    let of_feature = |feature: usize| &lengths[feature * batch_size..][..batch_size];
    for (feature, total) in totals.elements_mut::<i64>().iter_mut().enumerate() {
        *total = 0;
        for (bag, &length) in (feature * batch_size..).zip(of_feature(feature)) {
            *total += check::below(Item("lengths", bag), length, max_length + 1)? as i64;
        }
    }
    let dtype = permuted.dtype();
    let rows = permuted.bytes_mut().chunks_mut((batch_size * dtype.size()).max(1));
    for (index, (row, &feature)) in rows.zip(&*permute).enumerate() {
        let feature = check::below(Item("permute", index), feature, num_features)?;
        i64::narrow(of_feature(feature), dtype, row);
    }
    Ok(())
}

struct HostStarts<'a> {
    offsets: Cow<'a, [i64]>,
    num_omitted: usize,
}

impl<'a> HostStarts<'a> {
    fn of(starts: SegmentStarts<'a>) -> Result<Self> {
        Ok(Self { offsets: starts.offsets.indices()?, num_omitted: starts.num_omitted })
    }

    fn count(&self) -> usize {
        self.offsets.len() + self.num_omitted - 1
    }

    fn at(&self, segment: usize) -> i64 {
        segment.checked_sub(self.num_omitted).map_or(0, |index| self.offsets[index])
    }

    fn num_started_by(&self, row: usize) -> usize {
        self.offsets.partition_point(|&start| start <= row as i64) + self.num_omitted
    }
}

struct HostMoves<'a> {
    picks: Cow<'a, [i64]>,
    source: HostStarts<'a>,
    output: HostStarts<'a>,
}

impl<'a> HostMoves<'a> {
    fn of(moves: &SegmentMoves<'a>) -> Result<Self> {
        let (source, output) = (HostStarts::of(moves.source)?, HostStarts::of(moves.output)?);
        Ok(Self { picks: moves.picks.indices()?, source, output })
    }

    /// The wrapping distance from a segment's rows in the output to its rows in the source.
    fn shift_of(&self, segment: usize) -> usize {
        self.source.at(self.picks[segment] as usize).wrapping_sub(self.output.at(segment)) as usize
    }

    /// Calls `fill` on several threads, with each run of output rows and its first row in the
    /// source. `run_len` says how many of the leading picks that it is given form one run.
    fn fill(
        &self,
        output: &mut Tensor,
        run_len: impl Fn(&[i64]) -> usize + Sync,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) {
        let num_rows = output.sizes()[0];
        let output = output.bytes_mut();
        let row_bytes = output.len() / num_rows;
        let task_rows = parallel::task_len(num_rows, row_bytes);
        parallel::for_each(output.chunks_mut(task_rows * row_bytes).enumerate(), |(task, rows)| {
            let first = task * task_rows;
            let end = first + rows.len() / row_bytes;
            // The result counts from the task's first row.
            let start_of = |segment| (self.output.at(segment) as usize).clamp(first, end) - first;
            let mut segment = self.output.num_started_by(first).saturating_sub(1);
            let end_segment = self.output.num_started_by(end - 1).min(self.picks.len());
            let mut filled = start_of(segment);
            rows[..filled * row_bytes].fill(0);
            while segment < end_segment {
                let shift = self.shift_of(segment);
                segment += run_len(&self.picks[segment..end_segment]);
                let run = filled * row_bytes..start_of(segment) * row_bytes;
                fill((first + filled).wrapping_add(shift), &mut rows[run]);
                filled = start_of(segment);
            }
            rows[filled * row_bytes..].fill(0);
        });
    }
}

/// Both lists of offsets are known to ascend.
pub fn check(
    moves: &SegmentMoves,
    (size_name, size): (&str, usize),
    num_source_rows: Option<usize>,
) -> Result<()> {
    if moves.is_from_lengths
        && fits(moves.source, num_source_rows)
        && fits(moves.output, Some(size))
    {
        return Ok(());
    }
    let HostMoves { picks, source, output } = HostMoves::of(moves)?;
    for (segment, &pick) in picks.iter().enumerate() {
        let pick = check::below(Item(moves.name, segment), pick, source.count())?;
        let Some(count) = num_source_rows else { continue };
        let (first, last) = (source.at(pick), source.at(pick + 1));
        ensure!(
            last as usize <= count,
            "segment {pick} must lie within the {count} values, got {first} to {last}"
        );
        let (len, source_len) = (output.at(segment + 1) - output.at(segment), last - first);
        ensure!(
            len == source_len,
            "segment {pick} must keep the {source_len} values of its offsets, got {len}"
        );
    }
    let needed = if picks.is_empty() { 0 } else { output.at(picks.len()) as usize };
    ensure!(
        needed <= size,
        "{size_name} must be at least the {needed} that are picked, got {size}"
    );
    Ok(())
}

/// Whether offsets that we summed end within `num_rows`.
fn fits(starts: SegmentStarts, num_rows: Option<usize>) -> bool {
    let total = starts.offsets.elements::<i64>().last();
    total.zip(num_rows).is_some_and(|(&total, num_rows)| total as usize <= num_rows)
}

pub fn copy(moves: &SegmentMoves, source: &SourceRows, output: &mut Tensor) -> Result<()> {
    let (bytes, row_bytes) = (source.tensor.bytes(), source.row_bytes());
    // Segments keep their lengths, so consecutive ones, such as a feature's bags, are one copy.
    let num_neighbours = |picks: &[i64]| {
        picks.iter().zip(picks[0]..).take_while(|&(&pick, next)| pick == next).count()
    };
    HostMoves::of(moves)?.fill(output, num_neighbours, |first, run| {
        run.copy_from_slice(&bytes[first * row_bytes..][..run.len()]);
    });
    Ok(())
}

pub fn origins(moves: &SegmentMoves, output: &mut Tensor) -> Result<()> {
    fn count<W: Wide>(mut next: W, step: W, run: &mut [u8]) {
        for origin in cast_slice_mut(run) {
            (*origin, next) = (next, next.plus(step));
        }
    }
    let dtype = output.dtype();
    // A segment may be longer or shorter than its source, so each makes a run of its own.
    let one_segment = |_: &[i64]| 1;
    HostMoves::of(moves)?.fill(output, one_segment, |first, run| match dtype {
        DType::I32 => count(first as i32, 1, run),
        _ => count(first as i64, 1, run),
    });
    Ok(())
}
