//! Finds the distinct ids, and the part that owns each, as `csrc/features/partition.cu` describes.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use self::cuda::SLICE_BITS;
use crate::common::sort::Sort;
use crate::common::{check, scan};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

const NUM_SLICES: usize = 1 << SLICE_BITS;

struct Sorted {
    keys: Tensor,
    positions: Tensor,
    /// For each key and for the end, the number of distinct keys before it.
    heads_before: Tensor,
}

struct Partition {
    unique: Tensor,
    counts: Tensor,
    reverse: Tensor,
}

pub const PARTITION: Op =
    op!("_ids_partition(Tensor ids, int num_parts) -> (Tensor, Tensor, Tensor)", partition);

pub fn partition(ids: &Tensor, num_parts: i64) -> Result<(Tensor, Tensor, Tensor)> {
    ensure!(ids.dtype() == DType::I64, "ids must be int64, got {}", ids.dtype());
    ensure!(ids.rank() == 1, "ids must be 1-dim, got shape {:?}", ids.sizes());
    check::countable("ids", ids)?;
    ensure!(
        (1..=NUM_SLICES as i64).contains(&num_parts),
        "num_parts must be from 1 to {NUM_SLICES}, got {num_parts}"
    );
    let (device, num_parts) = (ids.device(), num_parts as usize);
    let new = |len, dtype| Tensor::empty(&[len], dtype, device);
    if ids.is_empty() {
        let counts = Tensor::zeros(&[num_parts], DType::I64, device)?;
        return Ok((new(0, DType::I64)?, counts, new(0, DType::I32)?));
    }

    let mut keys = new(ids.numel(), DType::I64)?;
    match device {
        Device::Cpu => cpu::keys(&ids.indices()?, &mut keys),
        Device::Cuda(gpu) => cuda::keys(gpu, ids, &mut keys)?,
    }
    let (keys, positions) = Sort::new(&keys, 0..i64::BITS).with_positions()?;
    let mut is_head = new(ids.numel(), DType::I32)?;
    match device {
        Device::Cpu => cpu::heads(keys.elements(), &mut is_head),
        Device::Cuda(gpu) => cuda::heads(gpu, &keys, &mut is_head)?,
    }
    let sorted = Sorted { keys, positions, heads_before: scan::offsets(&is_head)? };
    let (counts, reverse) = (new(num_parts, DType::I64)?, is_head);
    let unique = new(sorted.heads_before.last_index()? as usize, DType::I64)?;
    let mut partition = Partition { unique, counts, reverse };
    match device {
        Device::Cpu => cpu::partition(&sorted, &mut partition),
        Device::Cuda(gpu) => cuda::partition(gpu, &sorted, &mut partition)?,
    }
    Ok((partition.unique, partition.counts, partition.reverse))
}
