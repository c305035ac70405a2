//! The arithmetic of `csrc/fp8/fused_cat*.cu`, but with an exact reciprocal.

use half::bf16;
use multiversion::multiversion;

use super::cuda::GROUP_WIDTH;
use super::{Format, InputHalf, ROW_WIDTH};
use crate::common::number::widen_bf16;
use crate::torch::{Tensor, parallel};

pub fn fused_cat(
    pe: &InputHalf,
    nope: &InputHalf,
    format: Format,
    output: &mut Tensor,
    scales: &mut Tensor,
) {
    let task_len = parallel::task_len(pe.len(), 3 * ROW_WIDTH);
    let row_bytes = output.sizes()[1];
    let scales: &mut [u32] = bytemuck::cast_slice_mut(scales.bytes_mut());
    let tasks =
        output.bytes_mut().chunks_mut(task_len * row_bytes).zip(scales.chunks_mut(task_len));
    parallel::for_each(tasks.enumerate(), |(task, (codes, scales))| {
        let mut row = [bf16::ZERO; ROW_WIDTH];
        for (index, (codes, scale)) in
            (task * task_len..).zip(codes.chunks_mut(row_bytes).zip(scales))
        {
            let (left, right) = row.split_at_mut(pe.width);
            left.copy_from_slice(row_of(pe, index));
            right.copy_from_slice(row_of(nope, index));
            *scale = match format {
                Format::Fp8 { power_of_two_scale } => to_fp8(&row, power_of_two_scale, codes),
                Format::Fp4 => to_fp4(&row, codes),
            };
        }
    });
}

fn row_of<'a>(rows: &'a InputHalf, index: usize) -> &'a [bf16] {
    if rows.width == 0 {
        return &[];
    }
    let (group, row) = (index / rows.rows_of_group.size, index % rows.rows_of_group.size);
    let start = group * rows.groups.stride + row * rows.rows_of_group.stride;
    &rows.tensor.elements()[start..][..rows.width]
}

/// The scale that brings the largest magnitude to `largest`. Like the rest, it works on bits and
/// without branches, so that every loop vectorises.
#[inline(always)]
fn scale_for(values: &[bf16], largest: f32, is_power_of_two: bool) -> f32 {
    let magnitudes = values.iter().map(|value| value.to_bits() & 0x7fff);
    let numbers = magnitudes.map(|bits| if bits > bf16::INFINITY.to_bits() { 0 } else { bits });
    let scale = widen_bf16(bf16::from_bits(numbers.fold(0, u16::max))).max(1e-12) * largest.recip();
    match is_power_of_two {
        true => f32::from_bits((scale.to_bits() + 0x007f_ffff) & 0x7f80_0000),
        false => scale,
    }
}

/// Returns the bits of the row's scale.
#[multiversion(targets("x86_64+avx2"))]
fn to_fp8(row: &[bf16; ROW_WIDTH], power_of_two_scale: bool, codes: &mut [u8]) -> u32 {
    let scale = scale_for(row, 448.0, power_of_two_scale);
    let factor = scale.recip();
    for (code, value) in codes[..ROW_WIDTH].iter_mut().zip(row) {
        *code = e4m3(widen_bf16(*value) * factor);
    }
    scale.to_bits()
}

/// Returns the exponents of the groups' scales, a byte each.
#[multiversion(targets("x86_64+avx2"))]
fn to_fp4(row: &[bf16; ROW_WIDTH], codes: &mut [u8]) -> u32 {
    let (groups, codes) =
        (row.as_chunks::<GROUP_WIDTH>().0, codes.as_chunks_mut::<{ GROUP_WIDTH / 2 }>().0);
    u32::from_le_bytes(std::array::from_fn(|group| {
        let scale = scale_for(&groups[group], 6.0, true);
        let nibbles = groups[group].map(|value| e2m1(widen_bf16(value) * scale.recip()));
        codes[group] = std::array::from_fn(|pair| nibbles[2 * pair] | nibbles[2 * pair + 1] << 4);
        (scale.to_bits() >> 23) as u8
    }))
}

/// Rounds to the nearest E2M1, with ties toward zero. NaN gets the largest code.
#[inline(always)]
fn e2m1(value: f32) -> u8 {
    const TIES: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];
    let code = 7 - TIES.iter().map(|&tie| u8::from(value.abs() <= tie)).sum::<u8>();
    code | u8::from(value < -TIES[0]) << 3
}

/// Rounds NaN, or a value within ±464, to the nearest E4M3 with ties to even.
#[inline(always)]
fn e4m3(value: f32) -> u8 {
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    // The float whose last bit is worth one subnormal step, so that adding it does the rounding.
    const SUBNORMAL_ROUNDER: f32 = 16384.0;
    const DROPPED_BITS: u32 = 23 - 3;
    const REBIAS: u32 = (127 - 7) << 3;

    let (sign, magnitude) = (value.to_bits() >> 24 & 0x80, value.abs());
    let bits = magnitude.to_bits();
    let half_way = (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
    let normal = ((bits + half_way) >> DROPPED_BITS).wrapping_sub(REBIAS);
    let subnormal = (magnitude + SUBNORMAL_ROUNDER).to_bits() - SUBNORMAL_ROUNDER.to_bits();
    let code = sign | if magnitude < SMALLEST_NORMAL { subnormal } else { normal };
    (if value.is_nan() { 0x7f } else { code }) as u8
}
