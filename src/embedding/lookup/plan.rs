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
/// Enough to spread a block's set-up.
const ROWS_PER_THREAD: usize = 128;
/// The most bytes of a narrow row, and the fewest ids of a long bag.
const NARROW_ROW: usize = 256;
const LONG_BAG: usize = 24;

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
    pub max_halvings: u32,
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

/// How rows are cut into parts for blocks, and those into pieces for threads.
struct Cut {
    parts_shift: u32,
    max_piece_bytes: usize,
    /// How many bags a block's threads are likely to cover at once.
    side_by_side: usize,
}

impl Workload {
    pub fn plan(&self) -> Plan {
        self.for_uneven_features()
            .or_else(|| self.for_long_bags_of_narrow_rows())
            .unwrap_or_else(|| self.for_any_bags())
    }

    /// A middling mean may hide a feature of very long bags, which only the kernel can see. Its
    /// search delays each block, and the shortest bags and the smallest grids do not repay that.
    fn for_uneven_features(&self) -> Option<Plan> {
        let (length, row_bytes) = (self.mean_length(), self.row_bytes());
        let (is_long, is_narrow) = (length >= LONG_BAG, row_bytes <= NARROW_ROW);
        let fills_a_wave =
            |row_bytes| self.num_bags() * row_bytes >= WAVE_OF_BLOCKS * THREADS * MAX_PIECE_BYTES;
        let cannot_stage = |bags: usize| bags * length > STAGED_ROWS;
        let Cut { parts_shift, max_piece_bytes, side_by_side } = self.cut(|threads, bags| {
            !is_long && (threads < WAVE_OF_BLOCKS / 2 * THREADS || cannot_stage(bags))
        });
        let is_worth_it = if is_long && is_narrow {
            // Or the plan that is made for these does better.
            fills_a_wave(row_bytes) && !self.is_general && !cannot_stage(side_by_side)
        } else {
            fills_a_wave(row_bytes.max(NARROW_ROW))
        };
        if !(self.can_deal_by_ids() && (4..=64).contains(&length) && is_worth_it) {
            return None;
        }

        let is_one_wave = self.num_blocks(side_by_side, parts_shift) <= WAVE_OF_BLOCKS;
        // Half as many blocks of the deep kernel run at once, so each takes twice the work.
        let (depth, scale) = match self.is_general {
            true if is_one_wave || (length >= 12 && !is_narrow) => (Depth::Deep, 2),
            true => (Depth::Shallow, 1),
            false => (Depth::Medium, 1),
        };
        // A general block loses the most if its ids turn out too many to stage.
        let max_ids = if self.is_general { STAGED_ROWS * 3 / 4 } else { STAGED_ROWS };
        let bags = self
            .several_bags_per_thread(side_by_side, scale * ROWS_PER_THREAD)
            .filter(|&bags| bags * length <= max_ids)
            .find(|&bags| scale * self.num_blocks(bags, parts_shift) >= WAVE_OF_BLOCKS * 3 / 4)
            .unwrap_or(side_by_side);
        let max_halvings = if is_narrow { 3 } else { 2 };
        let deal = Deal { max_halvings, ..self.deal_by_ids(bags, side_by_side) };
        Some(Plan { deal, parts_shift, max_piece_bytes, depth })
    }

    /// A bag of narrow rows has few threads, so it takes as long as their chain of waits for memory.
    /// A deep kernel shortens the chain, and the fewer waves there are, the less often it comes.
    fn for_long_bags_of_narrow_rows(&self) -> Option<Plan> {
        let (length, row_bytes) = (self.mean_length(), self.row_bytes());
        if row_bytes > NARROW_ROW || length < LONG_BAG || !matches!(self.element_bytes, 2 | 4) {
            return None;
        }
        // Whole warps are faster for the longest bags of the narrowest rows.
        let in_one_wave = self.num_bags().div_ceil(WAVE_OF_BLOCKS / 2);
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
        let bags = in_one_wave.min(1 << staged_bags.clamp(few_bags, 128).ilog2());

        // Narrower pieces put more of a block's threads to work.
        let max_piece_bytes = match bags * row_bytes {
            ..=512 => 4,
            ..=2560 if is_searched && (33..=48).contains(&row_bytes) => 4,
            4097.. if self.is_general => MAX_PIECE_BYTES,
            _ => 8,
        };
        // A busy feature's blocks have up to this many times fewer bags.
        let max_cut = if bags * row_bytes < 4096 { 8 } else { 4 };
        let deal = if is_searched && self.can_deal_by_ids() {
            self.deal_by_ids(bags, bags.div_ceil(max_cut))
        } else {
            self.deal_evenly(bags)
        };
        Some(Plan { deal, parts_shift: 0, max_piece_bytes, depth })
    }

    fn for_any_bags(&self) -> Plan {
        let length = self.mean_length();
        let Cut { parts_shift, max_piece_bytes, side_by_side } =
            self.cut(|threads, _| length >= 8 && threads < 100_000);
        let part_bytes = self.row_bytes() >> parts_shift;
        let num_blocks = |bags| self.num_blocks(bags, parts_shift);

        // If set-up is all that blocks do, a second wave costs more than a first that is not full.
        let is_all_set_up = self.is_general && length <= 1;
        let enough_blocks = if is_all_set_up { WAVE_OF_BLOCKS / 2 + 1 } else { WAVE_OF_BLOCKS };
        let mut bags = self
            .several_bags_per_thread(side_by_side, ROWS_PER_THREAD)
            .find(|&bags| num_blocks(bags) >= enough_blocks)
            .unwrap_or(side_by_side);

        // With fewer bags than it has threads for, a block gives the long ones to whole warps.
        let has_too_many = |bags| {
            let is_narrow_and_full = part_bytes <= 48 && bags * length > STAGED_ROWS;
            length >= LONG_BAG && (num_blocks(bags) < WAVE_OF_BLOCKS / 2 || is_narrow_and_full)
        };
        while (2..=side_by_side).contains(&bags) && has_too_many(bags) {
            bags = 1 << (bags - 1).ilog2();
        }

        let depth = self.depth(part_bytes, num_blocks(bags));
        Plan { deal: self.deal_evenly(bags), parts_shift, max_piece_bytes, depth }
    }

    fn num_bags(&self) -> usize {
        self.num_features * self.batch_size
    }

    /// Rounded, and capped far above every threshold.
    fn mean_length(&self) -> usize {
        ((self.num_ids + self.num_bags() / 2) / self.num_bags()).min(1 << 20)
    }

    fn row_bytes(&self) -> usize {
        self.total_dim.div_ceil(self.num_features) * self.element_bytes
    }

    fn num_blocks(&self, bags_per_block: usize, parts_shift: u32) -> usize {
        (self.num_features * self.batch_size.div_ceil(bags_per_block)) << parts_shift
    }

    /// Narrower pieces make more threads in the grid, and fewer bags side by side in a block. They
    /// are taken while `wants_narrower` says so of those two numbers, until a bag has a whole warp.
    fn cut(&self, wants_narrower: impl Fn(usize, usize) -> bool) -> Cut {
        // Narrower parts keep more of a table's popular rows in the cache, for more reads of ids.
        let max_part_bytes = if self.mean_length() >= 16 { 1024 } else { 2048 };
        let parts_shift = self.row_bytes().div_ceil(max_part_bytes).next_power_of_two().ilog2();
        let part_bytes = self.row_bytes() >> parts_shift;

        let width = if (part_bytes / self.element_bytes).is_multiple_of(8) { 8 } else { 4 };
        let mut piece_bytes = (width * self.element_bytes).min(MAX_PIECE_BYTES);
        let mut max_piece_bytes = MAX_PIECE_BYTES;
        loop {
            let side_by_side = (THREADS / part_bytes.div_ceil(piece_bytes)).max(1);
            let threads = self.num_bags() * self.row_bytes() / piece_bytes;
            let can_narrow = piece_bytes > 4 && part_bytes / piece_bytes <= 16;
            if !(can_narrow && wants_narrower(threads, side_by_side)) {
                return Cut { parts_shift, max_piece_bytes, side_by_side };
            }
            piece_bytes /= 2;
            max_piece_bytes = piece_bytes;
        }
    }

    /// Numbers of bags for a block, largest first, that spread its set-up over more work.
    fn several_bags_per_thread(
        &self,
        side_by_side: usize,
        max_rows_per_thread: usize,
    ) -> impl Iterator<Item = usize> {
        let length = self.mean_length();
        [8, 4, 2]
            .into_iter()
            .filter(move |per_thread| per_thread * length <= max_rows_per_thread)
            .map(move |per_thread| (per_thread * side_by_side).min(MAX_BAGS_PER_BLOCK))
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

    fn can_deal_by_ids(&self) -> bool {
        self.num_segments.is_none() && self.num_features > 1
    }

    fn deal_evenly(&self, bags_per_block: usize) -> Deal {
        let min_blocks = self.batch_size.div_ceil(bags_per_block);
        let num_blocks = match self.num_segments {
            Some(count) => self.num_bags() / bags_per_block + count,
            None => self.num_features * min_blocks,
        };
        Deal {
            num_blocks,
            min_blocks,
            bag_multiple: bags_per_block,
            blocks_per_id: 0.0,
            max_halvings: 0,
        }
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
        Deal { num_blocks, min_blocks, bag_multiple, blocks_per_id, max_halvings: 0 }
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
        let Deal { num_blocks, min_blocks, bag_multiple, blocks_per_id, .. } = workload.plan().deal;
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
        for (dim, batch_size) in
            [(4, 300), (20, 4000), (3, 7000), (33, 1500), (64, 4000), (4, 16_501)]
        {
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
        for (num_features, batch_size) in [(10, 1001), (2, 4100), (32, 256), (33, 255), (1025, 9)] {
            for (dim, length) in [(4, 9), (20, 5), (128, 9), (600, 5), (128, 60)] {
                let deal = in_float32(num_features, batch_size, length, dim).deal;
                assert!(deal.blocks_per_id > 0.0 && deal.max_halvings > 0, "{num_features}, {dim}");
            }
        }
    }
}
