//! The arithmetic of `csrc/fp8/fused_cat.cu`, but with an exact reciprocal.

use half::bf16;
use multiversion::multiversion;

use super::{InputHalf, ROW_WIDTH};
use crate::common::number::widen_bf16;
use crate::torch::{Tensor, parallel};

pub fn fused_cat(
    pe: &InputHalf,
    nope: &InputHalf,
    power_of_two_scale: bool,
    output: &mut Tensor,
    scales: &mut Tensor,
) {
    let task_len = parallel::task_len(pe.len(), 3 * ROW_WIDTH);
    let codes = output.bytes_mut().as_chunks_mut::<ROW_WIDTH>().0;
    let tasks = codes.chunks_mut(task_len).zip(scales.elements_mut::<f32>().chunks_mut(task_len));
    parallel::for_each(tasks.enumerate(), |(task, (codes, scales))| {
        let mut row = [bf16::ZERO; ROW_WIDTH];
        for (index, (codes, scale)) in (task * task_len..).zip(codes.iter_mut().zip(scales)) {
            let (left, right) = row.split_at_mut(pe.width);
            left.copy_from_slice(row_of(pe, index));
            right.copy_from_slice(row_of(nope, index));
            *scale = quantize(&row, power_of_two_scale, codes);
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

/// Quantises a row and returns its scale. It works on bits, without branches, so that every loop
/// vectorises.
#[multiversion(targets("x86_64+avx2"))]
fn quantize(row: &[bf16; ROW_WIDTH], power_of_two_scale: bool, codes: &mut [u8; ROW_WIDTH]) -> f32 {
    let magnitudes = row.iter().map(|value| value.to_bits() & 0x7fff);
    let numbers = magnitudes.map(|bits| if bits > bf16::INFINITY.to_bits() { 0 } else { bits });
    let mut scale =
        widen_bf16(bf16::from_bits(numbers.fold(0, u16::max))).max(1e-12) * (1.0 / 448.0);
    if power_of_two_scale {
        scale = f32::from_bits((scale.to_bits() + 0x007f_ffff) & 0x7f80_0000);
    }
    let factor = scale.recip();
    for (code, value) in codes.iter_mut().zip(row) {
        *code = e4m3(widen_bf16(*value) * factor);
    }
    scale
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
