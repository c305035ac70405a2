//! Launches the kernels of `csrc/sparse/bucketize.cu`.

use super::{BucketizeInputs, BucketizeOutputs, Sharding};
use crate::common::divisor::Divisor;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("sparse/bucketize.cu");

pub fn bucketize(
    gpu: i32,
    batch: &BucketizeInputs,
    sharding: &Sharding,
    buckets: &mut BucketizeOutputs,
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
        bounds: cuda::optional_input(bounds.as_ref()).cast(),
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

    if let Some(target) = &mut buckets.ranks {
        *target = ranks.copy_as(target.dtype())?;
    }
    let (_, order) = Sort::up_to(&ranks, sharding.num_ranks as u64).with_positions()?;
    let pairs = [
        (Some(&local_ids), Some(&mut buckets.ids)),
        (batch.weights, buckets.weights.as_mut()),
        (positions.as_ref(), buckets.positions.as_mut()),
    ];
    let args = ReorderArgs {
        order: order.as_ptr(),
        count: order.numel(),
        tensors: pairs.map(|(source, target)| ReorderedTensor {
            source: cuda::optional_input(source),
            target: cuda::optional_output(target),
            element_bytes: source.map_or(0, |source| source.dtype().size()),
        }),
        new_indices: MutableIndices::optional(buckets.new_indices.as_mut()),
    };
    // SAFETY: `order` is a permutation of the ids' positions, and every tensor is contiguous.
    unsafe { cuda::launch(gpu, serrate_reorder_ids, &args) }
}
