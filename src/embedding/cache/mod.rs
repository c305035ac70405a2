//! The row cache, which keeps the rows in use of tables in the host's memory on the GPU.
//! `csrc/embedding/cache/tags.cuh` describes its layout.
//!
//! A *row* is numbered through all cached tables. To take in a batch, the cache finds its distinct
//! rows, surveys which of them it lacks, assigns those a way each, and then moves them.

#[allow(unsafe_code)]
mod cells;
#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;
pub mod lookup;
mod module;
mod moves;
pub mod ops;
pub mod rows;
pub mod tags;
mod usage;

use self::cells::Cells;
use self::moves::{Directory, PartTensors, Store};
use self::tags::Tags;
use self::usage::Usage;
use super::index::unique::distinct;
use crate::common::check;
use crate::common::sort::Sort;
use crate::error::Result;
use crate::torch::{DType, Device, InPlace, Op, Tensor};

pub const OPS: &[Op] = &[
    lookup::LINEARIZE,
    lookup::LOOK_UP,
    lookup::UNLOCK,
    module::ROWS,
    module::POPULATE,
    module::WRITE_BACK,
    ops::FIND_UNCACHED,
    ops::LRU_POPULATE,
    ops::LFU_POPULATE,
    ops::FLUSH,
];

struct Cache<'a> {
    tags: Tags<'a>,
    /// These are the same tags, to be written.
    ways: Cells<'a, i64>,
    /// Each location has a flag. Without these, any row may have changed.
    changed: Cells<'a, i32>,
    usage: Usage<'a>,
    store: Store<'a>,
}

impl<'a> Cache<'a> {
    /// The new cache keeps no record of use.
    fn new(
        directory: Directory<'a>,
        parts: impl IntoIterator<Item = PartTensors<'a>>,
        state: &'a InPlace,
        seed: Option<&'a Tensor>,
    ) -> Result<Self> {
        let tags = Tags::new(state, state.device())?;
        Ok(Self {
            ways: Cells::of_ways(Tags::NAME, state, tags.num_sets(), state.device())?,
            changed: Cells::default(),
            usage: Usage::default(),
            store: Store::new(directory, parts, &tags, seed)?,
            tags,
        })
    }

    fn device(&self) -> Device {
        self.tags.rows().device()
    }

    /// Makes the policy LFU. The last count is that of the ids without a row.
    fn count_in(&mut self, name: &str, counts: &'a InPlace) -> Result<()> {
        self.usage.counts =
            Cells::of_vector(name, counts, self.store.num_rows() + 1, self.device())?;
        Ok(())
    }

    fn write_back(&self) -> Result<()> {
        self.store.write_back(&self.tags)
    }

    /// Takes in as many of `rows` as find a way. The number of rows means none, and so does -1.
    fn populate(&self, rows: &Tensor) -> Result<()> {
        check::indices("linear_cache_indices", rows, self.device())?;
        if rows.is_empty() {
            return Ok(());
        }
        let Self { tags, ways, changed, usage, store } = self;
        let invalid_row = store.num_rows() as i64;
        let (rows, num_rows, multiplicities, _) =
            distinct(rows, invalid_row, usage.counts.exists(), false)?;
        let (rows, num_rows, multiplicities) = (&rows, &num_rows, multiplicities.as_ref());

        let survey = Survey { rows, num_rows, multiplicities, invalid_row, tags, usage };
        let (sets, rows) = &survey.sorted_by_set()?;
        let assignment = Assignment { sets, rows, tags: *ways, changed: *changed, usage };
        let exchanges = assignment.plan()?;
        store.exchange(&exchanges, || assignment.commit(&exchanges))
    }
}

/// Finds the rows that the cache lacks, and records the use of all.
struct Survey<'a> {
    rows: &'a Tensor,
    /// Its one entry says how many of the rows count.
    num_rows: &'a Tensor,
    /// They come with `usage.counts`, and then the rows are no argument of the op.
    multiplicities: Option<&'a Tensor>,
    invalid_row: i64,
    tags: &'a Tags<'a>,
    usage: &'a Usage<'a>,
}

impl Survey<'_> {
    /// Returns sets and rows: first the misses by set, and then all else with the number of sets.
    fn sorted_by_set(&self) -> Result<(Tensor, Tensor)> {
        let mut sets = Tensor::empty(self.rows.sizes(), DType::I32, self.rows.device())?;
        match sets.device() {
            _ if sets.is_empty() => {}
            Device::Cpu => cpu::survey(self, sets.elements_mut())?,
            Device::Cuda(gpu) => cuda::survey(gpu, self, &mut sets)?,
        }
        Sort::up_to(&sets, self.tags.num_sets() as u64).pairs(self.rows)
    }
}

/// Gives a survey's misses their ways. The sets and the rows are no arguments of the op.
struct Assignment<'a> {
    sets: &'a Tensor,
    rows: &'a Tensor,
    tags: Cells<'a, i64>,
    changed: Cells<'a, i32>,
    usage: &'a Usage<'a>,
}

impl Assignment<'_> {
    /// Changes nothing in the cache.
    fn plan(&self) -> Result<Exchanges> {
        let (len, device) = (self.rows.numel(), self.rows.device());
        let mut exchanges = Exchanges {
            locations: Tensor::empty(&[len], DType::I32, device)?,
            rows: Tensor::empty(&[2 * len], DType::I64, device)?,
        };
        match device {
            Device::Cpu => cpu::plan(self, &mut exchanges)?,
            Device::Cuda(gpu) => cuda::plan(gpu, self, &mut exchanges)?,
        }
        Ok(exchanges)
    }

    /// Makes the tags say that the planned rows have arrived. It allocates nothing.
    fn commit(&self, exchanges: &Exchanges) -> Result<()> {
        match self.rows.device() {
            Device::Cpu => cpu::commit(self, exchanges),
            Device::Cuda(gpu) => cuda::commit(gpu, self, exchanges)?,
        }
        Ok(())
    }
}

/// In an exchange a row arrives at a location, and another may have to be written back from there.
struct Exchanges {
    /// A location stays unwritten where no row arrives.
    locations: Tensor,
    /// The row that arrives in each, and then the row that leaves in each. Either may be `NO_ROW`.
    rows: Tensor,
}

impl Exchanges {
    /// Yields the location, the arriving row and the leaving row of those that take place.
    fn on_cpu(&self) -> impl Iterator<Item = (usize, i64, i64)> {
        let locations = self.locations.elements::<i32>();
        let (arriving, leaving) = self.rows.elements::<i64>().split_at(locations.len());
        let placed = (0..locations.len()).filter(|&entry| arriving[entry] >= 0);
        placed.map(|entry| (locations[entry] as usize, arriving[entry], leaving[entry]))
    }
}
