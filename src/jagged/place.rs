//! Where a row sits among the segments of one level of offsets, on the CPU.

use crate::torch::{Tensor, parallel};

/// Whatever the offsets hold, `segment` is one that they have.
pub struct Place {
    /// `None` before the first offset, and from the last one on.
    pub segment: Option<usize>,
    /// From the latest offset, if there is one.
    pub position: Option<usize>,
    /// From this item to the next offset, and at least 1.
    pub items_left: usize,
}

impl Place {
    pub fn of(item: usize, offsets: &[i64]) -> Self {
        let item = item as i64;
        let num_passed = offsets.partition_point(|&offset| offset <= item);
        let (latest, next) = (num_passed.checked_sub(1), offsets.get(num_passed));
        Self {
            segment: next.and(latest),
            position: latest.map(|latest| item.abs_diff(offsets[latest]) as usize),
            items_left: next.map_or(usize::MAX, |&next| next.saturating_sub(item).max(1) as usize),
        }
    }

    /// The segment and the position in it.
    pub fn inside(&self) -> Option<(usize, usize)> {
        self.segment.zip(self.position)
    }
}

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
