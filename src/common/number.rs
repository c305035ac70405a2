//! Arithmetic on the dtypes of [`DType::NUMBERS`], for the CPU kernels.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::torch::{DType, Element};

/// The dtype of a sum or product, by PyTorch's rules.
pub fn promoted(left: DType, right: DType) -> DType {
    use DType::{BF16, F16, F32, F64, I32, I64};
    let rank = |dtype| [I32, I64, F16, BF16, F32, F64].iter().position(|&known| known == dtype);
    match (left, right) {
        (F16, BF16) | (BF16, F16) => F32,
        _ => std::cmp::max_by_key(left, right, |&dtype| rank(dtype)),
    }
}

/// Does what `bf16::to_f32` does, without the branch for NaN that keeps a loop from vectorising.
#[inline(always)]
pub fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Rounds to the nearest with ties to even, as `bf16::from_f32` does, but without a branch.
#[inline(always)]
fn narrow_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | 1 << 22 } else { rounded } >> 16) as u16)
}

/// Rounds an inexact value to the neighbour whose last bit is set. That is never a tie for a
/// narrower type, so rounding on from there gives what rounding once would.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let toward_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(toward_zero | u32::from(f64::from(nearest) != value))
}

/// A type that sums and products are computed in. Integers wrap.
///
/// A kernel is generic over this alone, and converts its tensors' bytes a block at a time.
pub trait Wide: Element {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// Converts elements of `dtype`, as `Tensor.to` does.
    fn widen(dtype: DType, bytes: &[u8], target: &mut [Self]);
    /// Rounds to elements of `dtype`. Integers reach 16-bit floats through float32.
    fn narrow(values: &[Self], dtype: DType, target: &mut [u8]);

    /// Returns the elements in `bytes`, converted into `buffer` unless they are of this type.
    #[inline(always)]
    fn widened<'a>(dtype: DType, bytes: &'a [u8], buffer: &'a mut [Self]) -> &'a [Self] {
        if dtype == Self::DTYPE {
            return cast_slice(bytes);
        }
        let target = &mut buffer[..bytes.len() / dtype.size()];
        Self::widen(dtype, bytes, target);
        target
    }

    /// Adds the elements in `bytes` to as many sums.
    #[inline(always)]
    fn add_to(sums: &mut [Self], dtype: DType, bytes: &[u8], buffer: &mut [Self]) {
        let terms = Self::widened(dtype, bytes, buffer);
        sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.plus(term));
    }
}

/// The CPU kernels convert this many elements at a time, in arrays on the stack.
pub const BLOCK_LEN: usize = 1024;

/// Cuts a row of output into blocks, and yields each with its range of columns.
pub fn blocks(row: &mut [u8], dtype: DType) -> impl Iterator<Item = (Range<usize>, &mut [u8])> {
    let size = dtype.size();
    let starts = (0..).step_by(BLOCK_LEN);
    let blocks = starts.zip(row.chunks_mut(BLOCK_LEN * size));
    blocks.map(move |(start, block)| (start..start + block.len() / size, block))
}

#[inline(always)]
fn map<A: Copy, B>(source: &[A], target: &mut [B], convert: impl Fn(A) -> B) {
    target.iter_mut().zip(source).for_each(|(slot, &value)| *slot = convert(value));
}

macro_rules! wide {
    ($($Type:ty: $plus:path, $times:path;)*) => {$(
        impl Wide for $Type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn widen(dtype: DType, bytes: &[u8], target: &mut [Self]) {
                match dtype {
                    DType::F16 if Self::DTYPE == DType::F32 => {
                        cast_slice::<_, f16>(bytes).convert_to_f32_slice(cast_slice_mut(target));
                    }
                    DType::F16 => map(cast_slice(bytes), target, |v: f16| v.to_f32() as Self),
                    DType::BF16 => map(cast_slice(bytes), target, |v| widen_bf16(v) as Self),
                    DType::F32 => map(cast_slice(bytes), target, |v: f32| v as Self),
                    DType::F64 => map(cast_slice(bytes), target, |v: f64| v as Self),
                    DType::I32 => map(cast_slice(bytes), target, |v: i32| v as Self),
                    _ => map(cast_slice(bytes), target, |v: i64| v as Self),
                }
            }

            #[inline(always)]
            fn narrow(values: &[Self], dtype: DType, target: &mut [u8]) {
                let float = |value: Self| match Self::DTYPE {
                    DType::F64 => round_to_odd(value as f64),
                    _ => value as f32,
                };
                match dtype {
                    DType::F16 if Self::DTYPE == DType::F32 => {
                        cast_slice_mut::<_, f16>(target).convert_from_f32_slice(cast_slice(values));
                    }
                    DType::F16 => map(values, cast_slice_mut(target), |v| f16::from_f32(float(v))),
                    DType::BF16 => map(values, cast_slice_mut(target), |v| narrow_bf16(float(v))),
                    DType::F32 => map(values, cast_slice_mut(target), |v| v as f32),
                    DType::F64 => map(values, cast_slice_mut(target), |v| v as f64),
                    DType::I32 => map(values, cast_slice_mut(target), |v| v as i32),
                    _ => map(values, cast_slice_mut(target), |v| v as i64),
                }
            }
        }
    )*};
}

wide! {
    f32: std::ops::Add::add, std::ops::Mul::mul;
    f64: std::ops::Add::add, std::ops::Mul::mul;
    i32: i32::wrapping_add, i32::wrapping_mul;
    i64: i64::wrapping_add, i64::wrapping_mul;
}

/// Calls a function that is generic over [`Wide`], with the type for a dtype.
macro_rules! with_wide {
    ($dtype:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $dtype {
            $crate::torch::DType::F64 => $function::<f64>($($argument),*),
            $crate::torch::DType::I32 => $function::<i32>($($argument),*),
            $crate::torch::DType::I64 => $function::<i64>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}

pub(crate) use with_wide;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_rounded_as_half_rounds_it() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                assert_eq!(narrow_bf16(value).to_bits(), bf16::from_f32(value).to_bits());
            }
        }
    }
}
