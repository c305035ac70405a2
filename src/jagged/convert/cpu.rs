//! Both directions as a sequence of runs: rows that are copied together, or padded together.

use std::borrow::Cow;

use super::{Padding, RowLayout, child_counts};
use crate::error::Result;
use crate::torch::{Tensor, parallel};

/// What the output holds from some row on: copied rows and then padding, one row or more in all.
struct Run {
    source_offset: usize,
    num_copied: usize,
    num_padded: usize,
}

impl Run {
    fn padding(num_rows: usize) -> Self {
        Self { source_offset: 0, num_copied: 0, num_padded: num_rows }
    }
}

struct Source<'a> {
    bytes: &'a [u8],
    row_bytes: usize,
    /// In bytes, between the rows of a run.
    row_stride: usize,
    padding: Padding,
}

impl Source<'_> {
    fn gather(&self, output: &mut Tensor, run_at: impl Fn(usize) -> Run + Sync) {
        let output = output.bytes_mut();
        let task_rows = parallel::task_len(output.len() / self.row_bytes, self.row_bytes);
        let tasks = output.chunks_mut(task_rows * self.row_bytes).enumerate();
        parallel::for_each(tasks, |(task, mut rest)| {
            let mut row = task * task_rows;
            while !rest.is_empty() {
                let run = run_at(row);
                self.copy(run.source_offset, self.take_rows(&mut rest, run.num_copied));
                self.padding.fill(self.take_rows(&mut rest, run.num_padded));
                row = row.saturating_add(run.num_copied + run.num_padded);
            }
        });
    }

    fn take_rows<'a>(&self, rest: &mut &'a mut [u8], count: usize) -> &'a mut [u8] {
        let len = count.saturating_mul(self.row_bytes).min(rest.len());
        rest.split_off_mut(..len).expect("no longer than `rest`")
    }

    fn copy(&self, offset: usize, target: &mut [u8]) {
        if self.row_stride == self.row_bytes {
            return target.copy_from_slice(&self.bytes[offset..][..target.len()]);
        }
        for (index, row) in target.chunks_exact_mut(self.row_bytes).enumerate() {
            row.copy_from_slice(&self.bytes[offset + index * self.row_stride..][..self.row_bytes]);
        }
    }
}

pub fn to_dense(
    values: &Tensor,
    offsets: &[Tensor],
    padding: Padding,
    dense: &mut Tensor,
) -> Result<()> {
    struct Level<'a> {
        offsets: Cow<'a, [i64]>,
        num_children: usize,
        dense_rows_per_child: usize,
    }

    let row = RowLayout::of(values);
    let values = values.copy_unless(row.scattered_stride.is_none())?;
    let row_stride = values.stride_bytes(0);
    let max_lengths = dense.sizes()[1..=offsets.len()].to_vec();
    let mut levels = Vec::with_capacity(offsets.len());
    for (offsets, num_children) in offsets.iter().zip(child_counts(offsets, values.sizes()[0])) {
        let dense_rows_per_child = max_lengths[levels.len() + 1..].iter().product();
        levels.push(Level { offsets: offsets.indices()?, num_children, dense_rows_per_child });
    }

    // Walks down the levels. A run ends with the segment in which the walk does.
    let run_at = |dense_row: usize| {
        let mut segment_rows = max_lengths[0] * levels[0].dense_rows_per_child;
        let (mut item, mut rest) = (dense_row / segment_rows, dense_row % segment_rows);
        let (mut num_copied, mut rows_left) = (0, 0);
        for level in &levels {
            let clamped = |offset: i64| (offset.max(0) as usize).min(level.num_children);
            let (start, end) = (clamped(level.offsets[item]), clamped(level.offsets[item + 1]));
            rows_left = segment_rows - rest;
            segment_rows = level.dense_rows_per_child;
            (item, rest) = (start + rest / segment_rows, rest % segment_rows);
            if item >= end {
                return Run::padding(rows_left);
            }
            num_copied = rows_left.min(end - item);
        }
        Run { source_offset: item * row_stride, num_copied, num_padded: rows_left - num_copied }
    };
    Source { bytes: values.bytes(), row_bytes: row.bytes, row_stride, padding }
        .gather(dense, run_at);
    Ok(())
}

pub fn to_jagged(dense: &Tensor, offsets: &[Tensor], values: &mut Tensor) -> Result<()> {
    let row = RowLayout::of(dense);
    let dense = dense.copy_unless(row.scattered_stride.is_none())?;
    let levels: Vec<_> = offsets.iter().map(Tensor::indices).collect::<Result<_>>()?;
    let (row_level, outer_levels) = levels.split_last().expect("there is a level");
    let (max_length, row_stride) = (dense.sizes()[levels.len()], dense.stride_bytes(levels.len()));

    // Where in `dense` a segment of the last level begins, unless it is dropped.
    let offset_of = |mut item: usize| {
        let mut offset = 0;
        for (depth, level) in outer_levels.iter().enumerate().rev() {
            let place = Place::of(item, level).filter(|p| p.position < dense.sizes()[depth + 1])?;
            offset += place.position * dense.stride_bytes(depth + 1);
            item = place.segment;
        }
        Some(offset + item * dense.stride_bytes(0))
    };
    let run_at = |row: usize| {
        let Some(place) = Place::of(row, row_level) else { return Run::padding(1) };
        let num_copied = max_length.saturating_sub(place.position).min(place.items_left);
        match offset_of(place.segment).filter(|_| num_copied > 0) {
            Some(offset) => Run {
                source_offset: offset + place.position * row_stride,
                num_copied,
                num_padded: place.items_left - num_copied,
            },
            None => Run::padding(place.items_left),
        }
    };
    Source { bytes: dense.bytes(), row_bytes: row.bytes, row_stride, padding: Padding::ZERO }
        .gather(values, run_at);
    Ok(())
}

/// Where an item sits among one level's segments.
struct Place {
    segment: usize,
    position: usize,
    /// From this item to the segment's end.
    items_left: usize,
}

impl Place {
    fn of(item: usize, offsets: &[i64]) -> Option<Self> {
        let item = item as i64;
        let segment = offsets.partition_point(|&offset| offset <= item).checked_sub(1)?;
        let (start, end) = (offsets[segment], *offsets.get(segment + 1)?);
        (start..end).contains(&item).then(|| Self {
            segment,
            position: item.abs_diff(start) as usize,
            items_left: end.abs_diff(item) as usize,
        })
    }
}
