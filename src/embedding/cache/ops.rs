//! FBGEMM's ops that choose and move rows. Their callers draw the seeds, and clamp the rows.

#![expect(clippy::too_many_arguments, reason = "FBGEMM's schemas")]

use super::cells::Cells;
use super::moves::{Directory, PartTensors};
use super::tags::Tags;
use super::usage::{Usage, stats_of};
use super::{Cache, Survey};
use crate::common::check;
use crate::error::Result;
use crate::torch::{InPlace, Op, Tensor, op};

pub const FIND_UNCACHED: Op = op!(
    "lru_cache_find_uncached(Tensor unique_indices, Tensor unique_indices_length, int max_indices, \
     Tensor lxu_cache_state, int time_stamp, Tensor(a!) lru_state) -> (Tensor, Tensor)",
    find_uncached,
);

/// Returns sets and rows: first the misses by set, and then all else with the number of sets.
pub fn find_uncached(
    rows: &Tensor,
    num_rows: &Tensor,
    invalid_row: i64,
    state: &Tensor,
    stamp: i64,
    stamps: &InPlace,
) -> Result<(Tensor, Tensor)> {
    let device = rows.device();
    check::indices("unique_indices", rows, device)?;
    check::indices("unique_indices_length", num_rows, device)?;
    check::sizes("unique_indices_length", num_rows, &[1])?;
    let tags = &Tags::new(state, device)?;
    let stamps = Cells::of_ways("lru_state", stamps, tags.num_sets(), device)?;
    let usage = &Usage { stamps, stamp, ..Usage::default() };
    Survey { rows, num_rows, multiplicities: None, invalid_row, tags, usage }.sorted_by_set()
}

pub const LRU_POPULATE: Op = op!(
    "_lru_cache_populate(Tensor(a!) weights, Tensor cache_hash_size_cumsum, \
     Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, \
     Tensor(b!) lxu_cache_state, Tensor(c!) lxu_cache_weights, Tensor? seed, \
     Tensor linear_cache_indices, SymInt time_stamp, Tensor(d!) lru_state, \
     Tensor(e!)? uvm_cache_stats, Tensor(f!)? lxu_cache_locking_counter) -> ()",
    lru_populate,
);

pub const LFU_POPULATE: Op = op!(
    "_lfu_cache_populate(Tensor(a!) weights, Tensor cache_hash_size_cumsum, \
     Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, \
     Tensor(b!) lxu_cache_state, Tensor(c!) lxu_cache_weights, Tensor? seed, \
     Tensor linear_cache_indices, Tensor(d!) lfu_state) -> ()",
    lfu_populate,
);

pub const FLUSH: Op = op!(
    "_lxu_cache_flush(Tensor(a!) weights, Tensor cache_hash_size_cumsum, \
     Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, \
     Tensor(b!) lxu_cache_state, Tensor(c!) lxu_cache_weights, Tensor? seed) -> ()",
    flush,
);

pub fn lru_populate(
    tables: &InPlace,
    first_rows: &Tensor,
    features: &Tensor,
    starts: &Tensor,
    dim_offsets: &Tensor,
    state: &InPlace,
    cached: &InPlace,
    seed: Option<&Tensor>,
    rows: &Tensor,
    stamp: i64,
    stamps: &InPlace,
    stats: Option<&InPlace>,
    locks: Option<&InPlace>,
) -> Result<()> {
    let directory = Directory::new(first_rows, features, dim_offsets, state.device())?;
    let mut cache = Cache::new(directory, [PartTensors { tables, starts, cached }], state, seed)?;
    let (device, num_sets) = (cache.device(), cache.tags.num_sets());
    let locks =
        locks.map(|locks| Cells::of_ways("lxu_cache_locking_counter", locks, num_sets, device));
    cache.usage = Usage {
        stamps: Cells::of_ways("lru_state", stamps, num_sets, device)?,
        locks: locks.transpose()?.unwrap_or_default(),
        stats: stats_of(stats, device)?,
        stamp,
        ..Usage::default()
    };
    cache.populate(rows)
}

pub fn lfu_populate(
    tables: &InPlace,
    first_rows: &Tensor,
    features: &Tensor,
    starts: &Tensor,
    dim_offsets: &Tensor,
    state: &InPlace,
    cached: &InPlace,
    seed: Option<&Tensor>,
    rows: &Tensor,
    counts: &InPlace,
) -> Result<()> {
    let directory = Directory::new(first_rows, features, dim_offsets, state.device())?;
    let mut cache = Cache::new(directory, [PartTensors { tables, starts, cached }], state, seed)?;
    cache.count_in("lfu_state", counts)?;
    cache.populate(rows)
}

pub fn flush(
    tables: &InPlace,
    first_rows: &Tensor,
    features: &Tensor,
    starts: &Tensor,
    dim_offsets: &Tensor,
    state: &InPlace,
    cached: &InPlace,
    seed: Option<&Tensor>,
) -> Result<()> {
    let directory = Directory::new(first_rows, features, dim_offsets, state.device())?;
    Cache::new(directory, [PartTensors { tables, starts, cached }], state, seed)?.write_back()
}
