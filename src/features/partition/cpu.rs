//! The steps of `csrc/features/partition.cu`.

use super::{NUM_SLICES, Partition, SLICE_BITS, Sorted};
use crate::features::cpu::ITEM_BYTES;
use crate::torch::{Tensor, parallel};

pub fn keys(ids: &[i64], keys: &mut Tensor) {
    parallel::fill_indices(keys, ITEM_BYTES, |at| ids[at].rotate_right(SLICE_BITS) ^ i64::MIN);
}

fn id_of(key: i64) -> i64 {
    (key ^ i64::MIN).rotate_left(SLICE_BITS)
}

pub fn heads(keys: &[i64], is_head: &mut Tensor) {
    parallel::fill_indices(is_head, ITEM_BYTES, |at| (at == 0 || keys[at] != keys[at - 1]).into());
}

pub fn partition(sorted: &Sorted, Partition { unique, counts, reverse }: &mut Partition) {
    let (unique, reverse) = (unique.elements_mut::<i64>(), reverse.elements_mut::<i32>());
    let entries = sorted.keys.elements().iter().zip(sorted.positions.elements::<i32>());
    for ((&key, &position), heads) in entries.zip(&sorted.heads_before.elements::<i32>()[1..]) {
        reverse[position as usize] = heads - 1;
        unique[*heads as usize - 1] = id_of(key);
    }
    let num_parts = counts.numel();
    let before = |part: usize| {
        let first_slice = part * (NUM_SLICES / num_parts) + part.min(NUM_SLICES % num_parts);
        unique.partition_point(|&id| id as usize % NUM_SLICES < first_slice) as i64
    };
    parallel::fill_indices(counts, ITEM_BYTES, |part| before(part + 1) - before(part));
}
