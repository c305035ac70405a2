//! Shapes the grid of a lookup from the sizes that the host can see.
//!
//! `csrc/embedding/pooled.cu` explains the terms. No plan changes a result. The thresholds were
//! fitted on an H100, to the times of many plans on 600 shapes, the benchmarks' sweep among them.

const THREADS: usize = 128;
const MAX_BAGS_PER_BLOCK: usize = 256;
const STAGED_ROWS: usize = 1024;
const MAX_PIECE_BYTES: usize = 16;
/// About as many as the GPU runs at once, and half as many of the deep kernel.
const WAVE_OF_BLOCKS: usize = 1024;

/// Of a pooled lookup with a non-empty output.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub num_features: usize,
    /// The mean, if there are segments.
    pub batch_size: usize,
    pub num_segments: Option<usize>,
    pub num_ids: usize,
    pub total_dim: usize,
    pub element_bytes: usize,
    /// With weights or a cache, which cost registers and shared memory.
    pub is_general: bool,
}

pub struct Plan {
    pub deal: Deal,
    pub parts_shift: u32,
    pub max_piece_bytes: usize,
    pub depth: Depth,
}

/// How the bags go to the blocks of one part. `csrc/embedding/bags.cuh` has the same fields.
pub struct Deal {
    pub num_blocks: usize,
    pub min_blocks: usize,
    pub bag_multiple: usize,
    pub blocks_per_id: f32,
}

/// The twin of the enum in `csrc/embedding/pooled.cu`.
#[repr(u8)]
pub enum Depth {
    Shallow,
    Medium,
    Deep,
    /// Only for tables of 16- and 32-bit floats that are not general.
    Deepest,
}

impl Workload {
    pub fn plan(&self) -> Plan {
        let in_one_wave = self.in_one_deepest_wave().or_else(|| self.in_one_deep_wave());
        if let Some(plan) = in_one_wave.or_else(|| self.in_many_deep_waves()) {
            return plan;
        }
        let length = self.mean_length();
        // Narrower parts keep more of a table's popular rows in the cache, for more reads of ids.
        let max_part_bytes = if length >= 16 { 1024 } else { 2048 };
        let parts_shift = self.row_bytes().div_ceil(max_part_bytes).next_power_of_two().ilog2();
        let part_bytes = self.row_bytes() >> parts_shift;

        let (piece_bytes, max_piece_bytes) = self.piece_bytes(part_bytes);
        let side_by_side = (THREADS / part_bytes.div_ceil(piece_bytes)).max(1);
        let num_blocks = |bags| (self.num_features * self.batch_size.div_ceil(bags)) << parts_shift;
        let bags = self.bags_per_block(side_by_side, part_bytes, num_blocks);

        // Looking for its bags delays a block, which the shortest bags and the smallest grids do not
        // repay. Longer bags are dealt out so few at a time that no block is left with too much.
        let is_searched = (4..24).contains(&length) && num_blocks(bags) >= WAVE_OF_BLOCKS;
        let deal = if is_searched && self.num_segments.is_none() {
            self.deal_by_ids(bags, side_by_side)
        } else {
            self.deal_evenly(bags)
        };
        Plan { deal, parts_shift, max_piece_bytes, depth: self.depth(part_bytes, num_blocks(bags)) }
    }

    /// Long bags of narrow rows leave most of a block waiting for the longest. If a deep kernel can
    /// hold all bags at once, that wait comes once, and not once for each wave.
    fn bags_in_one_wave(&self) -> usize {
        (self.num_features * self.batch_size).div_ceil(WAVE_OF_BLOCKS / 2)
    }

    fn in_one_deepest_wave(&self) -> Option<Plan> {
        let (bags, row_bytes) = (self.bags_in_one_wave(), self.row_bytes());
        // More for a block would hurt where one feature has most of the ids.
        let fits = bags <= 64 && row_bytes <= 256 && bags * row_bytes <= 4096;
        // Whole warps are faster for still longer bags.
        let is_long = (32..=16 * row_bytes).contains(&self.mean_length());
        (self.has_deepest_kernel() && fits && is_long).then(|| {
            let has_threads_for = |piece_bytes| bags * row_bytes <= THREADS * piece_bytes;
            let is_thin = has_threads_for(4) || row_bytes <= 48 && !has_threads_for(8);
            Plan {
                deal: self.deal_evenly(bags),
                parts_shift: 0,
                max_piece_bytes: if is_thin { 4 } else { 8 },
                depth: Depth::Deepest,
            }
        })
    }

    fn in_one_deep_wave(&self) -> Option<Plan> {
        let bags = self.bags_in_one_wave();
        let narrowest = if self.is_general { 0 } else { 32 };
        let is_narrow = (narrowest..=256).contains(&self.row_bytes());
        (is_narrow && self.mean_length() >= 32 && (9..=16).contains(&bags)).then(|| Plan {
            deal: self.deal_evenly(bags),
            parts_shift: 0,
            max_piece_bytes: (self.row_bytes() / 16).next_power_of_two().clamp(4, 16),
            depth: Depth::Deep,
        })
    }

    /// With more bags than a wave holds, blocks hide each other's waits. Each then does best with
    /// enough bags to keep its threads busy, so that few bags count as long.
    fn in_many_deep_waves(&self) -> Option<Plan> {
        let (length, row_bytes) = (self.mean_length(), self.row_bytes());
        if length < 24 || row_bytes > 128 || self.bags_in_one_wave() <= 64 {
            return None;
        }
        let (bags, max_piece_bytes, depth) = if self.is_general {
            (32, 1 << (row_bytes / 4).clamp(4, 16).ilog2(), Depth::Deep)
        } else if !self.has_deepest_kernel() {
            return None;
        } else if row_bytes <= 32 && length > 256 {
            // Whole warps are faster for these.
            (8, MAX_PIECE_BYTES, Depth::Medium)
        } else {
            let staged = (2 * STAGED_ROWS / length).clamp(16, 64);
            (1 << staged.ilog2(), if row_bytes <= 8 { 4 } else { 8 }, Depth::Deepest)
        };
        Some(Plan { deal: self.deal_evenly(bags), parts_shift: 0, max_piece_bytes, depth })
    }

    fn has_deepest_kernel(&self) -> bool {
        !self.is_general && matches!(self.element_bytes, 2 | 4)
    }

    /// Rounded, and capped far above every threshold.
    fn mean_length(&self) -> usize {
        let num_bags = self.num_features * self.batch_size;
        ((self.num_ids + num_bags / 2) / num_bags).min(1 << 20)
    }

    fn row_bytes(&self) -> usize {
        self.total_dim.div_ceil(self.num_features) * self.element_bytes
    }

    /// Of the pieces that the kernel is likely to take, and of the widest that it may.
    fn piece_bytes(&self, part_bytes: usize) -> (usize, usize) {
        const ENOUGH_THREADS: usize = 100_000;
        let width = if (part_bytes / self.element_bytes).is_multiple_of(8) { 8 } else { 4 };
        let (mut likely, mut widest) =
            ((width * self.element_bytes).min(MAX_PIECE_BYTES), MAX_PIECE_BYTES);
        // With few bags, narrower pieces put more threads to work, until a bag takes a whole warp.
        let all_bytes = self.num_features * self.batch_size * self.row_bytes();
        while self.mean_length() >= 8
            && likely > 4
            && all_bytes / likely < ENOUGH_THREADS
            && part_bytes / likely <= 16
        {
            likely /= 2;
            widest = likely;
        }
        (likely, widest)
    }

    fn bags_per_block(
        &self,
        side_by_side: usize,
        part_bytes: usize,
        num_blocks: impl Fn(usize) -> usize,
    ) -> usize {
        const MAX_BAGS_PER_THREAD: usize = 8;
        const MAX_ROWS_PER_THREAD: usize = 128;
        let length = self.mean_length();

        // Several bags for each thread spread a block's set-up, as long as blocks fill the GPU. If
        // set-up is all that they do, a second wave costs more than a first one that is not full.
        let is_all_set_up = self.is_general && length <= 1;
        let enough_blocks = if is_all_set_up { WAVE_OF_BLOCKS / 2 + 1 } else { WAVE_OF_BLOCKS };
        let several = (1..=MAX_BAGS_PER_THREAD.ilog2())
            .rev()
            .filter(|shift| length << shift <= MAX_ROWS_PER_THREAD)
            .map(|shift| (side_by_side << shift).min(MAX_BAGS_PER_BLOCK))
            .find(|&bags| num_blocks(bags) >= enough_blocks);

        // With fewer bags than it has threads for, a block gives the long ones to whole warps.
        several.unwrap_or_else(|| {
            let has_too_many = |bags| {
                let is_narrow_and_long = part_bytes <= 48 && bags * length > STAGED_ROWS;
                length >= 24 && (num_blocks(bags) < WAVE_OF_BLOCKS / 2 || is_narrow_and_long)
            };
            let mut bags = side_by_side;
            while bags > 1 && has_too_many(bags) {
                bags = 1 << (bags - 1).ilog2();
            }
            bags
        })
    }

    fn depth(&self, part_bytes: usize, num_blocks: usize) -> Depth {
        let length = self.mean_length();
        let is_busy_converting =
            self.element_bytes == 2 && part_bytes >= 1024 && num_blocks >= 8 * WAVE_OF_BLOCKS;
        match self.is_general {
            // Registers that no other block is waiting for are free.
            _ if num_blocks <= WAVE_OF_BLOCKS / 2 => Depth::Deep,
            true if length >= 16 => Depth::Deep,
            true => Depth::Shallow,
            false if is_busy_converting => Depth::Medium,
            false if length >= 32 && part_bytes >= 256 => Depth::Deep,
            false if length < 4 && part_bytes <= 256 => Depth::Shallow,
            false => Depth::Medium,
        }
    }

    fn deal_evenly(&self, bags_per_block: usize) -> Deal {
        let min_blocks = self.batch_size.div_ceil(bags_per_block);
        let num_blocks = match self.num_segments {
            Some(count) => self.num_features * self.batch_size / bags_per_block + count,
            None => self.num_features * min_blocks,
        };
        Deal { num_blocks, min_blocks, bag_multiple: bags_per_block, blocks_per_id: 0.0 }
    }

    /// A feature with bags of the mean length still gets `bags_per_block`.
    fn deal_by_ids(&self, bags_per_block: usize, side_by_side: usize) -> Deal {
        /// What a bag costs besides its rows.
        const ROWS_PER_BAG: usize = 3;
        let even = self.batch_size.div_ceil(bags_per_block);
        let for_bags = even * ROWS_PER_BAG / (self.mean_length() + ROWS_PER_BAG) + 1;
        let min_blocks = for_bags.max(self.batch_size.div_ceil(MAX_BAGS_PER_BLOCK));
        // A few spare ones, or rounding would push such a feature to the next multiple of bags.
        let num_blocks = self.num_features * (even + even / 16 + 1).max(min_blocks + 1);
        let for_ids = num_blocks - self.num_features * min_blocks;
        let blocks_per_id = for_ids as f32 / self.num_ids as f32;
        Deal { num_blocks, min_blocks, bag_multiple: side_by_side, blocks_per_id }
    }
}

/// Of an unpooled lookup.
pub fn rows_per_block(dim: usize) -> usize {
    const ELEMENTS: usize = 2048;
    (ELEMENTS / dim).clamp(1, 256)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel's memory safety rests on these.
    fn assert_covers_the_batch(workload: Workload) {
        let Workload { num_features, batch_size, .. } = workload;
        let Deal { num_blocks, min_blocks, bag_multiple, blocks_per_id } = workload.plan().deal;
        assert!((1..=MAX_BAGS_PER_BLOCK).contains(&bag_multiple), "{workload:?}");
        if blocks_per_id > 0.0 {
            assert!(min_blocks * MAX_BAGS_PER_BLOCK >= batch_size, "{workload:?}");
            assert!(num_blocks >= num_features * min_blocks, "{workload:?}");
        } else {
            assert_eq!(min_blocks, batch_size.div_ceil(bag_multiple), "{workload:?}");
            assert_eq!(num_blocks, num_features * min_blocks, "{workload:?}");
        }
    }

    #[test]
    fn every_plan_covers_the_batch() {
        for (num_features, batch_size) in [(1, 1), (3, 5), (26, 8191), (700, 257), (1, 1 << 24)] {
            for length in [0, 1, 4, 9, 23, 24, 100, 1000, 1 << 36] {
                for total_dim in [1, 7, 20 * num_features, 128 * num_features, (1 << 31) - 1] {
                    for element_bytes in [1, 2, 4, 8] {
                        assert_covers_the_batch(Workload {
                            num_features,
                            batch_size,
                            num_segments: None,
                            num_ids: length * num_features * batch_size,
                            total_dim,
                            element_bytes,
                            is_general: false,
                        });
                    }
                }
            }
        }
    }

    /// The GPU tests of long bags of narrow rows count on this.
    #[test]
    fn long_bags_of_narrow_rows_get_the_deepest_kernel() {
        for (dim, batch_size) in [(4, 300), (20, 4000), (33, 7000), (64, 4000), (20, 16_501)] {
            let workload = Workload {
                num_features: 2,
                batch_size,
                num_segments: None,
                num_ids: 2 * 40 * batch_size,
                total_dim: 2 * dim,
                element_bytes: 4,
                is_general: false,
            };
            assert!(matches!(workload.plan().depth, Depth::Deepest), "{workload:?}");
        }
    }

    /// The GPU tests of uneven features count on this.
    #[test]
    fn a_large_batch_of_middling_bags_is_dealt_by_ids() {
        let workload = Workload {
            num_features: 10,
            batch_size: 4001,
            num_segments: None,
            num_ids: 386_000,
            total_dim: 1280,
            element_bytes: 4,
            is_general: false,
        };
        assert!(workload.plan().deal.blocks_per_id > 0.0);
    }
}
