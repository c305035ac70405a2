//! Gives a batch's misses their ways, with the choices of `csrc/embedding/cache/assign.cu`.

use std::array;
use std::cmp::Reverse;

use super::cells::Cells;
use super::tags::{MISS, NO_ROW, WAYS};
use super::usage::{Stat, Usage};
use crate::cuda::{self, Indices, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

/// None of its tensors is an argument of the op.
pub struct Assignment<'a> {
    /// A survey's, sorted.
    pub sets: &'a Tensor,
    /// Of each of those among the rows.
    pub positions: &'a Tensor,
    pub rows: &'a Tensor,
    pub tags: Cells<'a, i64>,
    pub changed: Cells<'a, i32>,
    pub usage: &'a Usage<'a>,
}

impl Assignment<'_> {
    /// For each row: the location that it has been given, if any, and the row to write back from there.
    pub fn make(&self) -> Result<(Tensor, Tensor)> {
        let new = |dtype| Tensor::empty(self.rows.sizes(), dtype, self.rows.device());
        let (mut locations, mut evicted) = (new(DType::I32)?, new(DType::I64)?);
        match self.rows.device() {
            Device::Cpu => self.make_on_cpu(locations.elements_mut(), evicted.elements_mut())?,
            Device::Cuda(gpu) => self.make_on_gpu(gpu, &mut locations, &mut evicted)?,
        }
        Ok((locations, evicted))
    }

    fn make_on_cpu(&self, locations: &mut [i32], evicted: &mut [i64]) -> Result<()> {
        let Self { tags, changed, usage, .. } = self;
        let (rows, mut positions) = (self.rows.indices()?, self.positions.elements::<i32>());
        locations.fill(MISS);
        let no_set = (tags.len() / WAYS) as i32;
        let runs = self.sets.elements::<i32>().chunk_by(|left, right| left == right);
        for run in runs.take_while(|run| run[0] != no_set) {
            let misses = positions.split_off(..run.len()).expect("each set has a position");
            // SAFETY: one thread does this, and the slices are of no argument.
            unsafe {
                let count_at = |position: i32| usage.count_of(rows[position as usize]);
                let mut misses = misses.to_vec();
                misses.sort_by_key(|&position| Reverse(count_at(position)));
                let mut ways: [_; WAYS] = array::from_fn(|way| {
                    let location = run[0] as usize * WAYS + way;
                    let row = tags.get(location).expect("the set exists");
                    (usage.worth(location, row), location, row)
                });
                ways.sort_unstable();

                for (position, (worth, location, resident)) in misses.into_iter().zip(ways) {
                    if worth == Usage::MUST_STAY
                        || usage.counts.exist() && worth > count_at(position)
                    {
                        break;
                    }
                    let (position, has_changed) =
                        (position as usize, changed.get(location) != Some(0));
                    changed.update(location, |_| 0);
                    evicted[position] = if has_changed { resident } else { NO_ROW };
                    locations[position] = location as i32;
                    tags.update(location, |_| rows[position]);
                    usage.touch(location);
                    usage.stats.add(Stat::LeftOut, -1);
                }
            }
        }
        Ok(())
    }

    fn make_on_gpu(&self, gpu: i32, locations: &mut Tensor, evicted: &mut Tensor) -> Result<()> {
        cuda::fill(gpu, locations, MISS as u8)?;
        let args = AssignArgs {
            sets: Indices::of(self.sets),
            positions: Indices::of(self.positions),
            rows: Indices::of(self.rows),
            tags: self.tags,
            changed: self.changed,
            usage: *self.usage,
            locations: locations.as_mut_ptr(),
            evicted: evicted.as_mut_ptr(),
        };
        // SAFETY: the sets are those of these tags, and the other lists have an entry for each.
        unsafe { cuda::launch(gpu, serrate_cache_assign, &args) }
    }
}

#[repr(C)]
struct AssignArgs<'a> {
    sets: Indices,
    positions: Indices,
    rows: Indices,
    tags: Cells<'a, i64>,
    changed: Cells<'a, i32>,
    usage: Usage<'a>,
    locations: *mut u8,
    evicted: *mut u8,
}

const _: () = assert!(size_of::<AssignArgs>() == 352);

unsafe extern "C" {
    fn serrate_cache_assign(args: &AssignArgs, stream: Stream) -> Status;
}
