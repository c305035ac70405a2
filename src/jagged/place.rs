//! Fills a jagged output on the CPU, from where each row sits among the segments.

use crate::offsets::Place;
use crate::torch::{Tensor, parallel};

/// Cuts a jagged output into runs of rows that share a segment, and has threads fill each from the
/// place of its first row. `scratch` makes what a thread reuses from run to run.
pub fn fill_by_place<Scratch>(
    output: &mut Tensor,
    offsets: &[i64],
    scratch: impl Fn() -> Scratch + Sync,
    fill: impl Fn(&mut Scratch, Place, &mut [u8]) + Sync,
) {
    let num_rows = output.sizes()[0];
    let output = output.bytes_mut();
    let row_bytes = output.len() / num_rows;
    let task_rows = parallel::task_len(num_rows, row_bytes);
    parallel::for_each(output.chunks_mut(task_rows * row_bytes).enumerate(), |(task, mut rest)| {
        let (mut row, mut scratch) = (task * task_rows, scratch());
        while !rest.is_empty() {
            let place = Place::of(row, offsets);
            let count = place.items_left.min(rest.len() / row_bytes);
            fill(&mut scratch, place, rest.split_off_mut(..count * row_bytes).expect("it fits"));
            row += count;
        }
    });
}
