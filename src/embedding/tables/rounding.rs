//! Stores a row's weights, with the noise and the rounding of `csrc/embedding/tables/rounding.cuh`.

use bytemuck::bytes_of;

use super::format::{Format, ScaleAndBias};
use crate::common::number::Wide;

/// Sixteen random bits for each column.
#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    pub fn of(seed: u64, row: u64) -> Self {
        let bits = seed.wrapping_add(row.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ bits >> 31)
    }

    pub fn of_row(seed: u64, table: usize, row: usize) -> Self {
        Self::of(seed, (table as u64) << 48 | row as u64)
    }

    #[inline(always)]
    fn of_group(self, group: u32) -> [u16; 4] {
        let mut left = (self.0 as u32).wrapping_add(group.wrapping_mul(0x9e37_79b9));
        let mut right = (self.0 >> 32) as u32;
        for _ in 0..2 {
            let product = u64::from(left) * 0xd256_d193;
            (left, right) = ((product >> 32) as u32 ^ right, product as u32);
        }
        bytemuck::cast([left, right].map(u32::to_le))
    }

    #[inline(always)]
    fn apply(self, values: &mut [f32], change: impl Fn(f32, u32) -> f32) {
        for (group, values) in values.chunks_mut(4).enumerate() {
            let bits = self.of_group(group as u32);
            values
                .iter_mut()
                .zip(bits)
                .for_each(|(value, bits)| *value = change(*value, bits.into()));
        }
    }
}

#[inline(always)]
fn drop_bits(num_bits: u32, value: f32, noise: u32) -> f32 {
    let dropped = (1 << num_bits) - 1;
    let rounded = f32::from_bits(value.to_bits().wrapping_add(noise >> (16 - num_bits)) & !dropped);
    if value.is_nan() { value } else { rounded }
}

/// A CPU is slow on subnormal floats, so this lifts those of float16 among its smallest normal ones.
#[inline(always)]
fn round_for_f16(value: f32, noise: u32) -> f32 {
    let smallest_normal = half::f16::MIN_POSITIVE.to_f32_const();
    let lift = if value.abs() < smallest_normal { smallest_normal.copysign(value) } else { 0.0 };
    (drop_bits(13, value + lift, noise) - lift).copysign(value)
}

impl Format {
    /// Stores a whole row, rounded to the nearest unless there is noise. It overwrites `values`.
    #[inline(always)]
    pub fn store(self, values: &mut [f32], noise: Option<Noise>, row: &mut [u8]) {
        match (self, noise) {
            (Self::Int8, _) => return store_codes(values, noise, row),
            (Self::F16, Some(noise)) => noise.apply(values, round_for_f16),
            (Self::BF16, Some(noise)) => {
                noise.apply(values, |value, bits| drop_bits(16, value, bits))
            }
            _ => {}
        }
        f32::narrow(values, self.dtype(), row);
    }
}

#[inline(always)]
fn store_codes(weights: &mut [f32], noise: Option<Noise>, row: &mut [u8]) {
    let low = weights.iter().copied().fold(f32::INFINITY, f32::min);
    let scale = (weights.iter().copied().fold(f32::NEG_INFINITY, f32::max) - low) / 255.0;
    let inverse = 255.0 / (scale * 255.0 + 1e-8);
    let dither = |bits: u32| (bits as f32 + 0.5) / 65536.0 - 0.5;
    match noise {
        Some(noise) => {
            noise.apply(weights, |value, bits| (value - low).mul_add(inverse, dither(bits)))
        }
        None => weights.iter_mut().for_each(|value| *value = (*value - low) * inverse),
    }
    let (codes, range) = row.split_at_mut(weights.len());
    codes.iter_mut().zip(weights).for_each(|(code, value)| *code = value.round_ties_even() as u8);
    range.copy_from_slice(bytes_of(&ScaleAndBias { scale, bias: low }));
}
