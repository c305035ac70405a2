//! Does what each codec of `csrc/embedding/quantize/codecs.cuh` does, bit for bit.

use half::f16;

use super::CodecSettings;
use crate::embedding::quantize::cpu::{larger, smaller};
use crate::embedding::tables::{Minifloat, ScaleAndBias, power_of_two};

pub trait Codec<const BITS: usize>: Copy + Sync {
    /// Writes the trailer of a row with these extremes. Returns the function from value to code.
    fn encoder(self, extremes: (f32, f32), trailer: &mut [u8]) -> impl Fn(f32) -> u8;
    fn decoder(self, trailer: &[u8]) -> impl Fn(u8) -> f32;
}

#[derive(Clone, Copy)]
pub struct Integers;

impl<const BITS: usize> Codec<BITS> for Integers {
    #[inline(always)]
    fn encoder(self, (low, high): (f32, f32), trailer: &mut [u8]) -> impl Fn(f32) -> u8 {
        let (largest, bias) = (((1 << BITS) - 1) as f32, f16::from_f32(low + 0.0));
        let step = match f16::from_f32((high - bias.to_f32()) / largest) {
            step if step.is_nan() => f16::from_bits(0x7fff),
            step if step == f16::ZERO => f16::ONE,
            step => step,
        };
        trailer.copy_from_slice(bytemuck::bytes_of(&[step, bias]));
        let (bias, inverse) = (bias.to_f32(), 1.0 / step.to_f32());
        move |value| {
            let code = smaller(largest, larger(0.0, (value - bias) * inverse));
            (code + (1 << 23) as f32).to_bits() as u8
        }
    }

    #[inline(always)]
    fn decoder(self, trailer: &[u8]) -> impl Fn(u8) -> f32 {
        let ScaleAndBias { scale, bias } = ScaleAndBias::of_halves(trailer);
        move |code| f32::from(code).mul_add(scale, bias)
    }
}

#[derive(Clone, Copy)]
pub struct Hfp8(pub CodecSettings);

impl Codec<8> for Hfp8 {
    #[inline(always)]
    fn encoder(self, _: (f32, f32), _: &mut [u8]) -> impl Fn(f32) -> u8 {
        move |value| self.0.fp8.encode(value, self.0.largest)
    }

    #[inline(always)]
    fn decoder(self, _: &[u8]) -> impl Fn(u8) -> f32 {
        move |code| self.0.fp8.decode::<8>(code)
    }
}

#[derive(Clone, Copy)]
pub struct ScaledFp8(pub CodecSettings);

impl Codec<8> for ScaledFp8 {
    #[inline(always)]
    fn encoder(self, (low, high): (f32, f32), trailer: &mut [u8]) -> impl Fn(f32) -> u8 {
        let CodecSettings { fp8, largest, .. } = self.0;
        let scale = largest / (1e-20 + high.max(-low));
        trailer.copy_from_slice(bytemuck::bytes_of(&[scale, 0.0]));
        move |value| fp8.encode((value * scale).copysign(value), largest)
    }

    #[inline(always)]
    fn decoder(self, trailer: &[u8]) -> impl Fn(u8) -> f32 {
        let scale = ScaleAndBias::read(trailer).scale;
        move |code| self.0.fp8.decode::<8>(code) / scale
    }
}

#[derive(Clone, Copy)]
pub struct Mx4(pub CodecSettings);

impl Codec<4> for Mx4 {
    #[inline(always)]
    fn encoder(self, (low, high): (f32, f32), trailer: &mut [u8]) -> impl Fn(f32) -> u8 {
        let exponent = ((high.max(-low).abs().to_bits() + self.0.carry) >> 23).clamp(2, 254) - 2;
        trailer[0] = exponent as u8;
        let factor = power_of_two(127 - exponent as i32);
        move |value| {
            let size = smaller(6.0, value.abs() * factor);
            let normal = ((size.to_bits() + (1 << 21)) >> 22).max(254) - 252;
            let code = if size < 0.75 { u32::from(size >= 0.25) } else { normal };
            (value.to_bits() >> 31 << 3 | code) as u8
        }
    }

    #[inline(always)]
    fn decoder(self, trailer: &[u8]) -> impl Fn(u8) -> f32 {
        let scale = f32::from_bits((u32::from(trailer[0]) << 23).max(1 << 22));
        move |code| Minifloat { fraction_bits: 1, bias: 1 }.decode::<4>(code) * scale
    }
}
