//! Launches `csrc/embedding/keyed/zch.cu`.

use super::{Insertion, Search};
use crate::common::divisor::Divisor;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, MutableIndices};
use crate::embedding::keyed::misses::{Misses, Scratch};
use crate::error::Result;
use crate::torch::{DType, Device, InPlace, Tensor};

cuda::declarations!("embedding/keyed/zch.cu");

pub(super) fn find(gpu: i32, search: Search, slots: &mut Tensor) -> Result<()> {
    // SAFETY: all are on `gpu`, and the kernel checks each id's region. Without misses it writes
    // only `slots`.
    unsafe { cuda::launch(gpu, serrate_zch, &args_to_read(search, slots)) }
}

/// Returns the evicted slots in ascending order.
pub(super) fn insert(
    gpu: i32,
    search: Search,
    insertion: &Insertion,
    slots: &mut Tensor,
) -> Result<Tensor> {
    let (device, num_ids) = (Device::Cuda(gpu), slots.numel());
    let evicts = insertion.eviction != Eviction::None;
    let mut evicted = Tensor::empty(&[if evicts { num_ids } else { 0 }], DType::I64, device)?;
    let mut scratch = Scratch::new(gpu, num_ids, &[2 * num_ids * size_of::<u64>()])?;
    let mut counts = Tensor::empty(&[size_of::<ZchCounts>() / 8], DType::I64, device)?;
    cuda::zero(gpu, &mut counts)?;

    let column = |it: Option<&InPlace>| it.map(MutableIndices::in_place).unwrap_or_default();
    let args = ZchArgs {
        input_metadata: Indices::optional(insertion.policy.input_metadata),
        opt_in_rands: Indices::optional(insertion.policy.opt_in_rands),
        identities: MutableIndices::in_place(insertion.identities),
        metadata: column(insertion.metadata),
        use_counts: column(insertion.use_counts),
        opt_in_prob: search.windows.opt_in_prob,
        threshold: insertion.threshold,
        hour: insertion.hour,
        eviction: insertion.eviction,
        misses: scratch.misses(gpu, num_ids, counts.as_mut_ptr()),
        counts: counts.as_mut_ptr().cast(),
        claims: scratch.take::<u64>(2 * num_ids).cast(),
        evicted: evicted.as_mut_ptr(),
        flag: cuda::optional_in_place(insertion.flag),
        ..args_to_read(search, slots)
    };
    // SAFETY: all are on `gpu`, the kernels check each id's region, and an id evicts at most once.
    unsafe { cuda::launch(gpu, serrate_zch, &args) }?;
    let num_evicted = if evicts { counts.last_index()? as usize } else { 0 };
    let bits = usize::BITS - search.identities.numel().leading_zeros();
    Sort::new(&*evicted.part(0..num_evicted)?, 0..bits).keys()
}

fn args_to_read(search: Search, slots: &mut Tensor) -> ZchArgs {
    let Search { windows, identities, num_reserved } = search;
    ZchArgs {
        ids: Indices::of(windows.input),
        local_sizes: Indices::optional(windows.local_sizes),
        offsets: Indices::optional(windows.offsets),
        identities: MutableIndices::only_read(identities),
        slots: slots.as_mut_ptr(),
        num_probed: (identities.numel() - num_reserved).into(),
        max_probe: windows.max_probe as usize,
        num_reserved,
        has_fallback: !windows.disable_fallback,
        ..Default::default()
    }
}

pub fn murmur_hash3(gpu: i32, input: &Tensor, y: i64, seed: i64, hash: &mut Tensor) -> Result<()> {
    let args = MurmurArgs { input: Indices::of(input), y, seed, hash: hash.as_mut_ptr() };
    // SAFETY: both have one element on `gpu`.
    unsafe { cuda::launch(gpu, serrate_murmur_hash3, &args) }
}
