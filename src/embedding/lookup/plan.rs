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
    /// If they are dealt evenly.
    pub bags_per_block: usize,
    pub by_ids: Option<DealByIds>,
    pub parts_shift: u32,
    pub max_piece_bytes: usize,
    pub depth: Depth,
}

/// How the bags go to the blocks of one part if a feature is busy. See `csrc/embedding/bags.cuh`.
#[derive(Clone, Copy)]
pub struct DealByIds {
    pub bag_multiple: usize,
    pub max_even_ids: usize,
    pub num_blocks: usize,
    pub min_blocks: usize,
    pub max_halvings: u32,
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

/// How rows are cut into parts for blocks, and those into pieces for threads.
struct Cut {
    parts_shift: u32,
    max_piece_bytes: usize,
    /// How many bags a block's threads are likely to cover at once.
    side_by_side: usize,
}

impl Workload {
    pub fn plan(&self) -> Plan {
        let long_bag = if self.is_general { 16 } else { 40 };
        let is_narrow = self.row_bytes() <= 256 && matches!(self.element_bytes, 2 | 4);
        if is_narrow && self.mean_length() >= long_bag {
            self.for_long_bags_of_narrow_rows()
        } else {
            self.for_any_bags()
        }
    }

    /// Enough for either deal.
    pub fn blocks_per_part(&self, plan: &Plan) -> usize {
        let even = match self.num_segments {
            Some(count) => self.num_bags() / plan.bags_per_block + count,
            None => self.num_blocks(plan.bags_per_block, 0),
        };
        even.max(plan.by_ids.map_or(0, |deal| deal.num_blocks))
    }

    /// How many features each lane of a warp looks at together.
    pub fn group_size(&self) -> usize {
        self.num_features.div_ceil(32)
    }

    /// A bag of narrow rows has few threads, so it takes as long as their chain of waits for memory.
    /// A deep kernel shortens the chain, and the fewer waves there are, the less often it comes.
    fn for_long_bags_of_narrow_rows(&self) -> Plan {
        let (depth, max_bags) = if self.is_general {
            (Depth::Deep, 32)
        } else {
            (Depth::Deepest, 1 << (2 * STAGED_ROWS / self.mean_length()).max(8).ilog2())
        };
        let bags = self.num_bags().div_ceil(WAVE_OF_BLOCKS / 2).min(max_bags);

        // Narrower pieces put more of a block's threads to work.
        let max_piece_bytes = match bags * self.row_bytes() {
            ..=512 => 4,
            4097.. if self.is_general => MAX_PIECE_BYTES,
            _ => 8,
        };
        // These pieces are narrow already, so a busy feature's blocks only get fewer bags.
        let has_many_waves = self.num_blocks(bags, 0) > 2 * WAVE_OF_BLOCKS;
        let uneven_bags = if has_many_waves { 2 * bags } else { bags };
        let by_ids = self.deal_by_ids(uneven_bags, uneven_bags.div_ceil(8), 0);
        Plan { bags_per_block: bags, by_ids, parts_shift: 0, max_piece_bytes, depth }
    }

    fn for_any_bags(&self) -> Plan {
        const MAX_HALVINGS: u32 = 5;
        let Cut { parts_shift, max_piece_bytes, side_by_side } = self.cut();
        let bags = self.bags_per_block(side_by_side, parts_shift);
        let num_blocks = self.num_blocks(bags, parts_shift);
        let depth = self.depth(self.row_bytes() >> parts_shift, num_blocks);

        // A search delays each block, so a long grid has fewer. A short one has room for more.
        let uneven_bags = if num_blocks > 4 * WAVE_OF_BLOCKS {
            (2 * bags).min(8 * side_by_side).min(MAX_BAGS_PER_BLOCK)
        } else if num_blocks < WAVE_OF_BLOCKS * 3 / 4 && bags > side_by_side {
            bags / 2
        } else {
            bags
        };
        let by_ids = self.deal_by_ids(uneven_bags, side_by_side, MAX_HALVINGS);
        Plan { bags_per_block: bags, by_ids, parts_shift, max_piece_bytes, depth }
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
    /// are taken while the grid is small or a block's ids are many, until a bag has a whole warp.
    fn cut(&self) -> Cut {
        // Narrower parts keep more of a table's popular rows in the cache, for more reads of ids.
        let length = self.mean_length();
        let max_part_bytes = if length >= 16 { 1024 } else { 2048 };
        let parts_shift = self.row_bytes().div_ceil(max_part_bytes).next_power_of_two().ilog2();
        let part_bytes = self.row_bytes() >> parts_shift;

        let width = if (part_bytes / self.element_bytes).is_multiple_of(8) { 8 } else { 4 };
        let mut piece_bytes = (width * self.element_bytes).min(MAX_PIECE_BYTES);
        let mut max_piece_bytes = MAX_PIECE_BYTES;
        loop {
            let side_by_side = (THREADS / part_bytes.div_ceil(piece_bytes)).max(1);
            let threads = self.num_bags() * self.row_bytes() / piece_bytes;
            let is_small = length >= 2 && threads < WAVE_OF_BLOCKS / 4 * THREADS;
            let has_many_ids = length >= 4 && side_by_side * length > STAGED_ROWS / 2;
            let can_narrow = piece_bytes > 4 && part_bytes / piece_bytes <= 16;
            if !(can_narrow && (is_small || has_many_ids)) {
                return Cut { parts_shift, max_piece_bytes, side_by_side };
            }
            piece_bytes /= 2;
            max_piece_bytes = piece_bytes;
        }
    }

    /// As many as spread a block's set-up, while it can stage their ids and the GPU stays busy.
    fn bags_per_block(&self, side_by_side: usize, parts_shift: u32) -> usize {
        const ROWS_PER_THREAD: usize = 128;
        let length = self.mean_length();
        let num_blocks = |bags| self.num_blocks(bags, parts_shift);
        // A general block loses the most if its ids turn out too many to stage.
        let max_ids = if self.is_general { STAGED_ROWS * 3 / 4 } else { STAGED_ROWS };
        // A second wave of quick blocks costs more than a first that is not full.
        let is_slow = self.is_general && length > 2;
        let enough_blocks = if is_slow { WAVE_OF_BLOCKS * 3 / 4 } else { WAVE_OF_BLOCKS / 2 + 1 };
        let mut bags = [8, 4, 2]
            .into_iter()
            .filter(|per_thread| per_thread * length <= ROWS_PER_THREAD)
            .map(|per_thread| (per_thread * side_by_side).min(MAX_BAGS_PER_BLOCK))
            .find(|&bags| bags * length <= max_ids && num_blocks(bags) >= enough_blocks)
            .unwrap_or(side_by_side);

        // With fewer bags than it has threads for, a block gives the long ones to whole warps.
        while length >= 32 && bags > 1 && num_blocks(bags) < WAVE_OF_BLOCKS / 2 {
            bags = 1 << (bags - 1).ilog2();
        }
        bags
    }

    fn depth(&self, part_bytes: usize, num_blocks: usize) -> Depth {
        let length = self.mean_length();
        // Registers that no other block is waiting for are free.
        let has_registers_to_spare = match length {
            0..2 => false,
            2..12 => num_blocks <= WAVE_OF_BLOCKS / 2,
            12.. => num_blocks <= WAVE_OF_BLOCKS * 3 / 4,
        };
        let is_busy_converting =
            self.element_bytes == 2 && part_bytes >= 512 && num_blocks >= 4 * WAVE_OF_BLOCKS;
        match self.is_general {
            _ if has_registers_to_spare => Depth::Deep,
            true if length >= 12 => Depth::Deep,
            true => Depth::Shallow,
            false if is_busy_converting => Depth::Medium,
            false if length >= 32 && part_bytes >= 256 => Depth::Deep,
            false if length < 4 && part_bytes <= 128 => Depth::Shallow,
            false => Depth::Medium,
        }
    }

    /// A feature with bags of the mean length gets about `bags_per_block`.
    fn deal_by_ids(
        &self,
        bags_per_block: usize,
        bag_multiple: usize,
        max_halvings: u32,
    ) -> Option<DealByIds> {
        /// What a bag costs besides its rows.
        const ROWS_PER_BAG: usize = 3;
        // The search pays from twice the mean length and two more.
        let max_even_ids = (self.num_ids / self.num_features + self.batch_size)
            .saturating_mul(2 * self.group_size());
        if self.num_segments.is_some() || self.num_ids <= max_even_ids {
            return None;
        }
        let even = self.batch_size.div_ceil(bags_per_block);
        let for_bags = even * ROWS_PER_BAG / (self.mean_length() + ROWS_PER_BAG);
        let min_blocks = for_bags.max(self.batch_size.div_ceil(MAX_BAGS_PER_BLOCK));
        // At least a quarter follow the ids, even if that makes the grid longer.
        let for_ids = self.num_features * (4 * (even - min_blocks)).max(even) / 4;
        Some(DealByIds {
            bag_multiple,
            max_even_ids,
            num_blocks: self.num_features * min_blocks + for_ids,
            min_blocks,
            max_halvings,
            blocks_per_id: for_ids as f32 / self.num_ids as f32,
        })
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
        let plan = workload.plan();
        let num_blocks = workload.blocks_per_part(&plan);
        assert!((1..=MAX_BAGS_PER_BLOCK).contains(&plan.bags_per_block), "{workload:?}");
        assert!(num_blocks / num_features * plan.bags_per_block >= batch_size, "{workload:?}");
        if let Some(deal) = plan.by_ids {
            assert!((1..=MAX_BAGS_PER_BLOCK).contains(&deal.bag_multiple), "{workload:?}");
            assert!(deal.min_blocks * MAX_BAGS_PER_BLOCK >= batch_size, "{workload:?}");
            let allowed = num_features * deal.min_blocks..=num_blocks;
            assert!(allowed.contains(&deal.num_blocks), "{workload:?}");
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
                let deal = workload.plan().by_ids.expect("one feature could be busy");
                let bags_of_a_group = workload.group_size() * batch_size;
                assert_eq!(deal.max_even_ids, (2 * length + 2) * bags_of_a_group, "{workload:?}");
            }
        }
    }

    #[test]
    fn no_block_looks_for_a_busy_feature_if_there_can_be_none() {
        for workload in [plain(1, 4096, 90, 64), plain(2, 4096, 90, 64), plain(4, 4096, 1, 64)] {
            assert!(workload.plan().by_ids.is_none(), "{workload:?}");
        }
    }
}
