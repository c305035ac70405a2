//! Launches `csrc/sparse/reorder.cu`.

use super::{Groups, Reorder};
use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("sparse/reorder.cu");

pub fn reorder(
    gpu: i32,
    reorder: &Reorder,
    lengths: Option<&Tensor>,
    width: usize,
    output: &mut Tensor,
) -> Result<()> {
    let args = ReorderArgs {
        batch_offsets: Indices::of(reorder.batch_offsets),
        lengths: Indices::optional(lengths),
        output: MutableIndices::of(output),
        num_features: reorder.num_features,
        num_ads: reorder.num_ads,
        output_width: width,
        num_bags: reorder.num_bags,
        is_broadcast: reorder.is_broadcast,
    };
    // SAFETY: all tensors are on `gpu`, and any lengths are those of all bags.
    unsafe { cuda::launch(gpu, serrate_reorder_bags, &args) }
}

pub fn groups(
    gpu: i32,
    reorder: &Reorder,
    offsets: [&Tensor; 2],
    groups: &mut Groups,
) -> Result<()> {
    let args = GroupsArgs {
        batch_offsets: Indices::of(reorder.batch_offsets),
        offsets: Indices::of(offsets[0]),
        new_offsets: Indices::of(offsets[1]),
        picks: groups.picks.as_mut_ptr(),
        group_offsets: groups.offsets.as_mut_ptr(),
        new_group_offsets: groups.new_offsets.as_mut_ptr(),
        num_features: reorder.num_features,
        num_ads: reorder.num_ads,
    };
    // SAFETY: all tensors are on `gpu`, and both lists of offsets are those of all bags.
    unsafe { cuda::launch(gpu, serrate_reorder_groups, &args) }
}
