//! The record by which the cache chooses the rows to give up. `csrc/embedding/cache/usage.cuh`
//! explains its fields.

use super::cells::Cells;
use super::tags::Strided;
use crate::cuda;
use crate::error::Result;
use crate::torch::{Device, InPlace};

cuda::declarations!("embedding/cache/usage.cuh");

const NUM_STATS: usize = Stat::LookupMisses as usize + 1;

/// Takes FBGEMM's `uvm_cache_stats`, if they are wanted.
pub fn stats_of(tensor: Option<&InPlace>, on: Device) -> Result<Cells<'_, i32>> {
    let cells = tensor.map(|tensor| Cells::of_vector("uvm_cache_stats", tensor, NUM_STATS, on));
    Ok(cells.transpose()?.unwrap_or_default())
}

#[derive(Clone, Copy, Default)]
pub struct Usage<'a> {
    pub stamps: Cells<'a, i64>,
    pub counts: Cells<'a, i64>,
    pub locks: Cells<'a, i32>,
    pub stats: Cells<'a, i32>,
    pub clock: Cells<'a, i64>,
    pub stamp: i64,
    pub num_held: usize,
}

impl Usage<'_> {
    pub fn on_device(&self) -> UsageRecord {
        let Self { stamps, counts, locks, stats, clock, stamp, num_held } = *self;
        let (stamps, counts, clock) = (stamps.0, counts.0, clock.0);
        UsageRecord { stamps, counts, locks: locks.0, stats: stats.0, clock, stamp, num_held }
    }
}
