//! Launches the kernels of `csrc/sparse/unique.cu`.

use super::{SortKeys, UniqueInputs, UniqueOutputs};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("sparse/unique.cu");

impl BagTables {
    fn of(batch: &UniqueInputs) -> Self {
        Self {
            first_ids: Indices::of(batch.first_ids),
            first_features: Indices::of(batch.first_features),
            offsets: Indices::of(batch.offsets),
            batch_size: batch.batch_size.into(),
        }
    }
}

/// Fills the keys, and waits for the union of their bits.
pub fn keys(gpu: i32, batch: &UniqueInputs, keys: &mut SortKeys) -> Result<u64> {
    if batch.ids.is_empty() {
        return Ok(0);
    }
    let mut used_bits = Tensor::empty(&[1], DType::I64, Device::Cuda(gpu))?;
    cuda::zero(gpu, &mut used_bits)?;
    let args = UniqueKeysArgs {
        tables: BagTables::of(batch),
        ids: Indices::of(batch.ids),
        keys: keys.values.as_mut_ptr(),
        entries: keys.entries.as_mut_ptr().cast(),
        used_bits: used_bits.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and there is a key and an entry for each id.
    unsafe { cuda::launch(gpu, serrate_unique_keys, &args) }?;
    Ok(used_bits.last_index()? as u64)
}

pub fn heads(gpu: i32, keys: &SortKeys, is_head: &mut Tensor) -> Result<()> {
    if is_head.is_empty() {
        return Ok(());
    }
    let args = HeadsArgs {
        keys: keys.values.as_ptr(),
        sorted: keys.entries.as_ptr().cast(),
        is_head: is_head.as_mut_ptr(),
        count: is_head.numel(),
    };
    // SAFETY: all tensors are on `gpu`, and the entries hold positions of keys.
    unsafe { cuda::launch(gpu, serrate_unique_heads, &args) }
}

pub fn distinct(
    gpu: i32,
    batch: &UniqueInputs,
    sorted: &Tensor,
    heads_before: &Tensor,
    distinct: &mut UniqueOutputs,
) -> Result<()> {
    let args = DistinctArgs {
        tables: BagTables::of(batch),
        ids: Indices::of(batch.ids),
        sorted: sorted.as_ptr().cast(),
        heads_before: heads_before.as_ptr(),
        lengths: MutableIndices::of(&mut distinct.lengths),
        offsets: MutableIndices::of(&mut distinct.offsets),
        distinct_ids: MutableIndices::of(&mut distinct.ids),
        inverse: distinct.inverse.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and there is room for as many ids as there are heads.
    unsafe { cuda::launch(gpu, serrate_distinct_ids, &args) }
}
