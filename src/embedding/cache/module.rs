//! The modules' private ops. Their cache holds the optimizer's states too, and knows what changed.

use super::Cache;
use super::cells::Cells;
use super::usage::Stats;
use crate::common::check;
use crate::embedding::backward::{self, NUM_PARTS};
use crate::embedding::batch::{BadIds, Batch};
use crate::embedding::segments::Segments;
use crate::error::{Result, ensure, invalid};
use crate::torch::{InPlace, Op, Tensor, Undeclared, op};

pub const ROWS: Op = op!(
    "_embedding_forward__cached_rows(Tensor features, int[] shape, Tensor indices, Tensor offsets, \
     Tensor[] segments, bool reports_faults, SymInt vbe_output_size, Tensor is_cached) -> Tensor",
    rows,
);

/// The row of each id, after the lookup's repairs. The layout's rows are the cached ones alone.
#[expect(clippy::too_many_arguments, reason = "a schema has no structs")]
fn rows(
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    reports_faults: bool,
    vbe_output_size: i64,
    is_cached: &Tensor,
) -> Result<Tensor> {
    let segments = Segments::of(segments, check::size("vbe_output_size", vbe_output_size)?)?;
    let batch =
        Batch::new((features, shape), (ids, offsets), segments, BadIds::of(reports_faults))?;
    backward::keys_of(&batch, Some(is_cached))
}

// These two declare no writes, and are never traced.
pub const POPULATE: Op = op!(
    "_embedding_forward__populate(Tensor[] directory, Tensor[] parts, Tensor lxu_cache_state, \
     Tensor? seed, Tensor rows, Tensor changed, Tensor stamps, Tensor clock, int num_held, \
     Tensor? counts, Tensor? stats) -> ()",
    populate,
);

pub const WRITE_BACK: Op = op!(
    "_embedding_forward__write_back(Tensor[] directory, Tensor[] parts, Tensor lxu_cache_state, \
     Tensor? seed) -> ()",
    write_back,
);

#[expect(clippy::too_many_arguments, reason = "a schema has no structs")]
fn populate(
    directory: &[Tensor],
    parts: &[Undeclared],
    state: &Undeclared,
    seed: Option<&Tensor>,
    rows: &Tensor,
    changed: &Undeclared,
    stamps: &Undeclared,
    clock: &Undeclared,
    num_held: i64,
    counts: Option<&Undeclared>,
    stats: Option<&Undeclared>,
) -> Result<()> {
    let mut cache = cache_of(directory, parts, state, seed)?;
    let (device, num_sets) = (cache.device(), cache.tags.num_sets());
    cache.changed = Cells::of_ways("changed", changed, num_sets, device)?;
    cache.usage.stamps = Cells::of_ways("lxu_state", stamps, num_sets, device)?;
    cache.usage.clock = Cells::of_vector("clock", clock, 1, device)?;
    cache.usage.num_held = check::size("num_held", num_held)? as u64;
    cache.usage.stats = Stats::of(stats.map(|stats| &**stats), device)?;
    counts.map_or(Ok(()), |counts| cache.count_in("lxu_state", counts))?;
    cache.populate(rows)
}

fn write_back(
    directory: &[Tensor],
    parts: &[Undeclared],
    state: &Undeclared,
    seed: Option<&Tensor>,
) -> Result<()> {
    cache_of(directory, parts, state, seed)?.write_back()
}

/// `parts` has the tables, their starts and the cached rows of each in turn.
fn cache_of<'a>(
    directory: &'a [Tensor],
    parts: &'a [Undeclared],
    state: &'a InPlace,
    seed: Option<&'a Tensor>,
) -> Result<Cache<'a>> {
    let ([first_rows, features, dim_offsets], (parts, [])) = (directory, parts.as_chunks()) else {
        return Err(invalid!("directory and parts must come from an embedding module"));
    };
    ensure!(parts.len() <= NUM_PARTS, "a row has at most {NUM_PARTS} parts, got {}", parts.len());
    let parts = parts.iter().map(|[tables, starts, cached]| (&**tables, &***starts, &**cached));
    Cache::new([first_rows, features, dim_offsets], parts, state, seed)
}
