//! Shapes the grid of a pooled lookup from the sizes that the host can see.
//!
//! `csrc/embedding/lookup/pooled.cu` explains the terms. No plan changes a result.

mod tuning;

use std::sync::RwLock;

pub use tuning::Tuning;

use crate::common::divisor::Divisor;
use crate::common::layout::MAX_ACCESS_BYTES;
use crate::cuda::{self, Facts, Indices, WARP_SIZE};
use crate::embedding::batch::VariableBatch;
use crate::error::{Result, ensure};

cuda::declarations!("embedding/lookup/assignment.cuh");

const STAGED_ROWS: usize = POOLED_THREADS * USUAL_STAGED_PER_THREAD;
const MIN_VECTOR_BYTES: usize = 4;

/// The sizes of a pooled lookup whose output is not empty.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub num_features: usize,
    /// For a variable batch, this is the mean.
    pub batch_size: usize,
    pub num_segments: Option<usize>,
    pub num_ids: usize,
    pub total_dim: usize,
    pub element_bytes: usize,
    /// Whether it has weights or a cache, which cost registers and shared memory.
    pub is_general: bool,
}

impl Workload {
    /// How many features each lane of a warp looks at together.
    pub fn group_size(&self) -> usize {
        self.num_features.div_ceil(WARP_SIZE)
    }

    fn num_bags(&self) -> usize {
        self.num_features * self.batch_size
    }

    fn num_blocks(&self, bags_per_block: usize, tiles_shift: u32) -> usize {
        (self.num_features * self.batch_size.div_ceil(bags_per_block)) << tiles_shift
    }
}

pub struct Plan {
    /// A block has this many while no feature is busy.
    pub bags_per_block: usize,
    pub rebalancing: Option<RebalancingPlan>,
    /// These are enough whether the blocks are rebalanced or not.
    pub blocks_per_tile: usize,
    pub tiles_shift: u32,
    pub max_vector_bytes: usize,
    pub depth: Depth,
}

/// A [`Rebalancing`] whose sizes may still be too large for the kernel.
#[derive(Clone, Copy)]
pub struct RebalancingPlan {
    bag_multiple: usize,
    max_even_ids: usize,
    num_blocks: usize,
    min_blocks: usize,
    max_halvings: u32,
    blocks_per_id: f32,
}

impl From<RebalancingPlan> for Rebalancing {
    fn from(plan: RebalancingPlan) -> Self {
        Self {
            bag_multiple: plan.bag_multiple.into(),
            max_even_ids: plan.max_even_ids,
            num_blocks: plan.num_blocks as u32,
            min_blocks: plan.min_blocks as u32,
            max_halvings: plan.max_halvings,
            blocks_per_id: plan.blocks_per_id,
        }
    }
}

/// The choices that a tuner makes in the planner's place.
#[derive(Clone, Copy, Default)]
pub struct Forced {
    pub bags_per_block: Option<usize>,
    pub tiles_shift: Option<u32>,
    pub max_vector_bytes: Option<usize>,
    pub depth: Option<Depth>,
}

static FORCED: RwLock<Option<Forced>> = RwLock::new(None);

/// Makes these choices for every later pooled lookup of the process.
pub fn force(forced: Forced) -> Result<()> {
    let Forced { bags_per_block, tiles_shift, max_vector_bytes, .. } = forced;
    ensure!(
        bags_per_block.is_none_or(|bags| (1..=MAX_BAGS_PER_BLOCK).contains(&bags))
            && tiles_shift.is_none_or(|shift| shift <= 8)
            && max_vector_bytes.is_none_or(|bytes| matches!(bytes, 4 | 8 | 16)),
        "a plan has 1 to {MAX_BAGS_PER_BLOCK} bags per block, at most 2^8 tiles, and vectors of 4, 8 \
         or 16 bytes"
    );
    *FORCED.write().expect("no holder panics") = Some(forced);
    Ok(())
}

pub fn forced() -> Forced {
    FORCED.read().expect("no holder panics").unwrap_or_default()
}

/// The choices from which the rest of a plan follows.
struct Choices {
    bags_per_block: usize,
    tiles_shift: u32,
    max_vector_bytes: usize,
    depth: Depth,
    /// After rebalancing, a feature with bags of the mean length has about this many in a block.
    busy_bags: usize,
    bag_multiple: usize,
    max_halvings: u32,
}

pub struct Planner<'a> {
    work: Workload,
    tuning: &'a Tuning,
    /// The GPU runs about this many blocks at once.
    wave: usize,
    /// The mean length of a bag, rounded, and capped far above every threshold.
    length: usize,
    /// The mean size of a row.
    row_bytes: usize,
}

impl<'a> Planner<'a> {
    pub fn new(work: Workload, tuning: &'a Tuning, gpu: Facts) -> Self {
        let length = ((work.num_ids + work.num_bags() / 2) / work.num_bags()).min(1 << 20);
        let row_bytes = work.total_dim.div_ceil(work.num_features) * work.element_bytes;
        Self { work, tuning, wave: gpu.scale(tuning.wave), length, row_bytes }
    }

    pub fn plan(&self, forced: Forced) -> Plan {
        let (work, narrow) = (self.work, &self.tuning.narrow);
        let is_narrow =
            self.row_bytes <= narrow.max_row_bytes && matches!(work.element_bytes, 2 | 4);
        let choices = match is_narrow && self.length >= narrow.min_length.get(work.is_general) {
            true => self.for_long_bags_of_narrow_rows(),
            false => self.for_any_bags(),
        };
        let bags_per_block = forced.bags_per_block.unwrap_or(choices.bags_per_block);
        let rebalancing = self.rebalancing(&choices);
        let even_blocks = match work.num_segments {
            Some(count) => work.num_bags() / bags_per_block + count,
            None => work.num_blocks(bags_per_block, 0),
        };
        Plan {
            bags_per_block,
            rebalancing,
            blocks_per_tile: even_blocks.max(rebalancing.map_or(0, |plan| plan.num_blocks)),
            tiles_shift: forced.tiles_shift.unwrap_or(choices.tiles_shift),
            max_vector_bytes: forced.max_vector_bytes.unwrap_or(choices.max_vector_bytes),
            depth: forced.depth.unwrap_or(choices.depth),
        }
    }

    /// A bag of narrow rows has few threads, so it takes as long as their chain of waits for memory.
    /// A deep kernel shortens the chain, and the fewer waves there are, the less often it comes.
    fn for_long_bags_of_narrow_rows(&self) -> Choices {
        let (work, tuning) = (self.work, &self.tuning.narrow);
        let (depth, max_bags) = match work.is_general {
            true => (Depth::Deep, tuning.max_general_bags),
            false => {
                let bags = (tuning.plain_ids / self.length).max(tuning.min_plain_bags);
                (Depth::Deepest, 1 << bags.ilog2())
            }
        };
        let bags = work.num_bags().div_ceil(tuning.waves.of(self.wave).max(1)).min(max_bags);

        // Narrower vectors put more of a block's threads to work.
        let max_vector_bytes = match bags * self.row_bytes {
            bytes if bytes <= tuning.max_bytes_for_4 => 4,
            bytes if bytes > tuning.max_bytes_for_8 && work.is_general => 16,
            _ => 8,
        };
        // These vectors are narrow already, so a busy feature's blocks only get fewer bags.
        let has_many_waves = work.num_blocks(bags, 0) > tuning.many_waves * self.wave;
        let busy_bags = if has_many_waves { 2 * bags } else { bags };
        Choices {
            bags_per_block: bags,
            tiles_shift: 0,
            max_vector_bytes,
            depth,
            busy_bags,
            bag_multiple: busy_bags.div_ceil(tuning.busy_divisor),
            max_halvings: 0,
        }
    }

    fn for_any_bags(&self) -> Choices {
        let (cut, tuning) = (&self.tuning.cut, &self.tuning.busy);
        // Narrower tiles keep more of a table's popular rows in the cache, for more reads of ids.
        let max_tile_bytes = cut.max_tile_bytes >> u32::from(self.length >= cut.long_length);
        let tiles_shift = self.row_bytes.div_ceil(max_tile_bytes).next_power_of_two().ilog2();
        let (max_vector_bytes, side_by_side) = self.vectors(self.row_bytes >> tiles_shift);
        let bags = self.bags_per_block(side_by_side, tiles_shift);
        let num_blocks = self.work.num_blocks(bags, tiles_shift);

        // A search delays each block, so a long grid has fewer. A short one has room for more.
        let (long_waves, max_per_thread) = tuning.long_grid;
        let busy_bags = if num_blocks > long_waves * self.wave {
            (2 * bags).min(max_per_thread * side_by_side).min(MAX_BAGS_PER_BLOCK)
        } else if num_blocks < tuning.short_grid.of(self.wave) && bags > side_by_side {
            bags / 2
        } else {
            bags
        };
        Choices {
            bags_per_block: bags,
            tiles_shift,
            max_vector_bytes,
            depth: self.depth(self.row_bytes >> tiles_shift, num_blocks),
            busy_bags,
            bag_multiple: side_by_side,
            max_halvings: tuning.max_halvings,
        }
    }

    /// Returns the widest vector, and how many bags a block's threads are likely to cover at once.
    ///
    /// Narrower vectors make more threads in the grid, and fewer bags side by side in a block. They
    /// are taken while the grid is small or a block's ids are many, until a bag has a whole warp.
    fn vectors(&self, tile_bytes: usize) -> (usize, usize) {
        let (work, length, tuning) = (self.work, self.length, &self.tuning.cut);
        let ((small_grid, small_from), (many_ids, many_from)) =
            (tuning.small_grid, tuning.many_ids);
        let width = if (tile_bytes / work.element_bytes).is_multiple_of(8) { 8 } else { 4 };
        let mut vector_bytes = (width * work.element_bytes).min(MAX_ACCESS_BYTES);
        let mut max_vector_bytes = MAX_ACCESS_BYTES;
        loop {
            let side_by_side = (POOLED_THREADS / tile_bytes.div_ceil(vector_bytes)).max(1);
            let threads = work.num_bags() * self.row_bytes / vector_bytes;
            let is_small =
                length >= small_from && threads < small_grid.of(self.wave) * POOLED_THREADS;
            let has_many_ids =
                length >= many_from && side_by_side * length > many_ids.of(STAGED_ROWS);
            let can_narrow = vector_bytes > MIN_VECTOR_BYTES
                && tile_bytes / vector_bytes <= tuning.max_vectors_to_narrow;
            if !(can_narrow && (is_small || has_many_ids)) {
                return (max_vector_bytes, side_by_side);
            }
            vector_bytes /= 2;
            max_vector_bytes = vector_bytes;
        }
    }

    /// Many bags spread a block's set-up, as long as it can stage their ids and the GPU stays busy.
    fn bags_per_block(&self, side_by_side: usize, tiles_shift: u32) -> usize {
        let (work, length, tuning) = (self.work, self.length, &self.tuning.bags);
        let num_blocks = |bags| work.num_blocks(bags, tiles_shift);
        // A general block loses the most if its ids turn out too many to stage.
        let max_ids = tuning.max_staged.get(work.is_general).of(STAGED_ROWS);
        // A second wave of quick blocks costs more than a first that is not full.
        let (quick_blocks, (slow_waves, slow_after)) =
            (tuning.enough_waves.of(self.wave), tuning.enough_slow_waves);
        let is_slow = work.is_general && length > slow_after;
        let enough_blocks = if is_slow { slow_waves.of(self.wave) } else { quick_blocks + 1 };
        let mut bags = (tuning.per_thread.into_iter())
            .filter(|per_thread| per_thread * length <= tuning.max_rows_per_thread)
            .map(|per_thread| (per_thread * side_by_side).min(MAX_BAGS_PER_BLOCK))
            .find(|&bags| bags * length <= max_ids && num_blocks(bags) >= enough_blocks)
            .unwrap_or(side_by_side);

        // With fewer bags than it has threads for, a block gives the long ones to whole warps.
        while length >= tuning.length_for_warps && bags > 1 && num_blocks(bags) < quick_blocks {
            bags = 1 << (bags - 1).ilog2();
        }
        bags
    }

    fn depth(&self, tile_bytes: usize, num_blocks: usize) -> Depth {
        let (work, length, tuning) = (self.work, self.length, &self.tuning.depth);
        // Registers that no other block is waiting for are free.
        let has_registers_to_spare = (tuning.spare_registers.iter())
            .any(|&(from, waves)| length >= from && num_blocks <= waves.of(self.wave));
        let (wide_tile, many_waves) = tuning.busy_converting;
        let is_busy_converting = work.element_bytes == 2
            && tile_bytes >= wide_tile
            && num_blocks >= many_waves * self.wave;
        let ((deep_length, deep_bytes), (shallow_length, shallow_bytes)) =
            (tuning.deep, tuning.shallow);
        match work.is_general {
            _ if has_registers_to_spare => Depth::Deep,
            true if length >= tuning.deep_general_length => Depth::Deep,
            true => Depth::Shallow,
            false if is_busy_converting => Depth::Medium,
            false if length >= deep_length && tile_bytes >= deep_bytes => Depth::Deep,
            false if length < shallow_length && tile_bytes <= shallow_bytes => Depth::Shallow,
            false => Depth::Medium,
        }
    }

    /// Returns `None` if no feature can be busy.
    fn rebalancing(&self, choices: &Choices) -> Option<RebalancingPlan> {
        let (Workload { num_features, batch_size, num_ids, .. }, tuning) =
            (self.work, &self.tuning.busy);
        let max_even_ids = (num_ids / num_features + batch_size)
            .saturating_mul(tuning.factor * self.work.group_size());
        if self.work.num_segments.is_some() || num_ids <= max_even_ids {
            return None;
        }
        let even = batch_size.div_ceil(choices.busy_bags);
        let for_bags = even * tuning.rows_per_bag / (self.length + tuning.rows_per_bag);
        let min_blocks = for_bags.max(batch_size.div_ceil(MAX_BAGS_PER_BLOCK));
        // Some blocks follow the ids, even if that makes the grid longer.
        let share = tuning.min_share_by_ids;
        let for_ids = num_features * (share * (even - min_blocks)).max(even) / share;
        Some(RebalancingPlan {
            bag_multiple: choices.bag_multiple,
            max_even_ids,
            num_blocks: num_features * min_blocks + for_ids,
            min_blocks,
            max_halvings: choices.max_halvings,
            blocks_per_id: for_ids as f32 / num_ids as f32,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Workload {
        fn plan(self) -> Plan {
            Planner::new(self, &Tuning::H100, Facts::H100).plan(Forced::default())
        }
    }

    /// The kernel's memory safety rests on this, on any GPU and under a forced plan too.
    fn assert_covers_the_batch(workload: Workload) {
        let forced = |bags| Forced { bags_per_block: Some(bags), ..Forced::default() };
        for (multiprocessors, forced) in
            [(132, Forced::default()), (1, Forced::default()), (200, forced(1)), (132, forced(256))]
        {
            let facts = Facts { multiprocessors, ..Facts::H100 };
            assert_covers(workload, Planner::new(workload, &Tuning::H100, facts).plan(forced));
        }
    }

    fn assert_covers(workload: Workload, plan: Plan) {
        let Workload { num_features, batch_size, .. } = workload;
        let num_blocks = plan.blocks_per_tile;
        assert!((1..=MAX_BAGS_PER_BLOCK).contains(&plan.bags_per_block), "{workload:?}");
        assert!(num_blocks / num_features * plan.bags_per_block >= batch_size, "{workload:?}");
        if let Some(busy) = plan.rebalancing {
            assert!((1..=MAX_BAGS_PER_BLOCK).contains(&busy.bag_multiple), "{workload:?}");
            assert!(busy.min_blocks * MAX_BAGS_PER_BLOCK >= batch_size, "{workload:?}");
            let allowed = num_features * busy.min_blocks..=num_blocks;
            assert!(allowed.contains(&busy.num_blocks), "{workload:?}");
        }
    }

    #[test]
    fn every_plan_covers_the_batch() {
        let either = |element_bytes| [(element_bytes, false), (element_bytes, true)];
        for (num_features, batch_size) in [(1, 1), (3, 5), (26, 8191), (700, 257), (1, 1 << 24)] {
            for length in [0, 1, 4, 9, 23, 24, 100, 1000, 1 << 36] {
                for total_dim in [1, 7, 20 * num_features, 128 * num_features, (1 << 31) - 1] {
                    for (element_bytes, is_general) in [1, 2, 4, 8].into_iter().flat_map(either) {
                        assert_covers_the_batch(Workload {
                            num_features,
                            batch_size,
                            num_segments: None,
                            num_ids: length * num_features * batch_size,
                            total_dim,
                            element_bytes,
                            is_general,
                        });
                    }
                }
            }
        }
    }

    fn plain(num_features: usize, batch_size: usize, length: usize, dim: usize) -> Workload {
        Workload {
            num_features,
            batch_size,
            num_segments: None,
            num_ids: num_features * batch_size * length,
            total_dim: num_features * dim,
            element_bytes: 4,
            is_general: false,
        }
    }

    /// The GPU tests of long bags of narrow rows count on this.
    #[test]
    fn long_bags_of_narrow_rows_get_the_deepest_kernel() {
        let shapes = [(4, 300), (20, 4000), (3, 7000), (33, 1500), (64, 4000), (20, 16_501)];
        for (dim, batch_size) in shapes {
            for (length, element_bytes) in [(40, 2), (40, 4), (150, 2)] {
                let workload = Workload { element_bytes, ..plain(2, batch_size, length, dim) };
                assert!(matches!(workload.plan().depth, Depth::Deepest), "{workload:?}");
            }
        }
    }

    /// The GPU tests of uneven features count on this.
    #[test]
    fn features_are_busy_from_twice_the_mean_length_and_two_more() {
        for (num_features, batch_size) in [(3, 4100), (10, 1001), (32, 256), (33, 255), (1025, 9)] {
            for (dim, length) in [(4, 9), (20, 5), (128, 9), (600, 5), (128, 60), (8, 200)] {
                let workload = plain(num_features, batch_size, length, dim);
                let busy = workload.plan().rebalancing.expect("one feature could be busy");
                let bags_of_a_group = workload.group_size() * batch_size;
                assert_eq!(busy.max_even_ids, (2 * length + 2) * bags_of_a_group, "{workload:?}");
            }
        }
    }

    #[test]
    fn no_block_looks_for_a_busy_feature_if_there_can_be_none() {
        for workload in [plain(1, 4096, 90, 64), plain(2, 4096, 90, 64), plain(4, 4096, 1, 64)] {
            assert!(workload.plan().rebalancing.is_none(), "{workload:?}");
        }
    }
}
