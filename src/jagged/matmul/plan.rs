//! Shapes the teams of `csrc/jagged/matmul*` from the sizes that the host can see.

use crate::common::layout::MAX_ACCESS_BYTES;

/// The threads that share one stretch of rows. All three sizes are powers of two, and the numbers
/// behind them were chosen on an H100.
#[derive(Debug, PartialEq)]
pub struct Team {
    pub column_lanes: usize,
    pub row_lanes: usize,
    /// In a stretch.
    pub most_rows: usize,
}

impl Team {
    const WARP: usize = 32;
    const BLOCK: usize = 128;
    pub const ENOUGH_THREADS: usize = 1 << 17;
    pub const ROWS_IN_FLIGHT: usize = 4;

    pub fn for_sums(
        units_per_row: usize,
        unit_bytes: usize,
        length: usize,
        longest: usize,
    ) -> Self {
        // Narrow tiles make for long windows, and so for few partial sums.
        let most_columns = if unit_bytes == MAX_ACCESS_BYTES { 16 } else { Self::WARP };
        let column_lanes = units_per_row.next_power_of_two().min(most_columns);
        let row_lanes =
            power_of_two_below(length / Self::ROWS_IN_FLIGHT).min(Self::BLOCK / column_lanes);
        // One thread adds up a segment's windows, which should take no longer than a window does.
        let balanced = (longest * row_lanes).isqrt().next_power_of_two();
        Self { column_lanes, row_lanes, most_rows: balanced.max(32 * row_lanes) }
    }

    pub fn for_dot_products(units_per_head: usize, unit_bytes: usize, mean_length: usize) -> Self {
        // A narrow unit is too little work to pay for its lane's part in the sum across lanes.
        let wanted_columns = match unit_bytes {
            MAX_ACCESS_BYTES => units_per_head,
            _ => units_per_head.min(4).max(units_per_head / 8),
        };
        let column_lanes = wanted_columns.next_power_of_two().min(Self::WARP);
        let row_lanes = power_of_two_below(mean_length).min(Self::WARP / column_lanes);
        let rows_per_lane = power_of_two_below(16 / units_per_head.div_ceil(column_lanes));
        Self {
            column_lanes,
            row_lanes,
            most_rows: row_lanes * rows_per_lane.max(Self::ROWS_IN_FLIGHT),
        }
    }
}

/// Or 1 for 0.
fn power_of_two_below(limit: usize) -> usize {
    1 << limit.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_team_fits_the_mean_segment() {
        let team = |column_lanes, row_lanes, most_rows| Team { column_lanes, row_lanes, most_rows };
        assert_eq!(Team::for_sums(32, 16, 512, 1024), team(16, 8, 256));
        assert_eq!(Team::for_sums(25, 4, 3, 10), team(32, 1, 32));
        assert_eq!(Team::for_sums(1, 4, 0, 0), team(1, 1, 32));
        assert_eq!(Team::for_sums(1, 4, 1 << 30, 1 << 30), team(1, 128, 1 << 19));
        assert_eq!(Team::for_dot_products(8, 16, 512), team(8, 4, 64));
        assert_eq!(Team::for_dot_products(25, 2, 3), team(4, 2, 8));
    }
}
