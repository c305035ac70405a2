//! The row cache, which keeps the rows in use of tables in the host's memory on the GPU.
//! `csrc/embedding/cache/tags.cuh` describes its layout.
//!
//! A *row* is numbered through all cached tables. To take in a batch, the cache finds its distinct
//! rows, surveys which of them it lacks, assigns those a way each, and then moves them.

#[cfg(feature = "tch")]
pub mod api;
mod assign;
mod cells;
mod linearize;
mod lookup;
mod module;
mod moves;
mod ops;
mod survey;
mod tags;
mod usage;

pub use cells::Cells;
pub use tags::{DeviceTags, HostTags, MISS, Tags};

use self::assign::Assignment;
use self::moves::{Directory, Store};
use self::survey::Survey;
use self::usage::Usage;
use super::index::unique::distinct;
use crate::common::check;
use crate::common::sort::Sort;
use crate::error::Result;
use crate::torch::{Device, InPlace, Op, Tensor};

pub const OPS: &[Op] = &[
    linearize::LINEARIZE,
    lookup::LOOK_UP,
    lookup::UNLOCK,
    module::ROWS,
    module::POPULATE,
    module::WRITE_BACK,
    ops::LRU_POPULATE,
    ops::LFU_POPULATE,
    ops::FLUSH,
    survey::FIND_UNCACHED,
];

struct Cache<'a> {
    tags: Tags<'a>,
    /// The same, to be written.
    ways: Cells<'a, i64>,
    /// Per location. Without these, any row may have changed.
    changed: Cells<'a, i32>,
    usage: Usage<'a>,
    store: Store<'a>,
}

impl<'a> Cache<'a> {
    /// With no record of use. [`Directory`] and [`Store`] explain the arguments.
    fn new(
        directory: [&'a Tensor; 3],
        parts: impl IntoIterator<Item = (&'a InPlace, &'a Tensor, &'a InPlace)>,
        state: &'a InPlace,
        seed: Option<&'a Tensor>,
    ) -> Result<Self> {
        let device = state.device();
        let tags = Tags::new(state, device)?;
        Ok(Self {
            ways: Cells::of_ways(Tags::NAME, state, tags.num_sets(), device)?,
            changed: Cells::default(),
            usage: Usage::default(),
            store: Store::new(Directory::new(directory, device)?, parts, &tags, seed)?,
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
            distinct(rows, invalid_row, usage.counts.exist(), false)?;
        let (rows, num_rows, multiplicities) = (&rows, &num_rows, multiplicities.as_ref());

        let sets = Survey { rows, num_rows, multiplicities, invalid_row, tags, usage }.sets()?;
        let (sets, rows) = &Sort::up_to(&sets, tags.num_sets() as u64).pairs(rows)?;
        let assignment = Assignment { sets, rows, tags: *ways, changed: *changed, usage };
        let exchanges = assignment.plan()?;
        store.exchange(&exchanges, || assignment.commit(&exchanges))
    }
}
