//! Reads offsets from a user, which may hold anything, on the CPU.

use std::iter;
use std::ops::Range;

/// Forces two offsets from a user into `0..=limit`, and into order.
#[inline]
pub fn clamped(start: i64, end: i64, limit: usize) -> Range<usize> {
    let start = start.clamp(0, limit as i64);
    start as usize..end.clamp(start, limit as i64) as usize
}

/// Where an item is among the segments. `segment` is always one that the offsets have.
pub struct SegmentPosition {
    /// This is `None` before the first offset, and from the last one on.
    pub segment: Option<usize>,
    /// The distance from the last offset at or before the item, if there is one.
    pub position: Option<usize>,
    /// The distance from this item to the next offset, and at least 1.
    pub items_left: usize,
}

impl SegmentPosition {
    pub fn of(item: usize, offsets: &[i64]) -> Self {
        Walk::default().to(item, offsets)
    }

    /// Yields the position of `item`, and then that of the first item of each later segment that
    /// has any.
    pub fn runs_from(mut item: usize, offsets: &[i64]) -> impl Iterator<Item = Self> {
        let mut walk = Walk::default();
        iter::repeat_with(move || {
            let found = walk.to(item, offsets);
            item = item.saturating_add(found.items_left);
            found
        })
    }

    /// The segment and the position in it, if the item is in a segment.
    pub fn inside(&self) -> Option<(usize, usize)> {
        self.segment.zip(self.position)
    }
}

/// Finds the positions of ascending items among one list of offsets. It searches only for the
/// first.
#[derive(Clone, Copy, Default)]
pub struct Walk {
    num_passed: Option<usize>,
}

impl Walk {
    #[inline]
    pub fn to(&mut self, item: usize, offsets: &[i64]) -> SegmentPosition {
        let item = item as i64;
        let is_passed = |offset: &i64| *offset <= item;
        let num_passed = match self.num_passed {
            Some(known) => known + offsets[known..].iter().copied().take_while(is_passed).count(),
            None => offsets.partition_point(is_passed),
        };
        self.num_passed = Some(num_passed);
        let (latest, next) = (num_passed.checked_sub(1), offsets.get(num_passed));
        SegmentPosition {
            segment: next.and(latest),
            position: latest.map(|latest| item.abs_diff(offsets[latest]) as usize),
            items_left: next.map_or(usize::MAX, |&next| next.saturating_sub(item).max(1) as usize),
        }
    }
}
