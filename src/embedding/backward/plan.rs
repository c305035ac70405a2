//! Shapes the grid of an update.
//!
//! `csrc/embedding/backward/update.cu` and `sums.cuh` explain the terms.

use super::step::Step;
use crate::cuda::{self, Facts};
use crate::embedding::batch::EntryList;
use crate::embedding::tables::{COLUMNS_PER_MEMBER, Format};

cuda::declarations!("embedding/backward/gradient.cuh");
cuda::declarations!("embedding/backward/sums.cuh");

const FAN_IN: usize = 1 << FAN_IN_SHIFT;

pub struct UpdatePlan {
    pub num_threads: usize,
    pub tile_size: usize,
    pub chunk_shift: u32,
    pub num_levels: u32,
    pub prefetches: bool,
}

impl UpdatePlan {
    /// Takes fewer than 2^31 entries. The constants were chosen on an H100.
    pub fn new(num_entries: usize, max_dim: usize, gpu: Facts) -> Self {
        /// An H100 runs a quarter of these at once, so the last blocks leave no long tail.
        const ENOUGH_THREADS: usize = 1 << 19;
        /// With more, the blocks that run at once span so many tables that their gradients miss the
        /// L2 cache.
        const MAX_ENTRIES_PER_TEAM: usize = 12;
        /// One team adds this many sooner than another launch would.
        const FEW: usize = 256;

        let team_size = max_dim.div_ceil(COLUMNS_PER_MEMBER).next_power_of_two();
        let num_threads = (team_size * 16).clamp(64, 128).max(team_size);
        let num_teams = num_threads / team_size;
        let per_team =
            (num_entries * team_size / gpu.scale(ENOUGH_THREADS)).clamp(1, MAX_ENTRIES_PER_TEAM);
        let tile_size = (num_teams * per_team).min(MAX_TILE_SIZE);

        // Larger chunks of wide rows keep the sums to 32 bytes per entry, up to a width of 2048.
        let chunk_shift = team_size.clamp(FAN_IN, 256).ilog2();
        let (mut num_levels, mut num_items) = (0, num_entries);
        while num_items > FEW {
            num_items >>= if num_levels == 0 { chunk_shift } else { FAN_IN.ilog2() };
            num_levels += 1;
        }
        // A warp of narrow rows has enough of them on their way without.
        let prefetches = team_size > 2;
        Self { num_threads, tile_size, chunk_shift, num_levels, prefetches }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::embedding::tables::MAX_DIM;

    #[test]
    fn every_plan_fits_the_kernel() {
        for num_entries in [1, 256, 257, 10_000, 1 << 20, (1 << 31) - 1] {
            for max_dim in [1, 8, 9, 128, 1000, MAX_DIM] {
                let UpdatePlan { num_threads, tile_size, chunk_shift, num_levels, .. } =
                    UpdatePlan::new(num_entries, max_dim, Facts::H100);
                assert!(num_threads * COLUMNS_PER_MEMBER >= max_dim && num_threads <= 1024);
                assert!((1..=MAX_TILE_SIZE).contains(&tile_size));
                let mut chunk_sizes = (0..num_levels).map(|level| FAN_IN.pow(level) << chunk_shift);
                assert!(chunk_sizes.all(|size| size <= num_entries));
            }
        }
    }
}
