//! How a pooled lookup is divided among the blocks of `csrc/embedding/pooled.cu`.

use crate::layout::access_bytes;

/// What the host can know about a lookup: widths and bag lengths only as averages.
pub struct Workload {
    pub num_bags: usize,
    pub num_ids: usize,
    pub mean_row_bytes: usize,
}

impl Workload {
    // As in `forward.cu`.
    const THREADS: usize = 128;
    const MAX_BAGS_PER_BLOCK: usize = 256;

    // The rest were chosen on an H100.
    const LONG_BAG: usize = 64;
    /// A thread should add about this many rows, in 2 to 8 bags, to pay for its block's set-up.
    const ROWS_PER_THREAD: usize = 24;
    /// Below this, more blocks matter more than their set-up.
    const MIN_BLOCKS: usize = 2048;

    fn mean_length(&self) -> usize {
        self.num_ids.div_ceil(self.num_bags).max(1)
    }

    /// Enough bags to occupy every thread, and a multiple of that where bags are short and many.
    pub fn parts_shift(&self) -> u32 {
        0
    }

    pub fn are_few(&self) -> bool {
        self.mean_length() >= Self::LONG_BAG
    }

    pub fn bags_per_block(&self) -> usize {
        // An odd mean may come from a mix of even widths, so it says little about accesses.
        let piece_bytes = access_bytes([self.mean_row_bytes]).max(8);
        let threads_per_bag = self.mean_row_bytes.div_ceil(piece_bytes);
        let wanted = match self.mean_length() {
            Self::LONG_BAG.. => 1,
            length => (Self::ROWS_PER_THREAD / length).clamp(2, 8),
        };
        let affordable = self.num_bags * threads_per_bag / (Self::THREADS * Self::MIN_BLOCKS);
        let bags_per_thread = wanted.min(affordable).max(1);
        (bags_per_thread * Self::THREADS / threads_per_bag).clamp(1, Self::MAX_BAGS_PER_BLOCK)
    }
}

pub fn rows_per_block(num_rows: usize, dim: usize) -> usize {
    let elements = (num_rows * dim / 2048).clamp(2048, 4096);
    (elements / dim).clamp(1, 512)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bags_per_block(num_bags: usize, length: usize, mean_row_bytes: usize) -> usize {
        Workload { num_bags, num_ids: num_bags * length, mean_row_bytes }.bags_per_block()
    }

    #[test]
    fn a_thread_gets_one_long_bag() {
        assert_eq!(bags_per_block(1 << 17, 100, 512), 4);
        assert_eq!(bags_per_block(1 << 17, 100, 1 << 20), 1);
    }

    #[test]
    fn a_thread_gets_several_short_bags_only_if_the_gpu_stays_full() {
        assert!(bags_per_block(1 << 20, 1, 512) > 4);
        assert_eq!(bags_per_block(1 << 10, 1, 512), 4);
    }

    #[test]
    fn a_block_never_gets_more_bags_than_it_can_stage() {
        assert_eq!(bags_per_block(1 << 30, 0, 1), Workload::MAX_BAGS_PER_BLOCK);
    }
}
