//! Shapes the grid of a pooled lookup from the sizes that the host can see.
//!
//! `csrc/embedding/lookup/pooled.cu` explains the terms. No plan changes a result.

use std::iter::successors;
use std::sync::RwLock;

use crate::common::divisor::Divisor;
use crate::common::layout::MAX_ACCESS_BYTES;
use crate::cuda::{self, Facts, Indices};
use crate::embedding::batch::VariableBatch;
use crate::error::{Result, ensure};

cuda::declarations!("embedding/lookup/assignment.cuh");

/// The fitted numbers of a plan. Lengths count ids.
pub struct Tuning {
    /// From this length on, a lookup is deep, and from the second if it has weights or a cache.
    deep_lengths: (usize, usize),
    /// A plain lookup is shallow below this length, up to this size of a row.
    shallow: (usize, usize),
    /// Rows are cut into tiles of this size, and of half that from this length on.
    tiles: (usize, usize),
    /// A thread has at most this many bags, one after the other, with this many rows in all.
    per_thread: (usize, usize),
    /// Blocks get fewer bags until an H100 has this many, or that many if a thread has several.
    enough_blocks: (usize, usize),
    /// From this length on, rows up to this size get a single wave of blocks.
    one_wave: (usize, usize),
    /// Such a block has at most this many ids.
    max_ids_in_one_wave: usize,
    /// The features of a batch with fewer ids are not worth weighing.
    min_ids_to_weigh: usize,
    /// A feature is busy if it costs this many times what the mean sizes would.
    busy_factor: f32,
}

impl Tuning {
    /// `benches/tuner.py` has timed the plans that these were chosen from.
    pub const H200: Self = Self {
        deep_lengths: (32, 24),
        shallow: (3, 128),
        tiles: (2048, 16),
        per_thread: (8, 128),
        enough_blocks: (512, 640),
        one_wave: (40, 512),
        max_ids_in_one_wave: 8192,
        min_ids_to_weigh: 1 << 14,
        busy_factor: 1.5,
    };
}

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

pub struct Plan {
    /// A block has this many while no feature is busy.
    pub bags_per_block: usize,
    pub num_extra_blocks: usize,
    pub max_even_cost: f32,
    /// These are enough whether a feature is busy or not.
    pub blocks_per_tile: usize,
    pub tiles_shift: u32,
    pub depth: Depth,
}

/// The choices that a tuner makes in the planner's place.
#[derive(Clone, Copy, Default)]
pub struct Forced {
    pub bags_per_block: Option<usize>,
    pub tiles_shift: Option<u32>,
    pub depth: Option<Depth>,
}

static FORCED: RwLock<Option<Forced>> = RwLock::new(None);

/// Makes these choices for every later pooled lookup of the process.
pub fn force(forced: Forced) -> Result<()> {
    ensure!(
        forced.bags_per_block.is_none_or(|bags| (1..=MAX_BAGS_PER_BLOCK).contains(&bags))
            && forced.tiles_shift.is_none_or(|shift| shift <= 8),
        "a plan has 1 to {MAX_BAGS_PER_BLOCK} bags per block, and at most 2^8 tiles"
    );
    *FORCED.write().expect("no holder panics") = Some(forced);
    Ok(())
}

pub fn forced() -> Forced {
    FORCED.read().expect("no holder panics").unwrap_or_default()
}

impl Workload {
    pub fn plan(self, tuning: &Tuning, gpu: Facts, forced: Forced) -> Plan {
        let row_bytes = self.total_dim.div_ceil(self.num_features) * self.element_bytes;
        // Narrower tiles keep more of a table's popular rows in the cache, for more reads of ids.
        let (tile_bytes, long_length) = tuning.tiles;
        let num_tiles = row_bytes.div_ceil(tile_bytes >> u32::from(self.length() >= long_length));
        let tiles_shift = forced.tiles_shift.unwrap_or(num_tiles.next_power_of_two().ilog2());
        let (bags, depth) = self.block(row_bytes >> tiles_shift, tiles_shift, tuning, gpu);
        let bags_per_block = forced.bags_per_block.unwrap_or(bags);

        let even_blocks = match self.num_segments {
            Some(count) => self.num_bags() / bags_per_block + count,
            None => self.num_blocks(bags_per_block),
        };
        let least_blocks = self.num_blocks(MAX_BAGS_PER_BLOCK);
        let weighs = self.num_segments.is_none()
            && self.num_features > 1
            && self.num_ids >= tuning.min_ids_to_weigh;
        // Some blocks follow the cost, even if that makes the grid longer.
        let num_extra_blocks =
            if weighs { (even_blocks - least_blocks).max(even_blocks.div_ceil(4)) } else { 0 };
        Plan {
            bags_per_block,
            num_extra_blocks,
            max_even_cost: tuning.busy_factor * self.cost_of_mean_feature(),
            blocks_per_tile: even_blocks.max(least_blocks + num_extra_blocks),
            tiles_shift,
            depth: forced.depth.unwrap_or(depth),
        }
    }

    /// Returns a block's number of bags, and its depth.
    fn block(
        self,
        tile_bytes: usize,
        tiles_shift: u32,
        tuning: &Tuning,
        gpu: Facts,
    ) -> (usize, Depth) {
        let (length, (long, long_if_general)) = (self.length(), tuning.deep_lengths);
        // Many bags spread a block's set-up. With fewer, its threads take narrower vectors.
        let side_by_side =
            (POOLED_THREADS * MAX_ACCESS_BYTES / tile_bytes.max(MAX_ACCESS_BYTES)).max(1);
        let ((max_rounds, max_rows), (narrow_length, narrow_bytes)) =
            (tuning.per_thread, tuning.one_wave);
        let most_bags = |are_few_enough: &dyn Fn(usize) -> bool| {
            let counts = successors(Some(max_rounds * side_by_side), |bags| Some(bags / 2));
            let mut counts = counts.map(|bags| bags.min(MAX_BAGS_PER_BLOCK));
            counts.find(|&bags| bags == 1 || are_few_enough(bags)).unwrap_or(1)
        };

        // A bag of narrow rows has few threads, so it takes as long as their chain of waits for
        // memory. A deep kernel shortens the chain, and in one wave it comes only once.
        if length >= narrow_length && tile_bytes <= narrow_bytes {
            let per_feature = (DEEP_BLOCKS_PER_SM * gpu.multiprocessors / self.num_features).max(1);
            let max_bags = most_bags(&|bags| bags * length <= tuning.max_ids_in_one_wave);
            let bags = self.batch_size.div_ceil(per_feature).min(max_bags);
            return (bags, if self.is_general { Depth::Deep } else { Depth::Deepest });
        }

        let bags = most_bags(&|bags| {
            let (num_blocks, (few, more)) =
                (self.num_blocks(bags) << tiles_shift, tuning.enough_blocks);
            let can_be_staged = bags * length <= POOLED_THREADS * USUAL_STAGED_PER_THREAD;
            if bags > side_by_side {
                can_be_staged
                    && bags * length <= max_rows * side_by_side
                    && num_blocks >= gpu.scale(more)
            } else {
                // With any fewer, the narrowest vectors would leave threads idle.
                let is_least = length < long && 3 * bags < side_by_side;
                is_least || can_be_staged && num_blocks >= gpu.scale(few)
            }
        });
        let (shallow_length, shallow_bytes) = tuning.shallow;
        let depth = match self.is_general {
            true if length >= long_if_general => Depth::Deep,
            true => Depth::Shallow,
            false if length >= long => Depth::Deep,
            false if length < shallow_length && tile_bytes <= shallow_bytes => Depth::Shallow,
            false => Depth::Medium,
        };
        (bags, depth)
    }

    fn num_bags(self) -> usize {
        self.num_features * self.batch_size
    }

    fn num_blocks(self, bags_per_block: usize) -> usize {
        self.num_features * self.batch_size.div_ceil(bags_per_block)
    }

    /// The mean length of a bag, rounded, and capped far above every threshold.
    fn length(self) -> usize {
        ((self.num_ids + self.num_bags() / 2) / self.num_bags()).min(1 << 20)
    }

    fn cost_of_mean_feature(self) -> f32 {
        let mean = |total: usize| total as f32 / self.num_features as f32;
        mean(self.num_ids + ROWS_PER_BAG * self.num_bags())
            * (mean(self.total_dim) + COLUMNS_PER_ROW as f32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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

    fn plan_of(workload: Workload) -> Plan {
        workload.plan(&Tuning::H200, Facts::H100, Forced::default())
    }

    /// The kernel's memory safety rests on this, on any GPU and under a forced plan too.
    fn assert_covers_the_batch(workload: Workload) {
        let Workload { num_features, batch_size, .. } = workload;
        for (multiprocessors, bags_per_block) in
            [(132, None), (1, None), (200, Some(1)), (132, Some(256))]
        {
            let forced = Forced { bags_per_block, ..Forced::default() };
            let plan =
                workload.plan(&Tuning::H200, Facts { multiprocessors, ..Facts::H100 }, forced);
            assert!((1..=MAX_BAGS_PER_BLOCK).contains(&plan.bags_per_block), "{workload:?}");
            let (num_blocks, least) =
                (plan.blocks_per_tile, workload.num_blocks(MAX_BAGS_PER_BLOCK));
            assert!(num_blocks / num_features * plan.bags_per_block >= batch_size, "{workload:?}");
            assert!(least + plan.num_extra_blocks <= num_blocks, "{workload:?}");
        }
    }

    #[test]
    fn every_plan_covers_the_batch() {
        let either = |element_bytes| [(element_bytes, false), (element_bytes, true)];
        for (num_features, batch_size) in [(1, 1), (3, 5), (26, 8191), (700, 257), (1, 1 << 24)] {
            for length in [0, 1, 4, 9, 23, 24, 100, 1000, 1 << 36] {
                for total_dim in [1, 7, 20 * num_features, 128 * num_features, (1 << 31) - 1] {
                    for (element_bytes, is_general) in [1, 2, 4, 8].into_iter().flat_map(either) {
                        let sizes = plain(num_features, batch_size, length, 0);
                        assert_covers_the_batch(Workload {
                            total_dim,
                            element_bytes,
                            is_general,
                            ..sizes
                        });
                    }
                }
            }
        }
    }

    /// The GPU tests of long bags of narrow rows count on this.
    #[test]
    fn long_bags_of_narrow_rows_get_the_deepest_kernel() {
        let shapes = [(4, 300), (20, 4000), (3, 7000), (33, 1500), (64, 4000), (20, 16_501)];
        for (dim, batch_size) in shapes {
            for (length, element_bytes) in [(40, 2), (40, 4), (150, 2)] {
                let workload = Workload { element_bytes, ..plain(2, batch_size, length, dim) };
                assert!(matches!(plan_of(workload).depth, Depth::Deepest), "{workload:?}");
            }
        }
    }

    /// The GPU tests of uneven features count on this.
    #[test]
    fn the_features_of_a_large_batch_are_weighed() {
        for (num_features, batch_size) in [(3, 4100), (10, 1001), (32, 256), (33, 255), (1025, 9)] {
            for (dim, length) in [(4, 9), (20, 5), (128, 9), (600, 5), (128, 60), (8, 200)] {
                let workload = plain(num_features, batch_size, length, dim);
                assert!(plan_of(workload).num_extra_blocks > 0, "{workload:?}");
            }
        }
    }

    #[test]
    fn one_feature_and_a_small_batch_are_not() {
        for workload in [plain(1, 4096, 90, 64), plain(8, 256, 5, 64)] {
            assert_eq!(plan_of(workload).num_extra_blocks, 0, "{workload:?}");
        }
    }
}
