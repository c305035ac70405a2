//! The twins of the structs in `csrc/embedding/cache/usage.cuh`.

use super::cells::Cells;
use crate::error::Result;
use crate::torch::{Device, InPlace};

#[derive(Clone, Copy)]
pub enum Stat {
    Calls,
    Requested,
    Distinct,
    Misses,
    LeftOut,
    LookupMisses,
}

/// FBGEMM's `uvm_cache_stats`.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Stats<'a>(Cells<'a, i32>);

impl<'a> Stats<'a> {
    pub fn of(tensor: Option<&'a InPlace>, on: Device) -> Result<Self> {
        let cells = |tensor| {
            Cells::of_vector("uvm_cache_stats", tensor, Stat::LookupMisses as usize + 1, on)
        };
        Ok(Self(tensor.map(cells).transpose()?.unwrap_or_default()))
    }

    /// # Safety
    /// As for [`Cells::update`].
    pub unsafe fn add(&self, stat: Stat, amount: i32) {
        // SAFETY: the caller's.
        unsafe { self.0.update(stat as usize, |sum| sum.wrapping_add(amount)) }
    }
}

/// With counts the policy is LFU, and else LRU. Any of the cells may be absent.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Usage<'a> {
    pub stamps: Cells<'a, i64>,
    pub counts: Cells<'a, i64>,
    /// Only beside stamps.
    pub locks: Cells<'a, i32>,
    pub stats: Stats<'a>,
    pub clock: Cells<'a, i64>,
    /// Without a clock.
    pub stamp: i64,
    /// How many stamps before the present one keep their rows in the cache.
    pub num_held: u64,
}

/// # Safety
/// Each of these asks what [`Cells::update`] does, of all the cells.
#[expect(unsafe_op_in_unsafe_fn, reason = "each passes on its caller's promise")]
impl Usage<'_> {
    pub const MUST_STAY: i64 = i64::MAX;

    unsafe fn now(&self) -> i64 {
        self.clock.get(0).unwrap_or(self.stamp)
    }

    pub unsafe fn touch(&self, location: usize) {
        let now = self.now();
        if self.stamps.get(location) != Some(now) {
            self.locks.update(location, |count| count.wrapping_add(1));
        }
        self.stamps.update(location, |_| now);
    }

    pub unsafe fn count_of(&self, row: i64) -> i64 {
        self.counts.get(row as usize).unwrap_or(0)
    }

    /// Of a way with that row. The lowest is the first to go.
    pub unsafe fn worth(&self, location: usize, row: i64) -> i64 {
        match self.stamps.get(location) {
            _ if self.locks.get(location) > Some(0) => Self::MUST_STAY,
            _ if row < 0 => i64::MIN,
            Some(stamp) if self.now().wrapping_sub(stamp) as u64 <= self.num_held => {
                Self::MUST_STAY
            }
            Some(stamp) if !self.counts.exist() => stamp,
            _ => self.count_of(row),
        }
    }
}
