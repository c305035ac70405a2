//! FBGEMM's ops that move no row: they number ids through the cached tables, locate those rows in
//! the cache, and unlock locations.

use super::cells::Cells;
use super::tags::{Tags, WAYS};
use super::usage::stats_of;
use super::{cpu, cuda};
use crate::common::check;
use crate::embedding::batch::{Bags, count_features};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, Op, Tensor, op, parallel};

pub const LINEARIZE: Op = op!(
    "linearize_cache_indices(Tensor cache_hash_size_cumsum, Tensor indices, Tensor offsets, \
     Tensor? B_offsets=None, SymInt max_B=-1, SymInt indices_base_offset=0) -> Tensor",
    linearize,
);

/// An id before all bags is the first feature's, and one after them the last one's.
pub fn linearize(
    first_rows: &Tensor,
    ids: &Tensor,
    offsets: &Tensor,
    first_bags: Option<&Tensor>,
    _max_batch_size: i64,
    first_position: i64,
) -> Result<Tensor> {
    let device = first_rows.device();
    let num_features = count_features("cache_hash_size_cumsum", first_rows, 1, device)?;
    let bags @ Bags { batch_size, .. } =
        Bags::with_first_bags(ids, offsets, first_bags, num_features, device)?;
    let first_position = check::size("indices_base_offset", first_position)?;

    let mut rows = Tensor::empty(ids.sizes(), DType::I64, device)?;
    match device {
        _ if rows.is_empty() => {}
        Device::Cpu => {
            let (first_rows, ids, offsets) =
                (first_rows.indices()?, ids.indices()?, offsets.indices()?);
            let first_bags = first_bags.map(Tensor::indices).transpose()?;
            let start_of = |feature: usize| {
                let bag = first_bags
                    .as_ref()
                    .map_or(feature * batch_size, |all| all[feature].max(0) as usize);
                offsets[bag.min(offsets.len() - 1)]
            };
            let later_starts: Vec<_> = (1..num_features).map(start_of).collect();
            parallel::fill(rows.elements_mut(), 2 * size_of::<i64>(), |at| {
                let position = (first_position + at) as i64;
                match first_rows[later_starts.partition_point(|&start| start <= position)] {
                    first_row @ 0.. if ids[at] >= 0 => first_row.wrapping_add(ids[at]),
                    _ => first_rows[num_features],
                }
            });
        }
        Device::Cuda(gpu) => {
            cuda::linearize(gpu, (bags, first_bags), first_rows, first_position, &mut rows)?
        }
    }
    Ok(rows)
}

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
    let (tags, stats) = (Tags::new(state, device)?, stats_of(stats, device)?);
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
            cpu::look_up(&rows, invalid_row, &tags, stats, locations)
        }
        Device::Cuda(gpu) => {
            cuda::look_up(gpu, (rows, num_rows), invalid_row, &tags, stats, locations)
        }
    }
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
    let mut unlocked = Tensor::zeros(&[num_sets], DType::I32, device)?;
    match device {
        _ if locations.is_empty() => Ok(()),
        Device::Cpu => cpu::unlock(locations, locks, unlocked.elements_mut()),
        Device::Cuda(gpu) => cuda::unlock(gpu, locations, locks, &mut unlocked),
    }
}
