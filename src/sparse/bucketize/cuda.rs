//! The twins of the structs in `csrc/sparse/bucketize.cu`.

use super::{Batch, Buckets, Sharding};
use crate::common::divisor::Divisor;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, MutableIndices, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

#[repr(C)]
struct RouteArgs {
    ids: Indices,
    offsets: Indices,
    first_bags: Indices,
    batch_size: Divisor,
    block_sizes: Indices,
    num_blocks: Indices,
    bounds: *const u8,
    keeps_ids: *const u8,
    lengths: MutableIndices,
    ranks: *mut u8,
    local_ids: MutableIndices,
    positions: MutableIndices,
    num_ranks: u32,
    keeps_all_ids: bool,
}

#[repr(C)]
struct Reordered {
    source: *const u8,
    target: *mut u8,
    element_bytes: usize,
}

#[repr(C)]
struct ReorderArgs {
    order: *const u8,
    count: usize,
    tensors: [Reordered; 3],
    new_places: MutableIndices,
}

const _: () = assert!(size_of::<RouteArgs>() == 304 && size_of::<ReorderArgs>() == 120);

unsafe extern "C" {
    fn serrate_route_ids(args: &RouteArgs, stream: Stream) -> Status;
    fn serrate_reorder_ids(args: &ReorderArgs, stream: Stream) -> Status;
}

pub fn bucketize(
    gpu: i32,
    batch: &Batch,
    sharding: &Sharding,
    buckets: &mut Buckets,
) -> Result<()> {
    cuda::zero(gpu, &mut buckets.lengths)?;
    if batch.ids.is_empty() {
        return Ok(());
    }
    let per_id = |dtype| Tensor::empty(batch.ids.sizes(), dtype, Device::Cuda(gpu));
    let (mut ranks, mut local_ids) = (per_id(DType::I32)?, per_id(batch.ids.dtype())?);
    let mut positions = buckets.positions.as_ref().map(|each| per_id(each.dtype())).transpose()?;
    let bounds: Vec<_> = sharding.bounds.iter().map(Indices::of).collect();
    let bounds = (!bounds.is_empty()).then(|| cuda::upload_structs(&bounds, gpu)).transpose()?;
    let args = RouteArgs {
        ids: Indices::of(batch.ids),
        offsets: Indices::of(&batch.offsets),
        first_bags: Indices::optional(batch.first_bags.as_ref()),
        batch_size: batch.batch_size.into(),
        block_sizes: Indices::of(sharding.block_sizes),
        num_blocks: Indices::optional(sharding.num_blocks),
        bounds: cuda::optional_input(bounds.as_ref()),
        keeps_ids: cuda::optional_input(sharding.keeps_ids),
        lengths: MutableIndices::of(&mut buckets.lengths),
        ranks: ranks.as_mut_ptr(),
        local_ids: MutableIndices::of(&mut local_ids),
        positions: MutableIndices::optional(positions.as_mut()),
        num_ranks: sharding.num_ranks as u32,
        keeps_all_ids: sharding.keeps_all_ids,
    };
    // SAFETY: all tensors are on `gpu`, with an entry for each id, feature, or rank and bag.
    unsafe { cuda::launch(gpu, serrate_route_ids, &args) }?;

    let (_, order) = Sort::up_to(&ranks, sharding.num_ranks as u64).with_positions()?;
    let pairs = [
        (Some(&local_ids), Some(&mut buckets.ids)),
        (batch.weights, buckets.weights.as_mut()),
        (positions.as_ref(), buckets.positions.as_mut()),
    ];
    let args = ReorderArgs {
        order: order.as_ptr(),
        count: order.numel(),
        tensors: pairs.map(|(source, target)| Reordered {
            source: cuda::optional_input(source),
            target: cuda::optional_output(target),
            element_bytes: source.map_or(0, |source| source.dtype().size()),
        }),
        new_places: MutableIndices::optional(buckets.new_places.as_mut()),
    };
    // SAFETY: `order` is a permutation of the ids' positions, and every tensor is contiguous.
    unsafe { cuda::launch(gpu, serrate_reorder_ids, &args) }
}
