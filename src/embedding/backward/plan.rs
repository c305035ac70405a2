//! Shapes the grids of an update.
//!
//! `csrc/embedding/backward/sums.cuh` and `tile.cuh` explain the terms. A plan fixes the order of
//! the additions, so it ignores the GPU's facts.

use super::step::Step;
use crate::cuda::{self, WARP_SIZE};
use crate::embedding::batch::EntryList;
use crate::embedding::tables::{COLUMNS_PER_MEMBER, Format};

cuda::declarations!("embedding/backward/gradient.cuh");
cuda::declarations!("embedding/backward/sums.cuh");

const FAN_IN: usize = 1 << FAN_IN_SHIFT;

pub struct UpdatePlan {
    pub num_threads: usize,
    pub tile_size: usize,
    pub chunk_shift: u32,
    pub crew_shift: u32,
    pub num_levels: u32,
}

fn team_size(dim: usize) -> usize {
    dim.div_ceil(COLUMNS_PER_MEMBER).next_power_of_two()
}

impl UpdatePlan {
    /// Takes fewer than 2^31 entries. The constants were chosen on an H200.
    pub fn new(num_entries: usize, mean_dim: usize, max_dim: usize) -> Self {
        const MIN_THREADS: usize = 128;
        /// Teams that span warps keep in step, so they gain nothing from a longer tile.
        const MAX_TILE_OF_WIDE_ROWS: usize = 16;
        /// A crew adds this many sooner than another launch would.
        const FEW: usize = 512;
        /// With fewer threads, the chunks take as long as one team's chain of waits for memory.
        const ENOUGH_THREADS: usize = 1 << 19;
        const MAX_CREW_SHIFT: u32 = 3;

        let (mean_team, num_threads) = (team_size(mean_dim), team_size(max_dim).max(MIN_THREADS));
        // Long tiles spread a block's set-up, and short ones let the last blocks end together. The
        // sum of both costs is least at a size in proportion to this root.
        let balanced = (6 * num_entries / (mean_dim + max_dim)).isqrt();
        let max_tile_size =
            if mean_team > WARP_SIZE { MAX_TILE_OF_WIDE_ROWS } else { MAX_TILE_SIZE };
        let num_teams = (num_threads / mean_team).min(WARP_SIZE);
        let tile_size = balanced.max(1).next_multiple_of(num_teams).min(max_tile_size);

        // Larger chunks of wide rows keep the sums to 32 bytes per entry, up to a width of 2048.
        let chunk_shift = team_size(max_dim).clamp(FAN_IN, 256).ilog2();
        let (mut num_levels, mut num_items) = (0, num_entries);
        while num_items > FEW {
            num_items >>= if num_levels == 0 { chunk_shift } else { FAN_IN_SHIFT };
            num_levels += 1;
        }
        let threads_without_crews = (num_entries >> chunk_shift).max(1) * mean_team;
        let crew_size = (ENOUGH_THREADS / threads_without_crews).max((1 << chunk_shift) / FAN_IN);
        let crew_shift = crew_size.ilog2().min(MAX_CREW_SHIFT);
        Self { num_threads, tile_size, chunk_shift, crew_shift, num_levels }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::embedding::tables::MAX_DIM;

    #[test]
    fn every_plan_fits_the_kernels() {
        for num_entries in [1, 512, 513, 10_000, 1 << 20, (1 << 31) - 1] {
            for (mean_dim, max_dim) in [(1, 1), (8, 9), (128, 128), (4, 1000), (MAX_DIM, MAX_DIM)] {
                let UpdatePlan { num_threads, tile_size, chunk_shift, crew_shift, num_levels } =
                    UpdatePlan::new(num_entries, mean_dim, max_dim);
                assert!(num_threads * COLUMNS_PER_MEMBER >= max_dim && num_threads <= 1024);
                assert!((1..=MAX_TILE_SIZE).contains(&tile_size));
                assert!(crew_shift + 2 <= chunk_shift, "each team adds a chunk's entries in fours");
                let mut chunk_sizes = (0..num_levels).map(|level| FAN_IN.pow(level) << chunk_shift);
                assert!(chunk_sizes.all(|size| size <= num_entries));
            }
        }
    }
}
