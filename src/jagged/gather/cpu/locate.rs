//! The locators, as functions from a row of the output to the run that begins there.

use std::borrow::Cow;

use crate::common::layout::Dim;
use crate::common::offsets::{SegmentPosition, Walk};
use crate::error::Result;
use crate::jagged::gather::{Gather, Locator, child_counts};
use crate::jagged::selection::Selection;
use crate::torch::Tensor;

/// What the output holds from some row on: copied rows and then padding, one row or more in all.
pub struct Run {
    /// The byte offset of the first copied row.
    pub source_offset: usize,
    pub num_copied: usize,
    pub num_rows: usize,
}

impl Run {
    fn padding(num_rows: usize) -> Self {
        Self { source_offset: 0, num_copied: 0, num_rows }
    }

    /// Copies the rows from `first` to `limit` of an array that begins at `offset`.
    fn of_rows(offset: usize, stride: usize, first: usize, limit: usize, num_rows: usize) -> Self {
        if first >= limit {
            return Self::padding(num_rows);
        }
        let num_copied = num_rows.min(limit - first);
        Self { source_offset: offset + first * stride, num_copied, num_rows }
    }
}

/// Calls that share a walk must come with ascending rows.
type Locate<'a> = dyn Fn(usize, &mut Walk) -> Run + Sync + 'a;

pub struct Runs<'a> {
    pub at: Box<Locate<'a>>,
    /// The bytes between the source rows of a run.
    pub row_stride: usize,
}

impl<'a> Runs<'a> {
    pub fn of(gather: &Gather<'a>) -> Result<Self> {
        let source = gather.source;
        match gather.locator {
            Locator::FromJagged(offsets) => Self::from_jagged(source, offsets, gather.sizes),
            Locator::FromDense(offsets) => Self::from_dense(source, offsets),
            Locator::FromSelection(selection) => Self::from_selection(source, selection),
            Locator::FromPicks(picks) => Self::from_picks(source, picks),
            Locator::InOrder(dims) => Ok(Self::in_order(dims, source.dtype().size())),
        }
    }

    /// Walks down the levels. A run ends with the segment at which the walk ends.
    fn from_jagged(values: &Tensor, offsets: &'a [Tensor], sizes: &[usize]) -> Result<Self> {
        struct Level<'a> {
            offsets: Cow<'a, [i64]>,
            num_children: usize,
            dense_rows_per_child: usize,
        }

        let (max_lengths, row_stride) = (&sizes[1..=offsets.len()], values.stride_bytes(0));
        let rows_per_sample: usize = max_lengths.iter().product();
        let mut levels = Vec::with_capacity(offsets.len());
        for (offsets, num_children) in offsets.iter().zip(child_counts(offsets, values.sizes()[0]))
        {
            let dense_rows_per_child = max_lengths[levels.len() + 1..].iter().product();
            levels.push(Level { offsets: offsets.indices()?, num_children, dense_rows_per_child });
        }
        let at = move |dense_row: usize, _: &mut Walk| {
            let mut segment_rows = rows_per_sample;
            let (mut item, mut rest) = (dense_row / segment_rows, dense_row % segment_rows);
            let (mut end, mut rows_left) = (0, 0);
            for level in &levels {
                let clamped = |offset: i64| (offset.max(0) as usize).min(level.num_children);
                let start = clamped(level.offsets[item]);
                (end, rows_left) = (clamped(level.offsets[item + 1]), segment_rows - rest);
                segment_rows = level.dense_rows_per_child;
                (item, rest) = (start + rest / segment_rows, rest % segment_rows);
                if item >= end {
                    break;
                }
            }
            Run::of_rows(0, row_stride, item, end, rows_left)
        };
        Ok(Self { at: Box::new(at), row_stride })
    }

    /// Searches up the levels. A run ends with the segment of the last level.
    fn from_dense(dense: &'a Tensor, offsets: &'a [Tensor]) -> Result<Self> {
        let mut levels: Vec<_> = offsets.iter().map(Tensor::indices).collect::<Result<_>>()?;
        let (max_length, row_stride) =
            (dense.sizes()[levels.len()], dense.stride_bytes(levels.len()));
        let row_level = levels.pop().expect("there is a level");

        // The byte offset at which a segment of the last level begins, unless it is dropped.
        let offset_of = move |mut item: usize| {
            let mut offset = 0;
            for (depth, level) in levels.iter().enumerate().rev() {
                let is_kept = |&(_, position): &(usize, usize)| position < dense.sizes()[depth + 1];
                let (segment, position) =
                    SegmentPosition::of(item, level).inside().filter(is_kept)?;
                offset += position * dense.stride_bytes(depth + 1);
                item = segment;
            }
            Some(offset + item * dense.stride_bytes(0))
        };
        let at = move |row: usize, walk: &mut Walk| {
            let found = walk.to(row, &row_level);
            let run = found.inside().and_then(|(segment, position)| {
                let offset = offset_of(segment)?;
                Some(Run::of_rows(offset, row_stride, position, max_length, found.items_left))
            });
            run.unwrap_or(Run::padding(found.items_left))
        };
        Ok(Self { at: Box::new(at), row_stride })
    }

    fn from_selection(values: &Tensor, selection: Selection<'a>) -> Result<Self> {
        let (num_rows, row_stride) = (values.sizes()[0], values.stride_bytes(0));
        let output_offsets = selection.output_offsets.elements();
        let source_offsets: &[i64] = selection.source_offsets.elements();
        let segments: &[i32] = selection.segments.elements();
        let at = move |row: usize, walk: &mut Walk| {
            let found = walk.to(row, output_offsets);
            let first = found.inside().map_or(num_rows, |(selected, position)| {
                (source_offsets[segments[selected] as usize] as usize).saturating_add(position)
            });
            Run::of_rows(0, row_stride, first, num_rows, found.items_left)
        };
        Ok(Self { at: Box::new(at), row_stride })
    }

    fn from_picks(table: &Tensor, picks: &'a Tensor) -> Result<Self> {
        let (num_rows, row_stride, picks) =
            (table.sizes()[0], table.stride_bytes(0), picks.indices()?);
        let at = move |row: usize, _: &mut Walk| {
            Run::of_rows(0, row_stride, picks[row] as usize, num_rows, 1)
        };
        Ok(Self { at: Box::new(at), row_stride })
    }

    fn in_order([groups, rows, _]: [Dim; 3], element_bytes: usize) -> Self {
        let (group_stride, row_stride) =
            (groups.stride * element_bytes, rows.stride * element_bytes);
        let at = move |row: usize, _: &mut Walk| {
            let (group, first) = (row / rows.size, row % rows.size);
            Run::of_rows(group * group_stride, row_stride, first, rows.size, rows.size - first)
        };
        Self { at: Box::new(at), row_stride }
    }
}
