//! What is behind FBGEMM's ops that move rows. Their callers draw the seeds, and clamp the rows.

#![expect(clippy::too_many_arguments, reason = "a schema has no structs")]

use super::Cache;
use super::cells::Cells;
use super::usage::{Stats, Usage};
use crate::error::Result;
use crate::torch::{InPlace, Op, Tensor, op};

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
    let mut cache =
        Cache::new([first_rows, features, dim_offsets], [(tables, starts, cached)], state, seed)?;
    let (device, num_sets) = (cache.device(), cache.tags.num_sets());
    let locks =
        locks.map(|locks| Cells::of_ways("lxu_cache_locking_counter", locks, num_sets, device));
    cache.usage = Usage {
        stamps: Cells::of_ways("lru_state", stamps, num_sets, device)?,
        locks: locks.transpose()?.unwrap_or_default(),
        stats: Stats::of(stats, device)?,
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
    let mut cache =
        Cache::new([first_rows, features, dim_offsets], [(tables, starts, cached)], state, seed)?;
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
    Cache::new([first_rows, features, dim_offsets], [(tables, starts, cached)], state, seed)?
        .write_back()
}
