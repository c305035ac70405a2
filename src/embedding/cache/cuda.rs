//! Launches the cache's searches and choices.

use super::cells::Cells;
use super::tags::{Strided, TagMatrix, Tags};
use super::usage::UsageRecord;
use super::{Assignment, Exchanges, Survey};
use crate::cuda::{self, Indices};
use crate::embedding::batch::{Bags, NO_ROW};
use crate::embedding::tables::{TableList, TableSet};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/cache/assign.cu");
cuda::declarations!("embedding/cache/linearize.cu");
cuda::declarations!("embedding/cache/locations.cu");
cuda::declarations!("embedding/cache/lookup.cu");
cuda::declarations!("embedding/cache/survey.cu");

pub(super) fn survey(gpu: i32, survey: &Survey, sets: &mut Tensor) -> Result<()> {
    let args = SurveyArgs {
        rows: Indices::of(survey.rows),
        num_rows: Indices::of(survey.num_rows),
        multiplicities: Indices::optional(survey.multiplicities),
        invalid_row: survey.invalid_row,
        tags: survey.tags.on_device(),
        usage: survey.usage.on_device(),
        sets: sets.as_mut_ptr(),
    };
    // SAFETY: shapes, dtypes and devices have been checked, and any row hashes to a set.
    unsafe { cuda::launch(gpu, serrate_cache_survey, &args) }
}

pub(super) fn plan(gpu: i32, assignment: &Assignment, exchanges: &mut Exchanges) -> Result<()> {
    cuda::fill(gpu, &mut exchanges.rows, NO_ROW as u8)?;
    // SAFETY: the sets are those of these tags, and the lists have room for each.
    unsafe { cuda::launch(gpu, serrate_cache_plan, &AssignArgs::of(assignment, exchanges)) }
}

pub(super) fn commit(gpu: i32, assignment: &Assignment, exchanges: &Exchanges) -> Result<()> {
    // SAFETY: the plan's locations are those of these tags, and the kernel only reads the plan.
    unsafe { cuda::launch(gpu, serrate_cache_commit, &AssignArgs::of(assignment, exchanges)) }
}

impl AssignArgs {
    fn of(assignment: &Assignment, exchanges: &Exchanges) -> Self {
        let arriving = exchanges.rows.as_ptr().cast_mut();
        Self {
            sets: Indices::of(assignment.sets),
            rows: Indices::of(assignment.rows),
            tags: assignment.tags.0,
            changed: assignment.changed.0,
            usage: assignment.usage.on_device(),
            locations: exchanges.locations.as_ptr().cast_mut(),
            arriving,
            leaving: arriving.wrapping_add(assignment.rows.numel() * size_of::<i64>()),
        }
    }
}

pub fn linearize(
    gpu: i32,
    (bags, first_bags): (Bags, Option<&Tensor>),
    first_rows: &Tensor,
    first_position: usize,
    rows: &mut Tensor,
) -> Result<()> {
    let (offsets, first_bags) = (Indices::of(bags.offsets), Indices::optional(first_bags));
    let args = CacheLinearizeArgs {
        ids: Indices::of(bags.ids),
        starts: FeatureStarts { offsets, first_bags, batch_size: bags.batch_size },
        first_rows: Indices::of(first_rows),
        first_position,
        rows: rows.as_mut_ptr(),
    };
    // SAFETY: all are on `gpu`, with an entry for each id or feature. The kernel clamps bags.
    unsafe { cuda::launch(gpu, serrate_cache_linearize, &args) }
}

pub fn look_up(
    gpu: i32,
    (rows, num_rows): (&Tensor, Option<&Tensor>),
    invalid_row: i64,
    tags: &Tags,
    stats: Cells<i32>,
    locations: Cells<i32>,
) -> Result<()> {
    let args = CacheLookupArgs {
        rows: Indices::of(rows),
        num_rows: Indices::optional(num_rows),
        invalid_row,
        tags: tags.on_device(),
        stats: stats.0,
        locations: locations.0,
    };
    // SAFETY: shapes, dtypes and devices have been checked, and any row hashes to a set.
    unsafe { cuda::launch(gpu, serrate_cache_lookup, &args) }
}

pub fn unlock(
    gpu: i32,
    locations: &Tensor,
    locks: Cells<i32>,
    unlocked: &mut Tensor,
) -> Result<()> {
    let (locations, unlocked) = (Indices::of(locations), unlocked.as_mut_ptr());
    let args = UnlockArgs { locations, locks: locks.0, unlocked };
    // SAFETY: there is a word for each set, and the kernel checks the locations.
    unsafe { cuda::launch(gpu, serrate_cache_unlock, &args) }
}

pub fn locate_keys(
    gpu: i32,
    keys: &Tensor,
    (tables, first_rows): (&TableSet, &Tensor),
    tags: &Tags,
    changed: Cells<i32>,
    locations: &mut Tensor,
) -> Result<()> {
    let args = LocationsArgs {
        keys: Indices::of(keys),
        tables: tables.list(),
        first_rows: Indices::of(first_rows),
        tags: tags.on_device(),
        changed: changed.0,
        locations: locations.as_mut_ptr(),
    };
    // SAFETY: there is a first row for each table, and a location for each key.
    unsafe { cuda::launch(gpu, serrate_entry_locations, &args) }
}
