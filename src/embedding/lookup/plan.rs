//! Shapes the grid of a lookup from the sizes that the host can see.
//!
//! `csrc/embedding/pooled.cu` explains the terms. No plan changes a result. The thresholds were
//! fitted on an H100, to the times of many plans on over a thousand shapes, even and uneven.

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
        self.for_narrow_rows().unwrap_or_else(|| self.for_any_rows())
    }

    /// A bag of narrow rows has few threads, so it takes as long as their chain of waits for memory.
    /// A deep kernel shortens the chain, and the fewer waves there are, the less often it comes.
    fn for_narrow_rows(&self) -> Option<Plan> {
        let (length, row_bytes) = (self.mean_length(), self.row_bytes());
        let in_one_wave = (self.num_features * self.batch_size).div_ceil(WAVE_OF_BLOCKS / 2);
        // A short mean may hide a feature of long bags, which only a deal by ids can help.
        let is_worth_a_search =
            self.num_segments.is_none() && (16..=8192 / row_bytes).contains(&in_one_wave);
        let shortest = if is_worth_a_search { 4 } else { 24 };
        if row_bytes > 256 || length < shortest || !matches!(self.element_bytes, 2 | 4) {
            return None;
        }
        // Whole warps are faster for the longest bags of the narrowest rows.
        if !self.is_general && in_one_wave <= 64 && length > 16 * row_bytes {
            return None;
        }
        if !self.is_general && in_one_wave > 64 && length > 256 && row_bytes <= 32 {
            let (deal, depth) = (self.deal_evenly(8), Depth::Medium);
            return Some(Plan { deal, parts_shift: 0, max_piece_bytes: MAX_PIECE_BYTES, depth });
        }

        // Blocks that do not search stay small, in case their feature is a busy one.
        let is_searched = self.num_segments.is_none() && (self.is_general || length <= 64);
        let (depth, few_bags) =
            if self.is_general { (Depth::Deep, 32) } else { (Depth::Deepest, 16) };
        let staged_bags = if is_searched { 2 * STAGED_ROWS / length } else { 0 };
        let mut bags = in_one_wave.min(1 << staged_bags.clamp(few_bags, 128).ilog2());
        if self.is_general && length < 24 {
            // Or so few threads would have work that most bags would count as long.
            bags = bags.max(256 / row_bytes);
        }

        // Narrower pieces put more of a block's threads to work.
        let max_piece_bytes = match bags * row_bytes {
            ..=512 => 4,
            ..=2560 if is_searched && (33..=48).contains(&row_bytes) => 4,
            4097.. if self.is_general => MAX_PIECE_BYTES,
            _ => 8,
        };
        // A busy feature's blocks have up to this many times fewer bags.
        let max_cut = if bags * row_bytes < 4096 { 8 } else { 4 };
        let deal = if is_searched && self.num_features > 1 {
            self.deal_by_ids(bags, bags.div_ceil(max_cut))
        } else {
            self.deal_evenly(bags)
        };
        Some(Plan { deal, parts_shift: 0, max_piece_bytes, depth })
    }

    fn for_any_rows(&self) -> Plan {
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
    fn deal_by_ids(&self, bags_per_block: usize, bag_multiple: usize) -> Deal {
        /// What a bag costs besides its rows.
        const ROWS_PER_BAG: usize = 3;
        let even = self.batch_size.div_ceil(bags_per_block);
        let for_bags = even * ROWS_PER_BAG / (self.mean_length() + ROWS_PER_BAG) + 1;
        let min_blocks = for_bags.max(self.batch_size.div_ceil(MAX_BAGS_PER_BLOCK));
        // A few spare ones, or rounding would push such a feature to the next multiple of bags.
        let num_blocks = self.num_features * (even + even / 16 + 1).max(min_blocks + 1);
        let for_ids = num_blocks - self.num_features * min_blocks;
        let blocks_per_id = for_ids as f32 / self.num_ids as f32;
        Deal { num_blocks, min_blocks, bag_multiple, blocks_per_id }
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

    fn in_float32(num_features: usize, batch_size: usize, length: usize, dim: usize) -> Plan {
        Workload {
            num_features,
            batch_size,
            num_segments: None,
            num_ids: num_features * batch_size * length,
            total_dim: num_features * dim,
            element_bytes: 4,
            is_general: false,
        }
        .plan()
    }

    /// The GPU tests of long bags of narrow rows count on this.
    #[test]
    fn long_bags_of_narrow_rows_get_the_deepest_kernel() {
        for (dim, batch_size) in [(4, 300), (20, 4000), (33, 7000), (64, 4000), (20, 16_501)] {
            for length in [40, 75] {
                let plan = in_float32(2, batch_size, length, dim);
                assert!(matches!(plan.depth, Depth::Deepest), "{dim}, {batch_size}");
                assert_eq!(plan.deal.blocks_per_id > 0.0, length == 40, "{dim}, {batch_size}");
            }
        }
    }

    /// The GPU tests of uneven features count on this.
    #[test]
    fn a_large_batch_of_middling_bags_is_dealt_by_ids() {
        for (num_features, batch_size) in [(10, 4001), (2, 4000), (32, 250), (33, 250), (1025, 9)] {
            for dim in [4, 128] {
                let deal = in_float32(num_features, batch_size, 9, dim).deal;
                assert!(deal.blocks_per_id > 0.0, "{num_features}, {dim}");
            }
        }
    }
}
