//! The arithmetic of `csrc/fp8/fused_cat.cu`, but with an exact reciprocal.

use float8::F8E4M3;
use half::bf16;

use super::{ROW_WIDTH, Rows};
use crate::torch::{Tensor, parallel};

pub fn fused_cat(
    pe: &Rows,
    nope: &Rows,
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

fn row_of<'a>(rows: &'a Rows, index: usize) -> &'a [bf16] {
    if rows.width == 0 {
        return &[];
    }
    let (group, row) = (index / rows.rows_of_group.size, index % rows.rows_of_group.size);
    let start = group * rows.groups.stride + row * rows.rows_of_group.stride;
    &rows.tensor.elements()[start..][..rows.width]
}

/// Returns the scale.
fn quantize(row: &[bf16; ROW_WIDTH], power_of_two_scale: bool, codes: &mut [u8; ROW_WIDTH]) -> f32 {
    let values = row.map(bf16::to_f32);
    // `max` ignores NaN.
    let maximum = values.iter().fold(1e-12_f32, |maximum, value| maximum.max(value.abs()));
    let mut scale = maximum * (1.0 / 448.0);
    if power_of_two_scale {
        scale = f32::from_bits((scale.to_bits() + 0x007f_ffff) & 0x7f80_0000);
    }
    let factor = scale.recip();
    *codes = values.map(|value| e4m3(value * factor));
    scale
}

fn e4m3(value: f32) -> u8 {
    // The GPU has one NaN, without a sign.
    if value.is_nan() { 0x7f } else { F8E4M3::from_f32(value).to_bits() }
}
