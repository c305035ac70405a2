//! Shapes the teams of `csrc/jagged/matmul*` from the sizes that the host can see.
//!
//! A team's shape decides the order of its additions, so it must not depend on the GPU.

use crate::common::layout::MAX_ACCESS_BYTES;
use crate::cuda::WARP_SIZE;
use crate::jagged::cuda::{MATMUL_THREADS, ROWS_IN_FLIGHT};

/// The threads that work on one stretch of rows. All three sizes are powers of two, and the numbers
/// behind them were chosen on an H100.
#[derive(Debug, PartialEq)]
pub struct TeamShape {
    pub column_lanes: usize,
    pub row_lanes: usize,
    /// The most rows in a stretch.
    pub max_rows: usize,
}

impl TeamShape {
    /// The length of segment to shape the teams for. A small batch leaves threads to spare, which
    /// may as well suit the longest segments.
    pub fn length_to_suit(
        num_segments: usize,
        units_per_row: usize,
        mean: usize,
        longest: usize,
    ) -> usize {
        const ENOUGH_THREADS: usize = 1 << 17;
        mean.max((ENOUGH_THREADS / num_segments / units_per_row * ROWS_IN_FLIGHT).min(longest))
    }

    pub fn for_sums(
        units_per_row: usize,
        unit_bytes: usize,
        length: usize,
        longest: usize,
    ) -> Self {
        // Narrow tiles make for long windows, and so for few partial sums.
        let max_columns = if unit_bytes == MAX_ACCESS_BYTES { 16 } else { WARP_SIZE };
        let column_lanes = units_per_row.next_power_of_two().min(max_columns);
        let row_lanes =
            power_of_two_below(length / ROWS_IN_FLIGHT).min(MATMUL_THREADS / column_lanes);
        // One thread adds up a segment's windows, which should take no longer than a window does.
        let balanced = (longest * row_lanes).isqrt().next_power_of_two();
        Self { column_lanes, row_lanes, max_rows: balanced.max(32 * row_lanes) }
    }

    pub fn for_dot_products(units_per_head: usize, unit_bytes: usize, mean_length: usize) -> Self {
        // A narrow unit is too little work to pay for its lane's part in the sum across lanes.
        let wanted_columns = match unit_bytes {
            MAX_ACCESS_BYTES => units_per_head,
            _ => units_per_head.min(4).max(units_per_head / 8),
        };
        let column_lanes = wanted_columns.next_power_of_two().min(WARP_SIZE);
        let row_lanes = power_of_two_below(mean_length).min(WARP_SIZE / column_lanes);
        let rows_per_lane = power_of_two_below(16 / units_per_head.div_ceil(column_lanes));
        Self { column_lanes, row_lanes, max_rows: row_lanes * rows_per_lane.max(ROWS_IN_FLIGHT) }
    }
}

/// The largest power of two up to `limit`, or 1 if that is 0.
fn power_of_two_below(limit: usize) -> usize {
    1 << limit.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_team_fits_the_mean_segment() {
        let team =
            |column_lanes, row_lanes, max_rows| TeamShape { column_lanes, row_lanes, max_rows };
        assert_eq!(TeamShape::for_sums(32, 16, 512, 1024), team(16, 8, 256));
        assert_eq!(TeamShape::for_sums(25, 4, 3, 10), team(32, 1, 32));
        assert_eq!(TeamShape::for_sums(1, 4, 0, 0), team(1, 1, 32));
        assert_eq!(TeamShape::for_sums(1, 4, 1 << 30, 1 << 30), team(1, 128, 1 << 19));
        assert_eq!(TeamShape::for_dot_products(8, 16, 512), team(8, 4, 64));
        assert_eq!(TeamShape::for_dot_products(25, 2, 3), team(4, 2, 8));
    }
}
