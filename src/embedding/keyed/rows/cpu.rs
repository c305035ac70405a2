//! All threads search, and then one admits the new ids.

use std::collections::HashMap;

use super::Search;
use crate::embedding::batch::{IdRule, NO_ROW};
use crate::embedding::keyed::index::{EMPTY, SEARCH_BYTES, Slot};
use crate::embedding::keyed::tables::Checked;
use crate::embedding::tables::MAX_DIM;
use crate::error::Result;
use crate::list;
use crate::torch::{Tensor, parallel};

/// The ids of a feature that has a table to search.
struct Feature {
    start: usize,
    rule: IdRule,
    table: Option<usize>,
}

/// The distinct ids that one table has missed.
#[derive(Default)]
struct Newcomers {
    /// They are in the order of the batch.
    ids: Vec<i64>,
    /// An id has its number of copies at first, and its row in the end.
    values: HashMap<i64, i64>,
}

pub(super) fn rows(search: &Search, output: &mut Tensor) -> Result<()> {
    let (ids, features) = (search.bags.ids.indices()?, features_of(search)?);
    let feature_at = |position| &features[features.partition_point(|it| it.start <= position) - 1];
    let step = search.step.map(|step| step.elements::<i64>()[0] as u32);
    let indexes = list::of(search.tables.iter().map(|it| (it.index.on_cpu(), it.raw.capacity)))?;

    let mut rows = list::of(std::iter::repeat_n(NO_ROW, ids.len()))?;
    parallel::fill(&mut rows, SEARCH_BYTES, |position| {
        let (Feature { rule, table, .. }, id) = (feature_at(position), ids[position]);
        let Some(table) = table.filter(|_| !rule.is_padding(id)) else {
            return if rule.is_raw() { NO_ROW } else { id };
        };
        let (index, capacity) = indexes[table];
        match index.find(id).filter(|(_, slot)| (slot.row as usize) < capacity) {
            Some((number, slot)) => {
                if let Some(stamp) = step.filter(|&step| step != slot.stamp) {
                    index.set(number, Slot { stamp, ..slot });
                }
                slot.row.into()
            }
            None => NO_ROW,
        }
    });

    let missed = (0..ids.len()).filter(|&position| search.admits && rows[position] == NO_ROW);
    let misses = list::collect(missed.filter_map(|position| {
        let Feature { rule, table, .. } = feature_at(position);
        let table = table.filter(|&table| search.tables[table].raw.min_count > 0)?;
        (!rule.is_padding(ids[position])).then_some((position, table))
    }))?;
    let mut newcomers = list::of(search.tables.iter().map(|_| Newcomers::default()))?;
    for &(position, table) in &misses {
        newcomers[table].add(ids[position])?;
    }
    for (table, newcomers) in search.tables.iter().zip(&mut newcomers) {
        if let Some(step) = step.filter(|_| table.raw.min_count > 0) {
            newcomers.admit(table, step);
        }
    }
    for (position, table) in misses {
        rows[position] = newcomers[table].values[&ids[position]];
    }
    parallel::fill_indices(output, 2 * size_of::<i64>(), |position| rows[position]);
    Ok(())
}

fn features_of(search: &Search) -> Result<Vec<Feature>> {
    let (offsets, mut start) = (search.bags.offsets.indices()?, 0);
    list::of((0..search.bags.num_features).map(|number| {
        if number > 0 {
            start = offsets[number * search.bags.batch_size].max(start);
        }
        let rule = search.rules.of(number, None);
        let is_unsound = search.are_unsound.as_ref().is_some_and(|all| all.bytes()[number] != 0);
        let table = Some(rule.keyed_table as usize);
        let table = table.filter(|&table| table < search.tables.len() && !is_unsound);
        Feature { start: start as usize, rule, table }
    }))
}

impl Newcomers {
    fn add(&mut self, id: i64) -> Result<()> {
        list::reserve_in_map(&mut self.values, 1)?;
        let count = self.values.entry(id).or_default();
        *count += 1;
        if *count == 1 { list::push(&mut self.ids, id) } else { Ok(()) }
    }

    /// If the new candidates do not all fit, none of them is remembered.
    fn admit(&mut self, table: &Checked, stamp: u32) {
        let (index, mut counters) = (table.index.on_cpu(), table.counters());
        let (min_count, max_rows) = (i64::from(table.raw.min_count), table.raw.max_rows as i64);
        let candidate = |id: i64| index.find(id).filter(|_| min_count > 1);
        let is_new = |id: &&i64| min_count > 1 && candidate(**id).is_none();
        let num_new = self.ids.iter().filter(is_new).count() as i64;
        let has_room = counters.num_candidates <= table.raw.max_candidates as i64 - num_new;
        let counter =
            if has_room { &mut counters.num_candidates } else { &mut counters.num_refused };
        *counter = counter.wrapping_add(num_new);
        counters.num_rows = counters.num_rows.clamp(0, table.raw.capacity as i64);

        let (mut buffer, mut num_promoted) = ([0.0; MAX_DIM], 0);
        for &id in &self.ids {
            let (value, known) = (self.values.get_mut(&id).expect("it was added"), candidate(id));
            let earlier = known.map_or(0, |(_, slot)| i64::from(EMPTY) - i64::from(slot.row));
            let count = (*value + earlier).min(min_count);
            *value = NO_ROW;
            if count == min_count && counters.num_rows < max_rows {
                table.initialise(counters.num_rows as usize, id, &mut buffer);
                (*value, counters.num_rows) = (counters.num_rows, counters.num_rows + 1);
            } else if count == min_count {
                counters.num_refused = counters.num_refused.wrapping_add(1);
            }

            let has_row = *value != NO_ROW;
            let is_candidate = min_count > 1 && (known.is_some() || has_room);
            let row = if has_row { *value } else { i64::from(EMPTY) - count } as i32;
            match known {
                Some((number, _)) => index.set(number, Slot { id, row, stamp }),
                None if is_candidate || has_row => index.insert(Slot { id, row, stamp }),
                None => {}
            }
            num_promoted += i64::from(is_candidate && has_row);
        }
        table.publish(counters, num_promoted);
    }
}
