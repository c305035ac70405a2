//! The row cache's ops on `tch::Tensor`, with what Python's `embedding/_ops/cache.py` does around them.

#![expect(clippy::too_many_arguments, reason = "the functions follow FBGEMM's")]

use tch::Tensor;

use super::seed::seed_for;
use crate::common::check;
use crate::common::divisor::Divisor;
use crate::embedding::cache::{lookup, ops, tags};
use crate::error::{Result, ensure};
use crate::torch::tch::{Input, Output, expose};
use crate::torch::{self, DType, InPlace};

expose! {
    /// Gives each id its *row*: its number among the `H` rows of all cached tables. An id that is
    /// negative, or whose table is not cached, gets `H`.
    ///
    /// `cache_hash_size_cumsum` has the first row of each feature's table or -1, and then `H`.
    /// `b_offsets` has each feature's first bag, if their batch sizes differ.
    fn linearize_cache_indices(
        cache_hash_size_cumsum: &Tensor,
        indices: &Tensor,
        offsets: &Tensor,
        b_offsets: Option<&Tensor>,
        indices_base_offset: i64,
    ) -> Tensor = lookup::linearize(
        cache_hash_size_cumsum, indices, offsets, b_offsets, -1, indices_base_offset,
    );

    /// The set of the row `h_in`.
    fn lxu_cache_slot(h_in: i64, num_sets: i64) -> i64 = {
        ensure!(num_sets > 0, "num_sets must be positive, got {num_sets}");
        Ok(tags::set_of(h_in, Divisor::new(num_sets as u64)) as i64)
    };

    /// Stamps the hits with `time_stamp`, and gives each set's misses its oldest ways that lack
    /// that stamp. The rows that were there go back to `weights`.
    ///
    /// `cache_index_table_map` has a feature of each row's table, and `lxu_cache_state [C, 32]` the
    /// row in each way, or -1. With a locking counter, each way that is used gains a lock, and no
    /// locked way is given up. Stochastic rounding draws its seed from libtorch's generator.
    fn lru_cache_populate(
        weights: &mut Tensor,
        cache_hash_size_cumsum: &Tensor,
        cache_index_table_map: &Tensor,
        weights_offsets: &Tensor,
        dim_offsets: &Tensor,
        linear_cache_indices: &Tensor,
        lxu_cache_state: &mut Tensor,
        lxu_cache_weights: &mut Tensor,
        time_stamp: i64,
        lru_state: &mut Tensor,
        stochastic_rounding: bool,
        uvm_cache_stats: Option<&mut Tensor>,
        lxu_cache_locking_counter: Option<&mut Tensor>,
    ) -> () = {
        let rows = clamped(linear_cache_indices, cache_index_table_map.numel())?;
        let seed = seed_for(weights, lxu_cache_weights.dtype(), stochastic_rounding)?;
        ops::lru_populate(
            weights, cache_hash_size_cumsum, cache_index_table_map, weights_offsets, dim_offsets,
            lxu_cache_state, lxu_cache_weights, seed.as_ref(), &rows, time_stamp, lru_state,
            uvm_cache_stats, lxu_cache_locking_counter,
        )
    };

    /// Does what [`lru_cache_populate`] does, but counts the rows in `lfu_state [H + 1]`. A set's commonest
    /// misses get the ways of its rarest rows, unless those are commoner.
    fn lfu_cache_populate(
        weights: &mut Tensor,
        cache_hash_size_cumsum: &Tensor,
        cache_index_table_map: &Tensor,
        weights_offsets: &Tensor,
        dim_offsets: &Tensor,
        linear_cache_indices: &Tensor,
        lxu_cache_state: &mut Tensor,
        lxu_cache_weights: &mut Tensor,
        lfu_state: &mut Tensor,
        stochastic_rounding: bool,
    ) -> () = {
        let rows = clamped(linear_cache_indices, cache_index_table_map.numel())?;
        let seed = seed_for(weights, lxu_cache_weights.dtype(), stochastic_rounding)?;
        ops::lfu_populate(
            weights, cache_hash_size_cumsum, cache_index_table_map, weights_offsets, dim_offsets,
            lxu_cache_state, lxu_cache_weights, seed.as_ref(), &rows, lfu_state,
        )
    };

    /// Writes every cached row back to `weights`, and leaves it cached.
    fn lxu_cache_flush(
        weights: &mut Tensor,
        cache_hash_size_cumsum: &Tensor,
        cache_index_table_map: &Tensor,
        weights_offsets: &Tensor,
        dim_offsets: &Tensor,
        lxu_cache_state: &mut Tensor,
        lxu_cache_weights: &mut Tensor,
        stochastic_rounding: bool,
    ) -> () = {
        let seed = seed_for(weights, lxu_cache_weights.dtype(), stochastic_rounding)?;
        ops::flush(
            weights, cache_hash_size_cumsum, cache_index_table_map, weights_offsets, dim_offsets,
            lxu_cache_state, lxu_cache_weights, seed.as_ref(),
        )
    };

    /// Each row's location, `32 * set + way`, as int32. It is -1 for a miss, for `invalid_index`,
    /// and from `num_uniq_cache_indices` on.
    fn lxu_cache_lookup(
        linear_cache_indices: &Tensor,
        lxu_cache_state: &Tensor,
        invalid_index: i64,
        uvm_cache_stats: Option<&mut Tensor>,
        num_uniq_cache_indices: Option<&Tensor>,
    ) -> Tensor = {
        let (rows, num_rows) = (linear_cache_indices, num_uniq_cache_indices);
        let mut locations = torch::Tensor::empty(rows.sizes(), DType::I32, rows.device())?.into_tch();
        if num_rows.is_some() {
            let _ = locations.f_fill_(i64::from(tags::CACHE_MISS))?;
        }
        let output = (&mut locations).own("locations")?;
        look_up(rows, lxu_cache_state, invalid_index, uvm_cache_stats, num_rows, &output)?;
        Ok(locations)
    };

    /// Writes the results of [`lxu_cache_lookup`] into `locations`, whose entries from `num_uniq_cache_indices` on stay
    /// as they were.
    fn lxu_cache_lookup_out(
        linear_cache_indices: &Tensor,
        lxu_cache_state: &Tensor,
        invalid_index: i64,
        uvm_cache_stats: Option<&mut Tensor>,
        num_uniq_cache_indices: Option<&Tensor>,
        locations: &mut Tensor,
    ) -> () = look_up(
        linear_cache_indices, lxu_cache_state, invalid_index, uvm_cache_stats,
        num_uniq_cache_indices, locations,
    );

    /// Takes one lock off each distinct location.
    fn lxu_cache_locking_counter_decrement(
        lxu_cache_locking_counter: &mut Tensor, lxu_cache_locations: &Tensor,
    ) -> () = lookup::unlock(lxu_cache_locking_counter, lxu_cache_locations);

    /// Stamps the hits in `lru_state`. Returns sets and ids: first the misses by set, and then all
    /// else with the number of sets.
    fn lru_cache_find_uncached(
        unique_indices: &Tensor,
        unique_indices_length: &Tensor,
        max_indices: i64,
        lxu_cache_state: &Tensor,
        time_stamp: i64,
        lru_state: &mut Tensor,
    ) -> (Tensor, Tensor) = ops::find_uncached(
        unique_indices, unique_indices_length, max_indices, lxu_cache_state, time_stamp, lru_state,
    );
}

fn look_up(
    rows: &torch::Tensor,
    state: &torch::Tensor,
    invalid_row: i64,
    stats: Option<&InPlace>,
    num_rows: Option<&torch::Tensor>,
    locations: &InPlace,
) -> Result<()> {
    ensure!(
        stats.is_none() || num_rows.is_none(),
        "uvm_cache_stats cannot go with num_uniq_cache_indices"
    );
    lookup::look_up(rows, state, invalid_row, stats, num_rows, locations)
}

/// The sort reads only the bits that a valid row has, and would mix others up with those.
fn clamped(rows: &torch::Tensor, num_rows: usize) -> Result<torch::Tensor> {
    check::dtype("linear_cache_indices", rows, DType::INDICES)?;
    let largest = if rows.dtype() == DType::I32 { i32::MAX.into() } else { i64::MAX };
    rows.copy_as(rows.dtype())?.into_tch().f_clamp_(-1, largest.min(num_rows as i64))?.own("rows")
}
