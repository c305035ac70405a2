//! Threads take whole rows of the output. Sums are added in float64, and rounded once.

use std::ops::Div;

use super::{Entries, Tiles};
use crate::common::by_position::fill_by_position;
use crate::common::number::{BLOCK_LEN, Wide, blocks};
use crate::common::offsets::SegmentPosition;
use crate::error::Result;
use crate::jagged::rows::HostMatrix;
use crate::torch::{DType, Element, Tensor, parallel};

const ITEM_BYTES: usize = 16;

pub fn sum(
    entries: &Entries,
    order: Option<&Tensor>,
    offsets: &Tensor,
    take_mean: bool,
    sums: &mut Tensor,
) -> Result<()> {
    let table = entries.table.with_dense_rows()?;
    let (dtype, num_rows, table) = (table.dtype(), table.sizes()[0], HostMatrix::of(&table));
    let weights = entries.weights.map(|it| it.contiguous_as(DType::F64)).transpose()?;
    let weights = weights.as_deref().map(Tensor::elements::<f64>);
    let [order, picks, mean_offsets] = [order, entries.picks, entries.mean_offsets]
        .map(|list| list.map(Tensor::indices).transpose());
    let (order, picks, mean_offsets, offsets) = (order?, picks?, mean_offsets?, offsets.indices()?);
    let through =
        |list: Option<&[i64]>, index: usize| list.map_or(index, |list| list[index] as usize);
    let term = |position| {
        let entry = through(order.as_deref(), position);
        let row = Some(through(picks.as_deref(), entry)).filter(|&row| row < num_rows)?;
        let length = mean_offsets.as_ref().map_or(1, |offsets| offsets[row + 1] - offsets[row]);
        Some((row, weights.map_or(1.0, |weights| weights[entry]) / length as f64))
    };

    let (num_segments, row_bytes) = (sums.sizes()[0], sums.sizes()[1] * dtype.size());
    let work = (entries.count / num_segments + 1).saturating_mul(row_bytes);
    let task_len = parallel::task_len(num_segments, work);
    let tasks = sums.bytes_mut().chunks_mut(task_len * row_bytes).enumerate();
    parallel::for_each(tasks, |(task, rows)| {
        let [mut totals, mut buffer] = [[0.0; BLOCK_LEN]; 2];
        for (segment, row) in (task * task_len..).zip(rows.chunks_mut(row_bytes)) {
            let positions = offsets[segment] as usize..offsets[segment + 1] as usize;
            for (columns, block) in blocks(row, dtype) {
                let totals = &mut totals[..columns.len()];
                totals.fill(0.0);
                for (row, weight) in positions.clone().filter_map(term) {
                    let values = table.part(row, columns.clone(), &mut buffer);
                    totals.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
                }
                if take_mean && !positions.is_empty() {
                    totals.iter_mut().for_each(|sum| *sum /= positions.len() as f64);
                }
                f64::narrow(totals, dtype, block);
            }
        }
    });
    Ok(())
}

pub fn target_keys(targets: &[i64], num_rows: usize, keys: &mut Tensor) {
    parallel::fill_indices(keys, ITEM_BYTES, |entry| num_rows.min(targets[entry] as usize) as i64);
}

pub fn shares<T: Element + PartialEq + Div<Output = T>>(
    weights: &Tensor,
    sums: &Tensor,
    targets: &Tensor,
    shares: &mut Tensor,
) -> Result<()> {
    let (weights, sums, targets) =
        (weights.elements::<T>(), sums.elements::<T>(), targets.indices()?);
    parallel::fill(shares.elements_mut(), ITEM_BYTES, |entry| {
        let sum = sums.get(targets[entry] as usize).filter(|&&sum| sum != T::zeroed());
        sum.map_or(T::zeroed(), |&sum| weights[entry] / sum)
    });
    Ok(())
}

pub fn segment_ids(offsets: &[i64], ids: &mut Tensor) {
    let size = ids.dtype().size();
    let fill = |(): &mut (), found: SegmentPosition, run: &mut [u8]| {
        let id = found.segment.map_or(-1, |segment| segment as i64);
        match size {
            4 => bytemuck::cast_slice_mut(run).fill(id as i32),
            _ => bytemuck::cast_slice_mut(run).fill(id),
        }
    };
    fill_by_position(ids, offsets, || (), fill);
}

pub fn tile_picks(tiles: &Tiles, picks: &mut Tensor) -> Result<()> {
    let (indices, offsets) = (tiles.indices.indices()?, tiles.offsets.indices()?);
    let features = tiles.features.indices()?;
    let features = features.as_chunks::<3>().0;
    let pick_of = |row: i64| {
        let feature =
            features.partition_point(|&[_, first_row, _]| first_row <= row).checked_sub(1)?;
        let ([first_segment, first_row, _], [_, _, length]) =
            (features[feature], *features.get(feature + 1)?);
        let (in_feature, length) = (row.abs_diff(first_row) as usize, length.max(1) as usize);
        let segment = (first_segment as usize).checked_add(in_feature / length)?;
        let &[first, end, ..] = offsets.get(segment..)? else { return None };
        let kept = &indices[first as usize..end as usize];
        let pads_left = tiles.pads_left.as_ref().is_some_and(|sides| sides.bytes()[feature] != 0);
        let lead = if pads_left { length.saturating_sub(kept.len()) } else { 0 };
        kept.get((in_feature % length).checked_sub(lead)?).copied()
    };
    parallel::fill_indices(picks, 4 * ITEM_BYTES, |row| pick_of(row as i64).unwrap_or(-1));
    Ok(())
}
