//! Copies quantised keys and their scales into the indexer's cache.

use super::cuda::{self, CACHE_RANK, SCALE_BYTES};
use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, InPlace, Op, Tensor, op};

pub const SCATTER: Op = op!(
    "indexer_k_cache_scatter_op(Tensor k_fp8, Tensor k_scale, Tensor(a!) k_cache, \
     Tensor slot_mapping_fp8, Tensor slot_mapping_scale, SymInt num_tokens) -> ()",
    scatter,
);

const SLOT_NAMES: [&str; 2] = ["slot_mapping_fp8", "slot_mapping_scale"];

pub fn scatter(
    keys: &Tensor,
    scales: &Tensor,
    cache: &InPlace,
    key_slots: &Tensor,
    scale_slots: &Tensor,
    num_tokens: i64,
) -> Result<()> {
    let (device, num_tokens) = (cache.device(), check::size("num_tokens", num_tokens)?);
    let sizes = cache.sizes();
    ensure!(
        sizes.len() == CACHE_RANK,
        "k_cache must be 4D [num_blocks, block_size, 1, per_token_size], got shape {sizes:?}"
    );
    check::dtype("k_cache", cache, &[DType::U8])?;
    check::writable("k_cache", cache)?;
    for (name, rows, size) in [("k_fp8", keys, 1), ("k_scale", scales, SCALE_BYTES)] {
        check::device(name, rows, device)?;
        check::rank(name, rows, 2)?;
        let dtype = rows.dtype();
        ensure!(dtype.size() == size, "{name} must have {size}-byte elements, got {dtype}");
    }
    check::sizes("k_scale", scales, &[scales.sizes()[0], 1])?;
    let key_bytes = keys.sizes()[1];
    ensure!(
        key_bytes.is_multiple_of(4),
        "the width of k_fp8 must be a multiple of 4, got {key_bytes}"
    );
    let slots = SLOT_NAMES.into_iter().zip([key_slots, scale_slots]);
    slots.clone().try_for_each(|(name, slots)| check::indices(name, slots, device))?;
    for (name, rows) in slots.chain([("k_fp8", keys), ("k_scale", scales)]) {
        let count = rows.sizes()[0];
        ensure!(
            count >= num_tokens,
            "{name} must have at least the {num_tokens} rows of num_tokens, got {count}"
        );
    }
    if num_tokens == 0 {
        return Ok(());
    }

    let [keys, scales, key_slots, scale_slots] =
        [keys, scales, key_slots, scale_slots].map(|rows| rows.part(0..num_tokens));
    let (keys, scales, key_slots, scale_slots) = (keys?, scales?, key_slots?, scale_slots?);
    let slots = [&*key_slots, &*scale_slots];
    match device {
        // The copies share no memory with the cache.
        Device::Cpu => on_cpu([&keys.to_host()?, &scales.to_host()?], slots, cache),
        Device::Cuda(gpu) => {
            let has_words = keys.is_contiguous() && keys.as_ptr().addr().is_multiple_of(4);
            cuda::scatter(
                gpu,
                [&*keys.copy_unless(has_words)?, &*scales.contiguous()?],
                slots,
                cache,
            )
        }
    }
}

fn on_cpu(rows: [&Tensor; 2], slots: [&Tensor; 2], cache: &InPlace) -> Result<()> {
    let (key_slots, scale_slots) = (slots[0].indices()?, slots[1].indices()?);
    let tokens = key_slots.iter().zip(&*scale_slots).map(|(&key, &scale)| [key, scale]).enumerate();
    let tokens = list::collect(tokens.filter(|(_, slots)| slots.iter().all(|&slot| slot >= 0)))?;
    let widths = [rows[0].sizes()[1], SCALE_BYTES];
    for &(token, slots) in &tokens {
        for ((name, slot), width) in SLOT_NAMES.into_iter().zip(slots).zip(widths) {
            check::below(Item(name, token), slot, (cache.numel() + 1).saturating_sub(width))?;
        }
    }

    let (data, strides) = cache.as_strided_target();
    let offset_of = |slot: usize| {
        let dims = cache.sizes().iter().zip(strides).rev();
        dims.fold((slot, 0), |(rest, offset), (size, stride)| {
            (rest / size, offset + rest % size * stride)
        })
        .1
    };
    for (token, slots) in tokens {
        for ((rows, slot), width) in rows.into_iter().zip(slots).zip(widths) {
            for (slot, &byte) in (slot as usize..).zip(&rows.bytes()[token * width..][..width]) {
                // SAFETY: the slot is inside the cache, and every slice in use is of a copy.
                unsafe { data.add(offset_of(slot)).write(byte) }
            }
        }
    }
    Ok(())
}
