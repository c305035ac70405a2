//! The counterpart of `serrate.nn.KeyedTable` for Rust programs: indexes in front of [`Tables`].

use std::collections::HashSet;
use std::iter;

use tch::{Device, Kind, Tensor};

use super::engine::TablesConfig;
use super::key_index::KeyIndex;
use super::tables::Tables;
use crate::Error;
use crate::common::check;
use crate::cuda::upload;
use crate::embedding::backward::Hyperparameters;
use crate::embedding::batch::{Bags, IdRule};
use crate::embedding::keyed::index::{EMPTY, Slot};
use crate::embedding::keyed::rows::rows;
use crate::embedding::keyed::tables::{KeyedArgs, MAX_ENTRIES};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::tch::{Input, Output, run, unchanged, undeclared};

const FIRST_CAPACITY: usize = 16;

/// Describes a table that gives each raw 64-bit id a row of its own.
#[derive(Clone, Copy, Debug)]
pub struct KeyedTable {
    /// The number of values in a row.
    pub dim: i64,
    /// Once the table has this many rows, new ids read zeros until some are evicted.
    pub max_rows: Option<usize>,
    /// An id gets its row when training has seen it this many times.
    pub min_count: u32,
    /// This id reads zeros.
    pub padding_id: Option<i64>,
    /// A new row is uniform between this and its negative.
    pub init_range: f64,
    /// A new row depends only on this and its id. It is `<table>.seed` in Python's `state_dict`.
    pub seed: i64,
}

impl KeyedTable {
    /// A table without a limit or a padding id, which admits every id at once.
    pub fn new(dim: i64, seed: i64) -> Self {
        Self { dim, max_rows: None, min_count: 1, padding_id: None, init_range: 0.05, seed }
    }

    fn limit(&self) -> usize {
        self.max_rows.unwrap_or(MAX_ENTRIES - 1)
    }
}

/// Says which rows [`KeyedTables::evict`] frees.
#[derive(Clone, Copy, Debug)]
pub enum Eviction<'a> {
    /// Those that none of the last so many steps has used.
    UnusedFor(u32),
    /// All but this many, of which it keeps the most recently used.
    Keep(usize),
    /// Those of these ids.
    Ids(&'a [i64]),
}

/// A copy of one keyed table. The first four fields are as in Python's `state_dict`.
#[derive(Debug)]
pub struct KeyedState {
    /// The id of each row.
    pub ids: Tensor,
    /// The rows.
    pub weight: Tensor,
    /// The step that last used each row.
    pub last_steps: Tensor,
    /// The id, the count and the last step of each id that waits for a row.
    pub candidates: Tensor,
    /// Each of the optimizer's states for those rows. Without any, a load starts them at zero.
    pub optimizer_states: Vec<Tensor>,
}

/// [`Tables`] that take raw ids, and grow as they need to.
///
/// ```
/// use serrate::embedding::{KeyedTable, KeyedTables, TablesConfig};
/// use tch::{Device, Tensor};
///
/// let specs = [KeyedTable::new(8, 1234)];
/// let mut tables = KeyedTables::new(&specs, &TablesConfig::default(), Device::Cpu)?;
/// let (ids, offsets) = (Tensor::from_slice(&[i64::MIN, -1, -1]), Tensor::from_slice(&[0, 1, 3]));
///
/// tables.admit(&ids, &offsets)?;
/// let output = tables.forward(&ids, &offsets, None)?;
/// tables.backward(&output.ones_like(), &ids, &offsets, None)?;
/// assert_eq!(tables.state(0)?.ids, Tensor::from_slice(&[i64::MIN, -1]));
/// # Ok::<(), serrate::Error>(())
/// ```
#[derive(Debug)]
pub struct KeyedTables {
    /// The next [`backward`](Self::backward) uses these.
    pub hyperparameters: Hyperparameters,
    /// How often [`backward`](Self::backward) has succeeded. A checkpoint needs it.
    pub num_steps: u64,
    specs: Vec<KeyedTable>,
    indexes: Vec<KeyIndex>,
    /// No table has more rows and candidates than these, once the GPU has caught up.
    bounds: Vec<[usize; 2]>,
    /// Their first rows are in use. The others' optimizer states are zero.
    rows: Tables,
    id_rules: Tensor,
}

impl KeyedTables {
    /// Makes tables without ids. Their rows are floats.
    pub fn new(specs: &[KeyedTable], config: &TablesConfig, device: Device) -> Result<Self, Error> {
        let sizes: Vec<_> = specs.iter().map(|spec| [FIRST_CAPACITY as i64, spec.dim]).collect();
        run("KeyedTables::new", || {
            let rows = Tables::that_grow(&sizes, config, device)?;
            ensure!(config.weights_kind != Kind::Uint8, "weights_kind must be a float, got Uint8");
            for spec in specs {
                ensure!(
                    (1..1 << 30).contains(&spec.min_count)
                        && (1..MAX_ENTRIES).contains(&spec.limit()),
                    "min_count must be from 1 to 2^30 - 1, and max_rows to 2^31 - 2, got {spec:?}"
                );
            }
            let rule = |&table: &usize| IdRule::new(Some(table), specs[table].padding_id);
            let rules = list::of(rows.layout().table_of.iter().map(rule))?;
            let words = Tensor::f_from_slice(bytemuck::cast_slice::<_, i64>(&rules))?;
            let index = |spec: &KeyedTable| KeyIndex::new(FIRST_CAPACITY, spec.seed, device);
            Ok(Self {
                hyperparameters: rows.hyperparameters,
                num_steps: 0,
                specs: specs.to_vec(),
                indexes: list::try_collect(specs.iter().map(index))?,
                bounds: vec![[0; 2]; specs.len()],
                id_rules: words.f_view([-1, IdRule::WORDS as i64])?.f_to(device)?,
                rows,
            })
        })
    }

    /// Counts the ids of a training batch, and gives new ones their rows in the batch's order.
    ///
    /// This waits for the GPU unless every table has room for all the ids that it may have been sent.
    pub fn admit(&mut self, indices: &Tensor, offsets: &Tensor) -> Result<(), Error> {
        run("KeyedTables::admit", || {
            let mut counts = vec![indices.numel(); self.specs.len()];
            if (0..counts.len()).any(|table| self.lacks_room(table, counts[table])) {
                counts = self.counts_of(indices, offsets)?;
                self.make_room(&counts)?;
            }
            for (table, count) in counts.into_iter().enumerate() {
                self.bounds[table] = self.needs(table, count);
            }
            let min_counts: Vec<_> = self.specs.iter().map(|spec| spec.min_count.into()).collect();
            self.rows_of(indices, offsets, Some(&min_counts)).map(drop)
        })
    }

    /// Looks the ids up as [`Tables::forward`] does. One that has no row reads zeros.
    pub fn forward(
        &self,
        indices: &Tensor,
        offsets: &Tensor,
        per_sample_weights: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        let rows = run("KeyedTables::forward", || self.rows_of(indices, offsets, None))?;
        self.rows.forward(&rows, offsets, per_sample_weights)
    }

    /// Updates the rows that these ids have, as [`Tables::backward`] does. That is one step.
    pub fn backward(
        &mut self,
        grad_output: &Tensor,
        indices: &Tensor,
        offsets: &Tensor,
        per_sample_weights: Option<&Tensor>,
    ) -> Result<(), Error> {
        let admits_none = vec![0; self.specs.len()];
        let rows =
            run("KeyedTables::backward", || self.rows_of(indices, offsets, Some(&admits_none)))?;
        (self.rows.hyperparameters, self.rows.num_steps) = (self.hyperparameters, self.num_steps);
        self.rows.backward(grad_output, &rows, offsets, per_sample_weights)?;
        self.num_steps = self.rows.num_steps;
        Ok(())
    }

    /// Makes room for this many rows in all.
    pub fn reserve(&mut self, table: usize, rows: usize) -> Result<(), Error> {
        run("KeyedTables::reserve", || {
            let limit = self.spec(table)?.limit();
            ensure!(rows <= limit, "rows must be at most {limit}, got {rows}");
            self.grow(&[(table, [rows, 0])])
        })
    }

    /// Returns how often an id has found no room in a table. A batch counts each id once.
    pub fn num_refused(&self, table: usize) -> Result<i64, Error> {
        run("KeyedTables::num_refused", || {
            self.spec(table)?;
            Ok(self.indexes[table].counters()?.num_refused)
        })
    }

    /// Frees rows with their optimizer state, and returns their ids. The counts of the ids that wait
    /// for a row are dropped by the same rule.
    pub fn evict(&mut self, table: usize, eviction: Eviction) -> Result<Tensor, Error> {
        run("KeyedTables::evict", || {
            self.spec(table)?;
            let entries = self.indexes[table].entries()?;
            let (rows, candidates) = entries.split_at(entries.partition_point(|it| it.row >= 0));
            let [is_kept, is_counted] = [rows, candidates].map(|it| self.survivors(it, eviction));
            let count = is_kept.iter().filter(|&&is_kept| is_kept).count();

            // The last rows fill the gaps.
            let mut last = (count..rows.len()).filter(|&row| is_kept[row]);
            let source = |row| if is_kept[row] { row } else { last.next().expect("it has one") };
            let sources = list::of((0..count).map(source))?;
            let moved = sources.iter().zip(0..).map(|(&source, row)| Slot { row, ..rows[source] });
            let counted =
                iter::zip(candidates, is_counted).filter_map(|(&it, is)| is.then_some(it));
            let sources = self.upload(sources.iter().map(|&source| source as i64))?;
            let parts = self.parts_of(table).map(|part| Ok(part.f_index_select(0, &sources)?));
            self.replace(table, &list::collect(moved.chain(counted))?, &list::try_collect(parts)?)?;
            self.upload(iter::zip(rows, is_kept).filter(|(_, is_kept)| !is_kept).map(|it| it.0.id))
        })
    }

    /// Sets the rows of these distinct ids, and adds the ids that are new. With
    /// [`Eviction::Ids`] before it, this applies the `changes` of a table that trains in Python.
    pub fn assign(&mut self, table: usize, ids: &Tensor, weight: &Tensor) -> Result<(), Error> {
        run("KeyedTables::assign", || {
            let (spec, count) = (*self.spec(table)?, ids.numel());
            ensure!(spec.min_count == 1, "the table must have a min_count of 1");
            check::sizes("weight", &weight.own("weight")?, &[count, spec.dim as usize])?;
            let num_new = self.indexes[table].find(ids)?.f_lt(0)?.f_sum(None)?.f_int64_value(&[])?;
            let num_rows = (self.indexes[table].counters()?.num_rows + num_new) as usize;
            ensure!(num_rows <= spec.limit(), "ids must fit in {} rows", spec.limit());
            self.grow(&[(table, [num_rows, 0])])?;
            self.bounds[table] = [num_rows, 0];

            let rule: [i64; IdRule::WORDS] = bytemuck::cast(IdRule::new(Some(table), None));
            let rules = self.upload(rule)?.f_unsqueeze(0)?;
            let (offsets, min_counts) =
                (self.upload([0, count as i64])?, vec![1; self.specs.len()]);
            let rows = self.rows_by(&rules, ids, &offsets, Some(&min_counts))?;
            let mut target = self.rows.weights().swap_remove(table);
            let weight = weight.f_to_other(&target, false, false)?;
            Ok(target.f_index_copy_(0, &rows.f_to_kind(Kind::Int64)?, &weight).map(drop)?)
        })
    }

    /// Copies all that a checkpoint needs of one table. This waits for the GPU.
    pub fn state(&self, table: usize) -> Result<KeyedState, Error> {
        run("KeyedTables::state", || {
            self.spec(table)?;
            let entries = self.indexes[table].entries()?;
            let (rows, candidates) = entries.split_at(entries.partition_point(|it| it.row >= 0));
            let last_step = |slot: &Slot| self.num_steps as i64 - i64::from(self.age_of(slot));
            let words = |it: &Slot| [it.id, (EMPTY - it.row).into(), last_step(it)];
            let used = |part: Tensor| Ok(part.f_narrow(0, 0, rows.len() as i64)?.copy());
            let mut parts = list::try_collect(self.parts_of(table).map(used))?;
            Ok(KeyedState {
                ids: self.upload(rows.iter().map(|slot| slot.id))?,
                weight: parts.remove(0),
                last_steps: self.upload(rows.iter().map(last_step))?,
                candidates: self.upload(candidates.iter().flat_map(words))?.f_view([-1, 3])?,
                optimizer_states: parts,
            })
        })
    }

    /// Replaces one table, whatever its size. Set [`num_steps`](Self::num_steps) too.
    pub fn load(&mut self, table: usize, state: &KeyedState) -> Result<(), Error> {
        run("KeyedTables::load", || {
            let spec = *self.spec(table)?;
            let entries = state.entries(&spec)?;
            let given = || iter::once(&state.weight).chain(&state.optimizer_states);
            let num_parts = self.parts_of(table).count();
            ensure!(
                [1, num_parts].contains(&given().count()),
                "optimizer_states must have {} entries or none",
                num_parts - 1
            );
            for (part, given) in iter::zip(self.parts_of(table), given()) {
                let expected = [&state.ids.size()[..], &part.size()[1..]].concat();
                let actual = given.size();
                ensure!(actual == expected, "rows must have shape {expected:?}, got {actual:?}");
            }
            let num_rows = state.ids.numel();
            self.grow(&[(table, [num_rows, entries.len() - num_rows])])?;
            self.replace(table, &entries, &list::collect(given().map(Tensor::detach))?)
        })
    }
}

/// What the methods above share.
impl KeyedTables {
    fn spec(&self, table: usize) -> Result<&KeyedTable> {
        check::below("table", table as i64, self.specs.len()).map(|table| &self.specs[table])
    }

    /// Yields the weights, and then each of the optimizer's states.
    fn parts_of(&self, table: usize) -> impl Iterator<Item = Tensor> + use<> {
        let parts = iter::once(self.rows.weights()).chain(self.rows.optimizer_states());
        parts.map(move |mut tables| tables.swap_remove(table))
    }

    fn upload(&self, words: impl IntoIterator<Item = i64>) -> Result<Tensor> {
        Ok(Tensor::f_from_slice(&list::collect(words)?)?.f_to(self.id_rules.device())?)
    }

    fn rows_of(
        &self,
        ids: &Tensor,
        offsets: &Tensor,
        min_counts: Option<&[i64]>,
    ) -> Result<Tensor> {
        self.rows_by(&self.id_rules, ids, offsets, min_counts)
    }

    /// Without `min_counts`, no id is stamped either.
    fn rows_by(
        &self,
        id_rules: &Tensor,
        ids: &Tensor,
        offsets: &Tensor,
        min_counts: Option<&[i64]>,
    ) -> Result<Tensor> {
        let shared = |part: fn(&KeyIndex) -> &Tensor| {
            list::try_collect(self.indexes.iter().map(|index| undeclared(part(index), "an index")))
        };
        let (weights, zeros) = (self.rows.weights(), vec![0; self.specs.len()]);
        let tables = KeyedArgs {
            indexes: &shared(|index| &index.slots)?,
            counters: &shared(|index| &index.counters)?,
            reports: &shared(|index| &index.report)?,
            weights: &list::try_collect(weights.iter().map(|it| undeclared(it, "a table")))?,
            max_rows: &list::of(self.specs.iter().map(|spec| spec.limit() as i64))?,
            min_counts: min_counts.unwrap_or(&zeros),
            num_sent: &zeros,
            init_ranges: &list::of(self.specs.iter().map(|spec| spec.init_range))?,
        };
        let (ids, offsets) = (&ids.own("indices")?, &offsets.own("offsets")?);
        let step =
            min_counts.map(|_| upload(&[self.num_steps as i64], ids.device())).transpose()?;
        rows(tables, ids, offsets, &id_rules.own("id_rules")?, None, step.as_ref())
            .map(Output::into_tch)
    }

    /// Returns the most rows and candidates that a table has after so many more ids.
    fn needs(&self, table: usize, count: usize) -> [usize; 2] {
        let ([rows, candidates], spec) = (self.bounds[table], &self.specs[table]);
        [(rows + count).min(spec.limit()), if spec.min_count > 1 { candidates + count } else { 0 }]
    }

    fn room(&self, table: usize) -> [usize; 2] {
        let capacity = self.rows.layout().tables[table].num_rows;
        [capacity, self.indexes[table].room() - capacity]
    }

    fn lacks_room(&self, table: usize, count: usize) -> bool {
        iter::zip(self.needs(table, count), self.room(table)).any(|(needed, room)| needed > room)
    }

    /// Returns the number of ids that each table has in a batch.
    fn counts_of(&self, ids: &Tensor, offsets: &Tensor) -> Result<Vec<usize>> {
        let (ids, offsets) = (ids.own("indices")?, offsets.own("offsets")?);
        let table_of = &self.rows.layout().table_of;
        let batch_size = Bags::new(&ids, &offsets, table_of.len(), ids.device())?.batch_size;
        let (offsets, mut counts) = (offsets.to_host()?, vec![0; self.specs.len()]);
        let offsets = offsets.indices()?;
        let start = |feature: usize| (offsets[feature * batch_size] as usize).min(ids.numel());
        for (feature, &table) in table_of.iter().enumerate() {
            counts[table] += start(feature + 1).saturating_sub(start(feature));
        }
        Ok(counts)
    }

    /// A table grows by half at least, so that copying costs little for each row.
    fn make_room(&mut self, counts: &[usize]) -> Result<()> {
        let mut wanted = Vec::new();
        for (table, &count) in counts.iter().enumerate() {
            let counters = self.indexes[table].counters()?;
            self.bounds[table] = [counters.num_rows, counters.num_candidates].map(|it| it as usize);
            if self.lacks_room(table, count) {
                let [rows, candidates] = self.needs(table, count).map(|needed| needed + needed / 2);
                wanted.push((table, [rows.min(self.specs[table].limit()), candidates]));
            }
        }
        self.grow(&wanted)
    }

    /// Gives tables room for so many rows and candidates. It allocates all before it changes any.
    fn grow(&mut self, wanted: &[(usize, [usize; 2])]) -> Result<()> {
        let mut capacities = list::of((0..self.specs.len()).map(|table| self.room(table)[0]))?;
        let mut indexes = Vec::new();
        for &(table, [rows, candidates]) in wanted {
            capacities[table] = capacities[table].max(rows);
            let room = capacities[table] + self.room(table)[1].max(candidates);
            check::below("a table's rows and candidates", room as i64, MAX_ENTRIES)?;
            if room > self.indexes[table].room() {
                indexes.push((table, self.indexes[table].with_room(room)?));
            }
        }
        self.rows.grow(&capacities)?;
        indexes.into_iter().for_each(|(table, index)| self.indexes[table] = index);
        Ok(())
    }

    fn age_of(&self, slot: &Slot) -> u32 {
        (self.num_steps as u32).wrapping_sub(slot.stamp)
    }

    fn survivors(&self, entries: &[Slot], eviction: Eviction) -> Vec<bool> {
        match eviction {
            Eviction::UnusedFor(steps) => {
                entries.iter().map(|it| self.age_of(it) <= steps).collect()
            }
            Eviction::Keep(count) => {
                let mut by_age: Vec<_> = (0..entries.len()).collect();
                by_age.sort_by_key(|&number| self.age_of(&entries[number]));
                let mut is_kept = vec![false; entries.len()];
                by_age.into_iter().take(count).for_each(|number| is_kept[number] = true);
                is_kept
            }
            Eviction::Ids(ids) => {
                let ids: HashSet<_> = ids.iter().collect();
                entries.iter().map(|slot| !ids.contains(&slot.id)).collect()
            }
        }
    }

    /// Gives a table these entries, and the rows of its first parts. All else becomes zero.
    fn replace(&mut self, table: usize, entries: &[Slot], parts: &[Tensor]) -> Result<()> {
        let (old, num_rows) = (&self.indexes[table], parts[0].size()[0]);
        self.indexes[table] = old.with_entries(entries)?;
        self.bounds[table] = [num_rows as usize, entries.len() - num_rows as usize];
        for (number, mut part) in self.parts_of(table).enumerate() {
            let used = part.f_zero_()?.f_narrow(0, 0, num_rows)?;
            parts.get(number).map(|rows| used.shallow_clone().f_copy_(rows)).transpose()?;
        }
        Ok(())
    }
}

impl KeyedState {
    fn entries(&self, spec: &KeyedTable) -> Result<Vec<Slot>> {
        let read = |name, tensor: &Tensor, sizes: &[usize]| -> Result<Vec<i64>> {
            let tensor = tensor.own(name)?.to_host()?;
            check::sizes(name, &tensor, sizes)?;
            Ok(check::int64s(name, &tensor)?.elements().to_vec())
        };
        let (count, limit) = (self.ids.numel(), spec.limit());
        ensure!(count <= limit, "ids must be at most max_rows, {limit}, got {count}");
        let ids = read("ids", &self.ids, &[count])?;
        let last_steps = read("last_steps", &self.last_steps, &[count])?;
        let candidates = read("candidates", &self.candidates, &[self.candidates.numel() / 3, 3])?;

        let slot = |id, row, last_step: i64| Slot { id, row, stamp: last_step as u32 };
        let rows = iter::zip(ids, last_steps).zip(0..).map(|((id, last), row)| slot(id, row, last));
        let waiting = candidates.as_chunks().0.iter().filter(|_| spec.min_count > 1);
        let waiting = waiting.map(|&[id, count, last]| {
            slot(id, EMPTY - count.clamp(1, spec.min_count.into()) as i32, last)
        });
        let entries = list::collect(rows.chain(waiting))?;
        let distinct: HashSet<_> = entries.iter().map(|slot| slot.id).collect();
        ensure!(distinct.len() == entries.len(), "ids must be distinct");
        Ok(entries)
    }
}

unchanged!(KeyedTables, KeyedState);
