//! Threads take whole rows to find their distinct ids, and then equal parts of the pairs.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Pairs, Side};
use crate::common::by_position::fill_by_position;
use crate::common::number::Wide;
use crate::common::offsets::SegmentPosition;
use crate::common::scan;
use crate::error::Result;
use crate::features::cpu::ITEM_BYTES;
use crate::features::hash::murmur;
use crate::list;
use crate::torch::{DType, Device, Tensor, parallel};

#[derive(Clone, Copy)]
struct Entry {
    id: i64,
    position: usize,
    weight: f64,
}

pub fn cross(sides: [Side; 2], num_rows: usize) -> Result<Pairs> {
    let [mut x_entries, mut y_entries] = [entries_of(sides[0])?, entries_of(sides[1])?];
    let xs = distinct(&mut x_entries, &sides[0].offsets.indices()?[..=num_rows])?;
    let ys = distinct(&mut y_entries, &sides[1].offsets.indices()?[..=num_rows])?;
    let mut counts = Tensor::empty(&[num_rows], DType::I64, Device::Cpu)?;
    parallel::fill_indices(&mut counts, ITEM_BYTES, |row| (xs[row].len() * ys[row].len()) as i64);
    let mut pairs = Pairs::allocate(scan::offsets(&counts)?, sides[0])?;
    if pairs.ids.is_empty() {
        return Ok(pairs);
    }

    let pairs_from = |found: SegmentPosition| {
        let (row, position) = found.inside().expect("the offsets cover the pairs");
        let (xs, ys) = (&*xs[row], &*ys[row]);
        let all =
            xs[position / ys.len()..].iter().flat_map(move |x| ys.iter().map(move |y| (x, y)));
        all.skip(position % ys.len())
    };
    let (offsets, dtype) = (pairs.offsets.elements(), pairs.weights.dtype());
    fill_by_position(
        &mut pairs.ids,
        offsets,
        || (),
        |(), found, run| {
            for (id, (x, y)) in cast_slice_mut::<_, u64>(run).iter_mut().zip(pairs_from(found)) {
                *id = murmur(cast_slice(&[x.id.to_le(), y.id.to_le()]));
            }
        },
    );
    fill_by_position(
        &mut pairs.weights,
        offsets,
        || (),
        |(), found, run| {
            for (weight, (x, y)) in run.chunks_exact_mut(dtype.size()).zip(pairs_from(found)) {
                f64::narrow(&[x.weight * y.weight], dtype, weight);
            }
        },
    );
    Ok(pairs)
}

fn entries_of(side: Side) -> Result<Vec<Entry>> {
    let (ids, weights) = (side.ids.indices()?, side.weights.contiguous_as(DType::F64)?);
    let both = ids.iter().zip(weights.elements()).enumerate();
    list::of(both.map(|(position, (&id, &weight))| Entry { id, position, weight }))
}

/// Returns each row's first copies of its ids, in ascending order.
fn distinct<'a>(entries: &'a mut [Entry], offsets: &[i64]) -> Result<Vec<&'a mut [Entry]>> {
    let mut rest = &mut entries[offsets[0] as usize..];
    let next_row =
        |ends: &[i64]| rest.split_off_mut(..(ends[1] - ends[0]) as usize).expect("it fits");
    let mut rows = list::of(offsets.windows(2).map(next_row))?;
    let task_len = parallel::task_len(rows.len(), 8 * size_of::<Entry>());
    parallel::for_each(rows.chunks_mut(task_len), |rows| {
        for row in rows {
            row.sort_unstable_by_key(|entry| (entry.id, entry.position));
            let mut count = 0;
            for index in 0..row.len() {
                if count == 0 || row[index].id != row[count - 1].id {
                    row[count] = row[index];
                    count += 1;
                }
            }
            *row = row.split_off_mut(..count).expect("it fits");
        }
    });
    Ok(rows)
}
