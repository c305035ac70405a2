//! The location of each row in the cache, and the unlocking of locations.

use super::cells::Cells;
use super::tags::{DeviceTags, HostTags, MISS, Tags, WAYS};
use super::usage::{Stat, Stats};
use crate::common::check;
use crate::cuda::{self, Indices, Status, Stream};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, Op, Tensor, op, parallel};

pub const LOOK_UP: Op = op!(
    "_lxu_cache_lookup(Tensor linear_cache_indices, Tensor lxu_cache_state, int invalid_index, \
     Tensor(a!)? uvm_cache_stats, Tensor? num_uniq_cache_indices, \
     Tensor(b!) lxu_cache_locations_output) -> ()",
    look_up,
);

pub fn look_up(
    rows: &Tensor,
    state: &Tensor,
    invalid_row: i64,
    stats: Option<&InPlace>,
    num_rows: Option<&Tensor>,
    locations: &InPlace,
) -> Result<()> {
    let device = rows.device();
    check::indices("linear_cache_indices", rows, device)?;
    let (tags, stats) = (Tags::new(state, device)?, Stats::of(stats, device)?);
    if let Some(num_rows) = num_rows {
        check::indices("num_uniq_cache_indices", num_rows, device)?;
        check::sizes("num_uniq_cache_indices", num_rows, &[1])?;
    }
    let locations =
        Cells::of_vector("lxu_cache_locations_output", locations, rows.numel(), device)?;
    match device {
        _ if rows.is_empty() => Ok(()),
        Device::Cpu => {
            let stated = num_rows.map(Tensor::last_index).transpose()?.unwrap_or(i64::MAX);
            let rows = rows.part(0..stated.clamp(0, rows.numel() as i64) as usize)?;
            look_up_on_cpu(&rows, invalid_row, &tags, stats, locations)
        }
        Device::Cuda(gpu) => {
            let (rows, num_rows) = (Indices::of(rows), Indices::optional(num_rows));
            let args = LookupArgs {
                rows,
                num_rows,
                invalid_row,
                tags: tags.on_device(),
                stats,
                locations,
            };
            // SAFETY: shapes, dtypes and devices have been checked, and any row hashes to a set.
            unsafe { cuda::launch(gpu, serrate_cache_lookup, &args) }
        }
    }
}

fn look_up_on_cpu(
    rows: &Tensor,
    invalid_row: i64,
    tags: &Tags,
    stats: Stats,
    locations: Cells<i32>,
) -> Result<()> {
    let mut found = Tensor::empty(rows.sizes(), DType::I32, Device::Cpu)?;
    let found = found.elements_mut();
    let num_misses = {
        let (rows, tags) = (rows.indices()?, tags.on_host());
        parallel::fill(found, HostTags::SEARCH_BYTES, |index| match rows[index] {
            row if row == invalid_row => MISS,
            row => tags.locate(row),
        });
        rows.iter().zip(&*found).filter(|&(&row, &at)| at == MISS && row != invalid_row).count()
    };
    // SAFETY: the arguments' slices have ended with the block above.
    unsafe {
        found.iter().enumerate().for_each(|(index, &at)| locations.update(index, |_| at));
        stats.add(Stat::LookupMisses, num_misses as i32);
    }
    Ok(())
}

pub const UNLOCK: Op = op!(
    "lxu_cache_locking_counter_decrement(Tensor(a!) lxu_cache_locking_counter, \
     Tensor lxu_cache_locations) -> ()",
    unlock,
);

/// Takes one lock off each distinct location.
pub fn unlock(locks: &InPlace, locations: &Tensor) -> Result<()> {
    const NAME: &str = "lxu_cache_locking_counter";
    let device = locks.device();
    ensure!(
        matches!(locks.sizes(), [_, WAYS]),
        "{NAME} must have shape [C, 32], got {:?}",
        locks.sizes()
    );
    let num_sets = locks.sizes()[0];
    let locks = Cells::<i32>::of_ways(NAME, locks, num_sets, device)?;
    check::indices("lxu_cache_locations", locations, device)?;
    // A bit for each location.
    let mut unlocked = Tensor::zeros(&[num_sets], DType::I32, device)?;
    match device {
        _ if locations.is_empty() => Ok(()),
        Device::Cpu => {
            let sets = unlocked.elements_mut::<i32>();
            for location in locations.indices()?.iter().map(|&location| location as usize) {
                if let Some(ways) = sets.get_mut(location / WAYS) {
                    *ways |= 1 << (location % WAYS);
                }
            }
            for at in (0..locks.len()).filter(|at| sets[at / WAYS] >> (at % WAYS) & 1 == 1) {
                // SAFETY: the slice of the locations has ended with its loop.
                unsafe { locks.update(at, |count| count.wrapping_sub(1)) };
            }
            Ok(())
        }
        Device::Cuda(gpu) => {
            let args = UnlockArgs {
                locations: Indices::of(locations),
                locks,
                unlocked: unlocked.as_mut_ptr(),
            };
            // SAFETY: there is a word for each set, and the kernel checks the locations.
            unsafe { cuda::launch(gpu, serrate_cache_unlock, &args) }
        }
    }
}

#[repr(C)]
struct LookupArgs<'a> {
    rows: Indices,
    num_rows: Indices,
    invalid_row: i64,
    tags: DeviceTags,
    stats: Stats<'a>,
    locations: Cells<'a, i32>,
}

#[repr(C)]
struct UnlockArgs<'a> {
    locations: Indices,
    locks: Cells<'a, i32>,
    unlocked: *mut u8,
}

const _: () = assert!(size_of::<LookupArgs>() == 160 && size_of::<UnlockArgs>() == 72);

unsafe extern "C" {
    fn serrate_cache_lookup(args: &LookupArgs, stream: Stream) -> Status;
    fn serrate_cache_unlock(args: &UnlockArgs, stream: Stream) -> Status;
}
