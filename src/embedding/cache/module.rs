//! The modules' private ops. Their cache holds the optimizer's states too, and knows what changed.

use super::Cache;
use super::cells::Cells;
use super::moves::{Directory, PartTensors};
use super::usage::stats_of;
use crate::common::check;
use crate::embedding::batch::{Batch, BatchArgs, Entries};
use crate::embedding::tables::{LayoutArgs, NUM_PARTS};
use crate::error::{Result, ensure};
use crate::torch::{InPlace, Op, Tensor, Undeclared, op, structure};

structure! {
    /// A module's cached tables, and their cache. The lists have an entry for each cached part.
    pub struct StoreArgs<'a> {
        pub first_rows: &'a Tensor,
        pub feature_of_row: &'a Tensor,
        pub dim_offsets: &'a Tensor,
        pub tables: &'a [Undeclared],
        pub starts: &'a [Tensor],
        pub cached: &'a [Undeclared],
        pub tags: &'a InPlace,
    }
}

structure! {
    /// The module's record of which rows have changed, and of when and how often they were used.
    pub struct UsageArgs<'a> {
        pub changed: &'a InPlace,
        pub stamps: &'a InPlace,
        pub clock: &'a InPlace,
        pub counts: Option<&'a InPlace>,
    }
}

pub const ROWS: Op =
    op!("_embedding_forward__cached_rows(..layout, ..batch, Tensor is_cached) -> Tensor", rows);

/// Returns the row of each id, after the lookup's repairs. The layout is the cache's view of it.
fn rows(layout: LayoutArgs, batch: BatchArgs, is_cached: &Tensor) -> Result<Tensor> {
    Entries::keys_of(&Batch::new(layout, batch)?, Some(is_cached))
}

pub const POPULATE: Op = op!(
    "_embedding_forward__populate(..store, ..usage, Tensor rows, int num_held, Tensor? seed, \
     Tensor(a!)? stats) -> ()",
    populate,
);

fn populate(
    store: StoreArgs,
    usage: UsageArgs,
    rows: &Tensor,
    num_held: i64,
    seed: Option<&Tensor>,
    stats: Option<&InPlace>,
) -> Result<()> {
    let mut cache = store.checked(seed)?;
    let (device, num_sets) = (cache.device(), cache.tags.num_sets());
    cache.changed = Cells::of_ways("changed", usage.changed, num_sets, device)?;
    cache.usage.stamps = Cells::of_ways("lxu_state", usage.stamps, num_sets, device)?;
    cache.usage.clock = Cells::of_vector("clock", usage.clock, 1, device)?;
    cache.usage.num_held = check::size("num_held", num_held)?;
    cache.usage.stats = stats_of(stats, device)?;
    usage.counts.map_or(Ok(()), |counts| cache.count_in("lxu_state", counts))?;
    cache.populate(rows)
}

pub const WRITE_BACK: Op =
    op!("_embedding_forward__write_back(..store, Tensor? seed) -> ()", write_back);

fn write_back(store: StoreArgs, seed: Option<&Tensor>) -> Result<()> {
    store.checked(seed)?.write_back()
}

impl<'a> StoreArgs<'a> {
    fn checked(self, seed: Option<&'a Tensor>) -> Result<Cache<'a>> {
        let Self { first_rows, feature_of_row, dim_offsets, tables, starts, cached, tags } = self;
        ensure!(
            tables.len() <= NUM_PARTS,
            "a row has at most {NUM_PARTS} parts, got {}",
            tables.len()
        );
        check::same_length(("tables", tables.len()), ("starts", starts.len()))?;
        check::same_length(("tables", tables.len()), ("cached", cached.len()))?;
        let part =
            |n: usize| PartTensors { tables: &tables[n], starts: &starts[n], cached: &cached[n] };
        let directory = Directory::new(first_rows, feature_of_row, dim_offsets, tags.device())?;
        Cache::new(directory, (0..tables.len()).map(part), tags, seed)
    }
}
