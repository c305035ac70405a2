//! Fills a jagged output on the CPU, from where each row sits among the segments.

use crate::common::offsets::SegmentPosition;
use crate::torch::{Tensor, parallel};

/// Cuts a jagged output into runs of rows that lie in one segment. Threads call `fill` for each
/// run, with the position of its first row. `scratch` makes what a thread reuses from run to run.
pub fn fill_by_position<Scratch>(
    output: &mut Tensor,
    offsets: &[i64],
    scratch: impl Fn() -> Scratch + Sync,
    fill: impl Fn(&mut Scratch, SegmentPosition, &mut [u8]) + Sync,
) {
    let num_rows = output.sizes()[0];
    let output = output.bytes_mut();
    let row_bytes = output.len() / num_rows;
    let task_rows = parallel::task_len(num_rows, row_bytes);
    parallel::for_each(output.chunks_mut(task_rows * row_bytes).enumerate(), |(task, mut rest)| {
        let mut scratch = scratch();
        for found in SegmentPosition::runs_from(task * task_rows, offsets) {
            let len = found.items_left.saturating_mul(row_bytes).min(rest.len());
            fill(&mut scratch, found, rest.split_off_mut(..len).expect("it fits"));
            if rest.is_empty() {
                break;
            }
        }
    });
}
