//! The steps before and after the sorts, which mirror those in `csrc/sparse/unique.cu`.

use bytemuck::{cast_slice, cast_slice_mut};

use super::cuda::SortEntry;
use super::{SortKeys, UniqueInputs, UniqueOutputs};
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Tensor, parallel};

/// Checks the batch, fills the keys, and returns the union of their bits.
pub fn keys(batch: &UniqueInputs, keys: &mut SortKeys) -> Result<u64> {
    let (first_ids, first_features) = (batch.first_ids.indices()?, batch.first_features.indices()?);
    let (offsets, ids) = (batch.offsets.indices()?, batch.ids.indices()?);
    check_spans("hash_size_offsets", &first_features, first_ids.len() - 1)?;
    check_spans("offsets", &offsets, ids.len())?;

    let values = keys.values.elements_mut::<i64>();
    let entries: &mut [SortEntry] = cast_slice_mut(keys.entries.elements_mut::<i64>());
    let first_position = |feature: i64| offsets[feature as usize * batch.batch_size] as usize;
    for (table, features) in first_features.windows(2).enumerate() {
        for feature in features[0]..features[1] {
            let shift = first_ids[feature as usize].wrapping_sub(first_ids[features[0] as usize]);
            for position in first_position(feature)..first_position(feature + 1) {
                values[position] = ids[position].wrapping_add(shift);
                entries[position] = SortEntry { position: position as i32, table: table as i32 };
            }
        }
    }
    Ok(values.iter().fold(0, |bits, &value| bits | value as u64))
}

fn check_spans(name: &str, offsets: &[i64], end: usize) -> Result<()> {
    let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
    ensure!(
        (first, last) == (0, end as i64),
        "{name} must go from 0 to {end}, got {first} to {last}"
    );
    check::ascending(name, offsets)
}

pub fn heads(keys: &SortKeys, is_head: &mut Tensor) {
    let (values, sorted): (&[i64], &[SortEntry]) =
        (keys.values.elements(), cast_slice(keys.entries.elements::<i64>()));
    let key = |i: usize| (sorted[i].table, values[sorted[i].position as usize]);
    parallel::fill_indices(is_head, 24, |i| (i == 0 || key(i) != key(i - 1)).into());
}

pub fn distinct(
    batch: &UniqueInputs,
    sorted: &Tensor,
    heads_before: &Tensor,
    distinct: &mut UniqueOutputs,
) -> Result<()> {
    let (ids, heads_before) = (batch.ids.indices()?, heads_before.elements::<i64>());
    let mut firsts = Tensor::empty(distinct.ids.sizes(), DType::I32, Device::Cpu)?;
    let (firsts, inverse) = (firsts.elements_mut::<i32>(), distinct.inverse.elements_mut::<i64>());
    let sorted: &[SortEntry] = cast_slice(sorted.elements::<i64>());
    for (entry, &count) in sorted.iter().zip(&heads_before[1..]).rev() {
        inverse[entry.position as usize] = count - 1;
        firsts[count as usize - 1] = entry.position;
    }
    parallel::fill_indices(&mut distinct.ids, 24, |number| ids[firsts[number] as usize]);

    // A table's distinct ids are spread evenly over its bags. The first bags get the remainder.
    let (first_features, offsets) = (batch.first_features.indices()?, batch.offsets.indices()?);
    let first_bag = |feature: i64| feature * batch.batch_size as i64;
    let distinct_before = |bag: i64| heads_before[offsets[bag as usize] as usize];
    let offset_of = |bag: usize| {
        let bag = bag as i64;
        let next_table = first_features.partition_point(|&feature| first_bag(feature) <= bag);
        let Some(&end) = first_features.get(next_table) else { return distinct_before(bag) };
        let (begin, end) = (first_bag(first_features[next_table - 1]), first_bag(end));
        let (count, index) = (distinct_before(end) - distinct_before(begin), bag - begin);
        distinct_before(begin) + index * (count / (end - begin)) + index.min(count % (end - begin))
    };
    parallel::fill_indices(&mut distinct.offsets, 64, offset_of);
    let offsets = distinct.offsets.indices()?;
    parallel::fill_indices(&mut distinct.lengths, 16, |bag| offsets[bag + 1] - offsets[bag]);
    Ok(())
}
