//! The twins of the structs in `csrc/sparse/unique.cu`.

use super::{Batch, Distinct, Keys};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

/// `Features`, and the ids that follow it.
#[repr(C)]
struct DeviceBatch {
    first_ids: Indices,
    first_features: Indices,
    offsets: Indices,
    batch_size: Divisor,
    ids: Indices,
}

#[repr(C)]
struct KeysArgs {
    batch: DeviceBatch,
    keys: *mut u8,
    entries: *mut u8,
    used_bits: *mut u8,
}

#[repr(C)]
struct HeadsArgs {
    keys: *const u8,
    sorted: *const u8,
    is_head: *mut u8,
    count: usize,
}

#[repr(C)]
struct DistinctArgs {
    batch: DeviceBatch,
    sorted: *const u8,
    heads_before: *const u8,
    lengths: MutableIndices,
    offsets: MutableIndices,
    distinct_ids: MutableIndices,
    inverse: *mut u8,
}

const _: () = assert!(size_of::<KeysArgs>() == 168 && size_of::<HeadsArgs>() == 32);
const _: () = assert!(size_of::<DistinctArgs>() == 264);

unsafe extern "C" {
    fn serrate_unique_keys(args: &KeysArgs, stream: Stream) -> Status;
    fn serrate_unique_heads(args: &HeadsArgs, stream: Stream) -> Status;
    fn serrate_distinct_ids(args: &DistinctArgs, stream: Stream) -> Status;
}

impl DeviceBatch {
    fn of(batch: &Batch) -> Self {
        Self {
            first_ids: Indices::of(batch.first_ids),
            first_features: Indices::of(batch.first_features),
            offsets: Indices::of(batch.offsets),
            batch_size: batch.batch_size.into(),
            ids: Indices::of(batch.ids),
        }
    }
}

/// Returns the bits that any key has.
pub fn keys(gpu: i32, batch: &Batch, keys: &mut Keys) -> Result<u64> {
    if batch.ids.is_empty() {
        return Ok(0);
    }
    let mut used_bits = Tensor::empty(&[1], DType::I64, Device::Cuda(gpu))?;
    cuda::zero(gpu, &mut used_bits)?;
    let args = KeysArgs {
        batch: DeviceBatch::of(batch),
        keys: keys.values.as_mut_ptr(),
        entries: keys.entries.as_mut_ptr(),
        used_bits: used_bits.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and there is a key and an entry for each id.
    unsafe { cuda::launch(gpu, serrate_unique_keys, &args) }?;
    Ok(used_bits.last_index()? as u64)
}

pub fn heads(gpu: i32, keys: &Keys, is_head: &mut Tensor) -> Result<()> {
    if is_head.is_empty() {
        return Ok(());
    }
    let args = HeadsArgs {
        keys: keys.values.as_ptr(),
        sorted: keys.entries.as_ptr(),
        is_head: is_head.as_mut_ptr(),
        count: is_head.numel(),
    };
    // SAFETY: all tensors are on `gpu`, and the entries hold positions of keys.
    unsafe { cuda::launch(gpu, serrate_unique_heads, &args) }
}

pub fn distinct(
    gpu: i32,
    batch: &Batch,
    sorted: &Tensor,
    heads_before: &Tensor,
    distinct: &mut Distinct,
) -> Result<()> {
    let args = DistinctArgs {
        batch: DeviceBatch::of(batch),
        sorted: sorted.as_ptr(),
        heads_before: heads_before.as_ptr(),
        lengths: MutableIndices::of(&mut distinct.lengths),
        offsets: MutableIndices::of(&mut distinct.offsets),
        distinct_ids: MutableIndices::of(&mut distinct.ids),
        inverse: distinct.inverse.as_mut_ptr(),
    };
    // SAFETY: all tensors are on `gpu`, and there is room for as many ids as there are heads.
    unsafe { cuda::launch(gpu, serrate_distinct_ids, &args) }
}
