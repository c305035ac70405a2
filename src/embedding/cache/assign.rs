//! Gives a batch's misses their ways, with the choices of `csrc/embedding/cache/assign.cu`.

use std::array;
use std::cmp::Reverse;

use super::cells::Cells;
use super::tags::{NO_ROW, WAYS};
use super::usage::{Stat, Usage};
use crate::common::list;
use crate::cuda::{self, Indices, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

/// None of its tensors is an argument of the op.
pub struct Assignment<'a> {
    /// A survey's, sorted.
    pub sets: &'a Tensor,
    /// In the same order.
    pub rows: &'a Tensor,
    pub tags: Cells<'a, i64>,
    pub changed: Cells<'a, i32>,
    pub usage: &'a Usage<'a>,
}

/// In each a row arrives at a location, and another may have to be written back from there.
pub struct Exchanges {
    /// Unwritten where no row arrives.
    pub locations: Tensor,
    /// The row that arrives in each, and then the row that leaves in each. Either may be `NO_ROW`.
    pub rows: Tensor,
}

impl Exchanges {
    /// The location, the arriving row and the leaving row of those that take place.
    pub fn on_cpu(&self) -> impl Iterator<Item = (usize, i64, i64)> {
        let locations = self.locations.elements::<i32>();
        let (arriving, leaving) = self.rows.elements::<i64>().split_at(locations.len());
        let placed = (0..locations.len()).filter(|&entry| arriving[entry] != NO_ROW);
        placed.map(|entry| (locations[entry] as usize, arriving[entry], leaving[entry]))
    }
}

impl Assignment<'_> {
    /// Changes nothing.
    pub fn plan(&self) -> Result<Exchanges> {
        let (len, device) = (self.rows.numel(), self.rows.device());
        let mut exchanges = Exchanges {
            locations: Tensor::empty(&[len], DType::I32, device)?,
            rows: Tensor::empty(&[2 * len], DType::I64, device)?,
        };
        match device {
            Device::Cpu => self.plan_on_cpu(&mut exchanges)?,
            Device::Cuda(gpu) => {
                cuda::fill(gpu, &mut exchanges.rows, NO_ROW as u8)?;
                // SAFETY: the sets are those of these tags, and the lists have room for each.
                unsafe { cuda::launch(gpu, serrate_cache_plan, &self.args(&exchanges)) }?;
            }
        }
        Ok(exchanges)
    }

    /// Makes the tags say that the planned rows have arrived. It allocates nothing.
    pub fn commit(&self, exchanges: &Exchanges) -> Result<()> {
        if let Device::Cuda(gpu) = self.rows.device() {
            // SAFETY: the plan's locations are those of these tags.
            return unsafe { cuda::launch(gpu, serrate_cache_commit, &self.args(exchanges)) };
        }
        for (location, arriving, _) in exchanges.on_cpu() {
            // SAFETY: one thread does this, and the plan is no argument.
            unsafe {
                self.tags.update(location, |_| arriving);
                self.changed.update(location, |_| 0);
                self.usage.touch(location);
                self.usage.stats.add(Stat::LeftOut, -1);
            }
        }
        Ok(())
    }

    fn plan_on_cpu(&self, exchanges: &mut Exchanges) -> Result<()> {
        let Self { tags, changed, usage, .. } = self;
        let (rows, locations) = (self.rows.indices()?, exchanges.locations.elements_mut::<i32>());
        exchanges.rows.elements_mut().fill(NO_ROW);
        let (arriving, leaving) = exchanges.rows.elements_mut().split_at_mut(rows.len());
        let no_set = (tags.len() / WAYS) as i32;
        let runs = self.sets.elements::<i32>().chunk_by(|left, right| left == right);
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
                    if worth == Usage::MUST_STAY || usage.counts.exist() && worth > count_at(entry)
                    {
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

    fn args(&self, exchanges: &Exchanges) -> AssignArgs<'_> {
        let arriving = exchanges.rows.as_ptr().cast::<i64>();
        AssignArgs {
            sets: Indices::of(self.sets),
            rows: Indices::of(self.rows),
            tags: self.tags,
            changed: self.changed,
            usage: *self.usage,
            locations: exchanges.locations.as_ptr().cast(),
            arriving,
            leaving: arriving.wrapping_add(self.rows.numel()),
        }
    }
}

#[repr(C)]
struct AssignArgs<'a> {
    sets: Indices,
    rows: Indices,
    tags: Cells<'a, i64>,
    changed: Cells<'a, i32>,
    usage: Usage<'a>,
    /// The plan writes these three, while it is still their only owner.
    locations: *const i32,
    arriving: *const i64,
    leaving: *const i64,
}

const _: () = assert!(size_of::<AssignArgs>() == 328);

unsafe extern "C" {
    fn serrate_cache_plan(args: &AssignArgs, stream: Stream) -> Status;
    fn serrate_cache_commit(args: &AssignArgs, stream: Stream) -> Status;
}
