//! Routes each id to its rank, and then orders the ids with a counting sort.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::{BucketizeInputs, BucketizeOutputs, Sharding};
use crate::common::check::{self, Item};
use crate::common::number::Wide;
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, Tensor, parallel};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Route {
    local_id: u64,
    rank: u32,
    bag: u32,
}

/// The sharding of one feature.
struct FeatureSharding {
    num_ranks: u64,
    block_size: u64,
    num_blocks: u64,
    blocks_per_rank: u64,
    bounds: Vec<u64>,
    keeps_ids: bool,
}

impl FeatureSharding {
    /// Returns the id's rank, and its new id on that rank.
    fn route(&self, id: u64) -> (u64, u64) {
        let (rank, local_id) =
            if self.bounds.is_empty() { self.by_blocks(id) } else { self.by_bounds(id) };
        (rank, if self.keeps_ids { id } else { local_id })
    }

    fn by_blocks(&self, id: u64) -> (u64, u64) {
        let rows_per_rank = self.block_size.saturating_mul(self.blocks_per_rank);
        match id.checked_div(rows_per_rank) {
            Some(rank) if rank < self.num_ranks => (rank, id % rows_per_rank),
            _ => (id % self.num_blocks / self.blocks_per_rank, id / self.num_blocks),
        }
    }

    fn by_bounds(&self, id: u64) -> (u64, u64) {
        let Self { num_ranks, num_blocks, ref bounds, .. } = *self;
        let is_hashed = self.block_size == 0;
        let row =
            if is_hashed { id % num_blocks * (bounds[bounds.len() - 1] / num_blocks) } else { id };
        let (rank, local_id) = match bounds.partition_point(|&bound| bound <= row).checked_sub(1) {
            Some(rank) if (rank as u64) < num_ranks => (rank as u64, row - bounds[rank]),
            _ => (id % num_ranks, id / num_ranks),
        };
        (rank, if is_hashed { id / num_blocks } else { local_id })
    }
}

/// Ids and sizes are read as unsigned, and `mask` has the bits of the ids' dtype.
fn sharding_by_feature(sharding: &Sharding, mask: u64) -> Result<Vec<FeatureSharding>> {
    let num_ranks = sharding.num_ranks as u64;
    let all_num_blocks = sharding.num_blocks.map(Tensor::indices).transpose()?;
    let feature_sharding = |(feature, &block_size): (usize, &i64)| {
        let num_blocks = all_num_blocks.as_ref().map_or(num_ranks as i64, |all| all[feature]);
        // With bounds, the ranks may have unequal numbers of blocks.
        let is_divisible =
            (num_blocks as u64).is_multiple_of(num_ranks) || !sharding.bounds.is_empty();
        ensure!(
            num_blocks > 0 && is_divisible,
            "total_num_blocks[{feature}] must be a positive multiple of my_size, {num_ranks}, \
             got {num_blocks}"
        );
        let bounds = sharding.bounds.get(feature).map(Tensor::indices).transpose()?;
        let bounds = bounds.unwrap_or_default();
        check::ascending(Item("block_bucketize_pos", feature), &bounds)?;
        Ok(FeatureSharding {
            num_ranks,
            block_size: check::size(Item("block_sizes", feature), block_size)? as u64 & mask,
            num_blocks: num_blocks as u64,
            blocks_per_rank: num_blocks as u64 / num_ranks,
            bounds: list::of(bounds.iter().map(|&bound| bound as u64 & mask))?,
            keeps_ids: (sharding.keeps_ids)
                .map_or(sharding.keeps_all_ids, |keeps| keeps.bytes()[feature] != 0),
        })
    };
    list::try_collect(sharding.block_sizes.indices()?.iter().enumerate().map(feature_sharding))
}

pub fn bucketize(
    batch: &BucketizeInputs,
    sharding: &Sharding,
    buckets: &mut BucketizeOutputs,
) -> Result<()> {
    let (offsets, num_ids) = (batch.offsets.elements::<i64>(), batch.ids.numel());
    let num_bags = offsets.len() - 1;
    check::count("indices", num_ids, offsets[num_bags] as usize, "the sum of lengths")?;
    let mut routes = Tensor::empty(&[num_ids, 2], DType::I64, Device::Cpu)?;
    let routes = cast_slice_mut(routes.bytes_mut());
    route(batch, sharding, routes)?;

    buckets.lengths.bytes_mut().fill(0);
    if num_ids == 0 {
        return Ok(());
    }
    let mut cursors = Tensor::empty(&[sharding.num_ranks], DType::I32, Device::Cpu)?;
    let cursors = cursors.elements_mut();
    match buckets.lengths.dtype() {
        DType::I32 => count(routes, buckets.lengths.elements_mut::<i32>(), cursors),
        _ => count(routes, buckets.lengths.elements_mut::<i64>(), cursors),
    }

    let mut order = Tensor::empty(&[2 * num_ids], DType::I32, Device::Cpu)?;
    let (old_indices, new_indices) = order.elements_mut().split_at_mut(num_ids);
    sort_by_rank(routes, cursors, old_indices, new_indices);
    let old = |index: usize| old_indices[index] as usize;
    parallel::fill_indices(&mut buckets.ids, 24, |index| routes[old(index)].local_id as i64);
    if let Some(positions) = &mut buckets.positions {
        let start = |old_index: usize| offsets[routes[old_index].bag as usize];
        parallel::fill_indices(positions, 24, |index| old(index) as i64 - start(old(index)));
    }
    if let Some(target) = &mut buckets.new_indices {
        parallel::fill_indices(target, 12, |index| new_indices[index].into());
    }
    if let Some(target) = &mut buckets.ranks {
        parallel::fill_indices(target, 24, |index| routes[index].rank.into());
    }
    if let Some((source, target)) = batch.weights.zip(buckets.weights.as_mut()) {
        match source.dtype().size() {
            2 => reorder::<u16>(source, target, old),
            4 => reorder::<u32>(source, target, old),
            _ => reorder::<u64>(source, target, old),
        }
    }
    Ok(())
}

fn route(batch: &BucketizeInputs, sharding: &Sharding, routes: &mut [Route]) -> Result<()> {
    let mask = u64::MAX >> (64 - 8 * batch.ids.dtype().size());
    let (features, ids) = (sharding_by_feature(sharding, mask)?, batch.ids.indices()?);
    let offsets = batch.offsets.elements::<i64>();
    let first_bags: Vec<usize> = match &batch.first_bags {
        Some(first_bags) => list::of(cast_slice(first_bags.elements::<i64>()).iter().copied())?,
        None => list::collect((0..=features.len()).map(|feature| feature * batch.batch_size))?,
    };
    let (num_bags, what) = (offsets.len() - 1, "the sum of batch_size_per_feature");
    check::count("lengths", num_bags, first_bags[features.len()], what)?;

    let task_len = parallel::task_len(ids.len(), 64);
    parallel::for_each(routes.chunks_mut(task_len).enumerate(), |(task, routes)| {
        let first = task * task_len;
        let mut bag = offsets.partition_point(|&offset| offset as usize <= first) - 1;
        let mut feature = 0;
        for (position, route) in (first..).zip(routes) {
            while offsets[bag + 1] as usize <= position {
                bag += 1;
            }
            while first_bags[feature + 1] <= bag {
                feature += 1;
            }
            let (rank, local_id) = features[feature].route(ids[position] as u64 & mask);
            *route = Route { local_id, rank: rank as u32, bag: bag as u32 };
        }
    });
    Ok(())
}

/// Counts the length of each bag on each rank, and finds where each rank's ids begin.
fn count<T: Wide + From<i32> + Into<i64>>(routes: &[Route], lengths: &mut [T], starts: &mut [i32]) {
    let num_bags = lengths.len() / starts.len();
    for route in routes {
        let length = &mut lengths[route.rank as usize * num_bags + route.bag as usize];
        *length = length.plus(1.into());
    }
    let mut total = T::zeroed();
    for (start, lengths) in starts.iter_mut().zip(lengths.chunks(num_bags)) {
        *start = total.into() as i32;
        total = lengths.iter().copied().fold(total, T::plus);
    }
}

fn sort_by_rank(
    routes: &[Route],
    cursors: &mut [i32],
    old_indices: &mut [i32],
    new_indices: &mut [i32],
) {
    for (old_index, (route, new_index)) in routes.iter().zip(new_indices).enumerate() {
        *new_index = cursors[route.rank as usize];
        old_indices[*new_index as usize] = old_index as i32;
        cursors[route.rank as usize] += 1;
    }
}

fn reorder<T: Pod + Send + Sync>(
    source: &Tensor,
    target: &mut Tensor,
    old_index: impl Fn(usize) -> usize + Sync,
) {
    let source: &[T] = cast_slice(source.bytes());
    parallel::fill(cast_slice_mut(target.bytes_mut()), 16, |index| source[old_index(index)]);
}
