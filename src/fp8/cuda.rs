//! Launches the kernels of `csrc/fp8/`.

use super::{Format, InputHalf};
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::cuda::{self, Indices};
use crate::error::Result;
use crate::torch::{DType, InPlace, Tensor};

cuda::declarations!("fp8/fused_cat.cu");
cuda::declarations!("fp8/fused_cat_fp4.cu");
cuda::declarations!("fp8/rows.cuh");
cuda::declarations!("fp8/scatter.cu");

pub fn fused_cat(
    gpu: i32,
    pe: &InputHalf,
    nope: &InputHalf,
    format: Format,
    output: &mut Tensor,
    scales: &mut Tensor,
) -> Result<()> {
    let args = FusedCatArgs {
        pe: grouped_rows(pe),
        nope: grouped_rows(nope),
        output: output.as_mut_ptr(),
        scales: scales.as_mut_ptr(),
        num_rows: pe.len(),
        pe_width: pe.width as i32,
        access_width: access_width(pe).min(access_width(nope)) as i32,
        power_of_two_scale: matches!(format, Format::Fp8 { power_of_two_scale: true }),
    };
    let launcher =
        if matches!(format, Format::Fp4) { serrate_fused_cat_fp4 } else { serrate_fused_cat_fp8 };
    // SAFETY: both halves have `num_rows` rows on `gpu`, 128 wide together, as the outputs do.
    unsafe { cuda::launch(gpu, launcher, &args) }
}

fn grouped_rows(rows: &InputHalf) -> GroupedRows {
    GroupedRows {
        data: rows.tensor.as_ptr(),
        rows_per_group: rows.rows_of_group.size.into(),
        group_stride: rows.groups.stride,
        row_stride: rows.rows_of_group.stride,
    }
}

/// The most elements that one load can fetch from anywhere in this half.
fn access_width(rows: &InputHalf) -> usize {
    let size = DType::BF16.size();
    let steps = [rows.width, rows.groups.stride, rows.rows_of_group.stride];
    // A half without columns is never read.
    let steps = steps.map(|step| if rows.width == 0 { 0 } else { step * size });
    access_bytes(steps.into_iter().chain([rows.tensor.as_ptr().addr()])) / size
}

/// The keys and the scales are contiguous, aligned to four bytes, and have a row for each slot.
pub fn scatter(
    gpu: i32,
    [keys, scales]: [&Tensor; 2],
    [key_slots, scale_slots]: [&Tensor; 2],
    cache: &InPlace,
) -> Result<()> {
    let (data, strides) = cache.as_strided_target();
    let steps = (0..CACHE_RANK - 1).map(|dim| cache.stride_bytes(dim));
    let alignment = access_bytes(steps.chain([data.addr(), cache.sizes()[CACHE_RANK - 1]]));
    let args = ScatterArgs {
        keys: keys.as_ptr(),
        scales: scales.as_ptr(),
        words_per_token: (keys.sizes()[1] / size_of::<u32>() + 1).into(),
        num_tokens: key_slots.numel(),
        key_slots: Indices::of(key_slots),
        scale_slots: Indices::of(scale_slots),
        cache: data,
        cache_bytes: cache.numel(),
        sizes: std::array::from_fn(|dim| cache.sizes()[dim].into()),
        strides: std::array::from_fn(|dim| strides[dim]),
        has_whole_words: strides[CACHE_RANK - 1] == 1 && alignment >= size_of::<u32>(),
    };
    // SAFETY: all tensors are on `gpu`, and the kernel skips a slot that leaves the cache.
    unsafe { cuda::launch(gpu, serrate_scatter_keys, &args) }
}
