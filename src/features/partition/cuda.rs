//! Launches `csrc/features/partition.cu`. There is at least one id.

use super::{Partition, Sorted};
use crate::cuda::{self, Indices};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("features/partition.cu");

pub fn keys(gpu: i32, ids: &Tensor, keys: &mut Tensor) -> Result<()> {
    let args = KeysArgs { ids: Indices::of(ids), keys: keys.as_mut_ptr() };
    // SAFETY: both tensors are on `gpu`, and equally long.
    unsafe { cuda::launch(gpu, serrate_partition_keys, &args) }
}

pub fn heads(gpu: i32, keys: &Tensor, is_head: &mut Tensor) -> Result<()> {
    let args = HeadsArgs { sorted_keys: Indices::of(keys), is_head: is_head.as_mut_ptr() };
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_partition_heads, &args) }
}

pub fn partition(gpu: i32, sorted: &Sorted, partition: &mut Partition) -> Result<()> {
    let args = PartitionArgs {
        sorted_keys: Indices::of(&sorted.keys),
        positions: sorted.positions.as_ptr(),
        heads_before: sorted.heads_before.as_ptr(),
        num_parts: partition.counts.numel() as u32,
        unique: partition.unique.as_mut_ptr(),
        counts: partition.counts.as_mut_ptr(),
        reverse: partition.reverse.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and `unique` has room for every head.
    unsafe { cuda::launch(gpu, serrate_partition, &args) }
}
