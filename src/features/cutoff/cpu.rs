//! Threads share one column after the other.

use std::ops::Range;

use super::{Column, Level, Lists};
use crate::common::by_position::fill_by_position;
use crate::common::offsets::SegmentPosition;
use crate::common::scan;
use crate::error::Result;
use crate::features::cpu::ITEM_BYTES;
use crate::torch::{Device, Tensor, parallel};

/// Fills the lists, and returns the values. The op has checked the offsets.
pub fn cut(column: &Column, lists: &mut Lists) -> Result<Tensor> {
    let Column { limit, drops_left, pads_left, .. } = *column;
    let (offsets, outer) =
        (column.offsets.indices()?, column.outer.map(Tensor::indices).transpose()?);
    let range =
        |offsets: &[i64], index: usize| offsets[index] as usize..offsets[index + 1] as usize;
    let kept = |all: Range<usize>| match drops_left {
        true => all.end - all.len().min(limit)..all.end,
        false => all.start..all.start + all.len().min(limit),
    };
    let values_of = |row: usize| {
        let Some(outer) = &outer else { return kept(range(&offsets, row)) };
        let mut rows = kept(range(outer, row / limit));
        let position = (row % limit).checked_sub(if pads_left { limit - rows.len() } else { 0 });
        position.and_then(|position| rows.nth(position)).map_or(0..0, |row| range(&offsets, row))
    };

    match &mut lists.level {
        Level::One { num_dropped, num_padded } => {
            let length = |row| range(&offsets, row).len();
            parallel::fill_indices(num_dropped, ITEM_BYTES, |row| {
                length(row).saturating_sub(limit) as i64
            });
            parallel::fill_indices(num_padded, ITEM_BYTES, |row| {
                limit.saturating_sub(length(row)) as i64
            });
        }
        Level::Two { outer } => {
            parallel::fill_indices(outer, ITEM_BYTES, |index| (index * limit) as i64)
        }
    }
    let mut lengths =
        Tensor::empty(&[lists.offsets.numel() - 1], lists.offsets.dtype(), Device::Cpu)?;
    parallel::fill_indices(&mut lengths, ITEM_BYTES, |row| values_of(row).len() as i64);
    lists.offsets = scan::offsets(&lengths)?;

    let mut values = column.allocate_values(lists.offsets.last_index()?)?;
    if !values.is_empty() {
        let source = column.values.contiguous()?;
        let fill = |(): &mut (), found: SegmentPosition, run: &mut [u8]| {
            let (row, position) = found.inside().expect("the offsets cover the values");
            let start = (values_of(row).start + position) * source.dtype().size();
            run.copy_from_slice(&source.bytes()[start..][..run.len()]);
        };
        fill_by_position(&mut values, &lists.offsets.indices()?, || (), fill);
    }
    Ok(values)
}
