//! The floats of `csrc/embedding/tables/minifloat.cuh`.

use crate::error::{Result, ensure};

crate::cuda::declarations!("embedding/tables/minifloat.cuh");

const MAX_BIAS: i64 = 120;

#[inline(always)]
pub fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

impl Minifloat {
    /// A format of eight bits. Each number comes with the name of its argument.
    pub fn of_bytes(
        (bits_name, bits): (&str, i64),
        (bias_name, bias): (&str, i64),
    ) -> Result<Self> {
        ensure!((1..=7).contains(&bits), "{bits_name} must be from 1 to 7, got {bits}");
        ensure!(
            (0..=MAX_BIAS).contains(&bias),
            "{bias_name} must be from 0 to {MAX_BIAS}, got {bias}"
        );
        Ok(Self { fraction_bits: 7 - bits as i32, bias: bias as i32 })
    }

    /// It makes no subnormal float32 on the way, which a CPU handles slowly or flushes.
    #[inline(always)]
    pub fn decode<const BITS: u32>(self, code: u8) -> f32 {
        let Self { fraction_bits, bias } = self;
        let (sign, magnitude) =
            (u32::from(code) >> (BITS - 1), u32::from(code) % (1 << (BITS - 1)));
        let normal = (magnitude << (23 - fraction_bits)) + (((127 - bias) as u32) << 23);
        let subnormal = magnitude as i32 as f32 * power_of_two(1 - bias - fraction_bits);
        let size = if magnitude >> fraction_bits == 0 { subnormal.to_bits() } else { normal };
        f32::from_bits(sign << 31 | size)
    }

    #[inline(always)]
    pub fn encode(self, value: f32, largest: f32) -> u8 {
        let Self { fraction_bits, bias } = self;
        let size = if value.abs() < largest { value.abs() } else { largest };
        let (dropped, bits) =
            (23 - fraction_bits, size.to_bits().wrapping_sub(((127 - bias) as u32) << 23));
        let normal = bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        let subnormal = size * power_of_two(bias - 1 + fraction_bits) + (1 << 23) as f32;
        let code = if size < power_of_two(1 - bias) { subnormal.to_bits() & 255 } else { normal };
        (value.to_bits() >> 31 << 7 | code.min(127)) as u8
    }
}
