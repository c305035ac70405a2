//! The cache's searches and choices on the CPU, which are those of `csrc/embedding/cache/`.
//!
//! An argument that is written may overlap one that is read. So each function first reads what it
//! needs, and writes cells only once no slice of an argument is in use.

use std::array;
use std::cmp::Reverse;

use bytemuck::cast_slice_mut;

use super::cells::Cells;
use super::tags::{CACHE_MISS, HostTags, Tags, WAYS};
use super::usage::{MUST_STAY, Stat, Usage};
use super::{Assignment, Exchanges, Survey};
use crate::embedding::batch::NO_ROW;
use crate::embedding::tables::{Table, TableSet};
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Tensor, parallel};

/// Gives each row its set if it is a miss, and else the number of sets.
pub(super) fn survey(survey: &Survey, sets: &mut [i32]) -> Result<()> {
    let Survey { usage, invalid_row, .. } = *survey;
    let no_set = survey.tags.num_sets() as u32;
    let num_rows = survey.num_rows.indices()?[0].clamp(0, sets.len() as i64) as usize;
    // A finding is a row's set, and a bit for each way that holds the row.
    let mut findings = Tensor::empty(&[sets.len(), 2], DType::I32, Device::Cpu)?;
    let findings: &mut [[u32; 2]] = cast_slice_mut(findings.bytes_mut());
    {
        let (rows, tags) = (survey.rows.indices()?, survey.tags.on_host());
        parallel::fill(findings, HostTags::SEARCH_BYTES, |index| {
            match *rows[..num_rows].get(index).unwrap_or(&NO_ROW) {
                row if row < 0 || row == invalid_row => [no_set, 0],
                row => {
                    let (set, ways) = tags.search(row);
                    [set as u32, ways]
                }
            }
        });
    }

    // SAFETY: the arguments' slices have ended with the block above.
    unsafe {
        if let Some(multiplicities) = survey.multiplicities {
            let rows = survey.rows.indices()?;
            for (&row, &more) in rows[..num_rows].iter().zip(multiplicities.elements::<i32>()) {
                usage.counts.update(row as usize, |count| count.wrapping_add(more.into()));
            }
        }
        for (result, &mut [set, mut ways]) in sets.iter_mut().zip(findings) {
            *result = if ways == 0 { set } else { no_set } as i32;
            while ways != 0 {
                usage.touch(set as usize * WAYS + ways.trailing_zeros() as usize);
                ways &= ways - 1;
            }
        }
        let num_misses = sets.iter().filter(|&&set| set != no_set as i32).count() as i32;
        add_to(usage.stats, Stat::Calls, 1);
        add_to(usage.stats, Stat::Requested, sets.len() as i32);
        add_to(usage.stats, Stat::Distinct, num_rows as i32);
        add_to(usage.stats, Stat::Misses, num_misses);
        // The commit takes off those that get a way.
        add_to(usage.stats, Stat::LeftOut, num_misses);
    }
    Ok(())
}

pub(super) fn plan(assignment: &Assignment, exchanges: &mut Exchanges) -> Result<()> {
    let Assignment { sets, rows, tags, changed, usage } = assignment;
    let (rows, locations) = (rows.indices()?, exchanges.locations.elements_mut::<i32>());
    exchanges.rows.elements_mut().fill(NO_ROW);
    let (arriving, leaving) = exchanges.rows.elements_mut().split_at_mut(rows.len());
    let no_set = (tags.len() / WAYS) as i32;
    let runs = sets.elements::<i32>().chunk_by(|left, right| left == right);
    let mut entries = 0..rows.len();
    for run in runs.take_while(|run| run[0] != no_set) {
        let mut misses = list::of(entries.by_ref().take(run.len()))?;
        // SAFETY: nothing writes the cells meanwhile.
        unsafe {
            let count_at = |entry: usize| usage.count_of(rows[entry]);
            misses.sort_unstable_by_key(|&entry| (Reverse(count_at(entry)), entry));
            let mut ways: [_; WAYS] = array::from_fn(|way| {
                let location = run[0] as usize * WAYS + way;
                let row = tags.get(location).expect("the set exists");
                (usage.worth(location, row), location, row)
            });
            ways.sort_unstable();

            for (entry, (worth, location, resident)) in misses.into_iter().zip(ways) {
                if worth == MUST_STAY || usage.counts.exists() && worth > count_at(entry) {
                    break;
                }
                (locations[entry], arriving[entry]) = (location as i32, rows[entry]);
                if changed.get(location) != Some(0) {
                    leaving[entry] = resident;
                }
            }
        }
    }
    Ok(())
}

pub(super) fn commit(Assignment { tags, changed, usage, .. }: &Assignment, exchanges: &Exchanges) {
    for (location, arriving, _) in exchanges.on_cpu() {
        // SAFETY: one thread does this, and the plan is no argument.
        unsafe {
            tags.update(location, |_| arriving);
            changed.update(location, |_| 0);
            usage.touch(location);
            add_to(usage.stats, Stat::LeftOut, -1);
        }
    }
}

pub fn look_up(
    rows: &Tensor,
    invalid_row: i64,
    tags: &Tags,
    stats: Cells<i32>,
    locations: Cells<i32>,
) -> Result<()> {
    let mut found = Tensor::empty(rows.sizes(), DType::I32, Device::Cpu)?;
    let found = found.elements_mut();
    let num_misses = {
        let (rows, tags) = (rows.indices()?, tags.on_host());
        parallel::fill(found, HostTags::SEARCH_BYTES, |index| match rows[index] {
            row if row == invalid_row => CACHE_MISS,
            row => tags.locate(row),
        });
        let is_miss = |&(&row, &at): &(&i64, &i32)| at == CACHE_MISS && row != invalid_row;
        rows.iter().zip(&*found).filter(is_miss).count()
    };
    // SAFETY: the arguments' slices have ended with the block above.
    unsafe {
        found.iter().enumerate().for_each(|(index, &at)| locations.update(index, |_| at));
        add_to(stats, Stat::LookupMisses, num_misses as i32);
    }
    Ok(())
}

/// `unlocked` has a bit for each location, and starts at zero.
pub fn unlock(locations: &Tensor, locks: Cells<i32>, unlocked: &mut [i32]) -> Result<()> {
    for location in locations.indices()?.iter().map(|&location| location as usize) {
        if let Some(ways) = unlocked.get_mut(location / WAYS) {
            *ways |= 1 << (location % WAYS);
        }
    }
    for at in (0..locks.len()).filter(|at| unlocked[at / WAYS] >> (at % WAYS) & 1 == 1) {
        // SAFETY: the slice of the locations has ended with its loop.
        unsafe { locks.update(at, |count| count.wrapping_sub(1)) };
    }
    Ok(())
}

/// With `changed`, the keys are sorted, and only the first of a run is located and flagged.
pub fn locate_keys(
    keys: &Tensor,
    (tables, first_rows): (&TableSet, &Tensor),
    tags: &Tags,
    changed: Cells<i32>,
    locations: &mut [i32],
) -> Result<()> {
    let (keys, first_rows, tags) = (keys.indices()?, first_rows.indices()?, tags.on_host());
    let (no_key, tables) = (tables.no_key as i64, tables.tables_on_cpu());
    parallel::fill(locations, HostTags::SEARCH_BYTES, |position| {
        let key = keys[position];
        if key == no_key || changed.exists() && keys[..position].ends_with(&[key]) {
            return CACHE_MISS;
        }
        let table = Table::number_of(tables, key);
        match first_rows[table] {
            first_row @ 0.. => tags.locate(first_row + key - tables[table].first_key),
            _ => CACHE_MISS,
        }
    });
    // SAFETY: the flags are a buffer of the module's own, which is no other argument.
    locations.iter().for_each(|&location| unsafe { changed.update(location as usize, |_| 1) });
    Ok(())
}

/// # Safety
/// The caller owes what [`Cells::update`] asks.
unsafe fn add_to(stats: Cells<i32>, stat: Stat, amount: i32) {
    // SAFETY: the caller vouches for the cells.
    unsafe { stats.update(stat as usize, |sum| sum.wrapping_add(amount)) }
}

/// # Safety
/// The caller of each of these owes what [`Cells::update`] asks, for all the cells.
#[expect(unsafe_op_in_unsafe_fn, reason = "each passes on its caller's promise")]
impl Usage<'_> {
    unsafe fn now(&self) -> i64 {
        self.clock.get(0).unwrap_or(self.stamp)
    }

    unsafe fn touch(&self, location: usize) {
        let now = self.now();
        if self.stamps.get(location) != Some(now) {
            self.locks.update(location, |count| count.wrapping_add(1));
        }
        self.stamps.update(location, |_| now);
    }

    unsafe fn count_of(&self, row: i64) -> i64 {
        self.counts.get(row as usize).unwrap_or(0)
    }

    /// Returns the worth of a way that holds this row. The way of the least worth goes first.
    unsafe fn worth(&self, location: usize, row: i64) -> i64 {
        match self.stamps.get(location) {
            _ if self.locks.get(location) > Some(0) => MUST_STAY,
            _ if row < 0 => i64::MIN,
            Some(stamp) if self.now().wrapping_sub(stamp) as usize <= self.num_held => MUST_STAY,
            Some(stamp) if !self.counts.exists() => stamp,
            _ => self.count_of(row),
        }
    }
}
