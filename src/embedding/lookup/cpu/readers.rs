//! Reads a few columns of a row into registers, for the formats that are worth it.

use std::marker::PhantomData;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16};

use crate::common::number::widen_bf16;
use crate::embedding::tables::{SERVED_RANGE_BYTES, ScaleAndBias};
use crate::torch::Element;

/// The CPU's features, which are constants in each version of a function. Asking at run time pushes
/// the sums out of registers.
#[derive(Clone, Copy)]
pub struct Cpu {
    pub has_f16c: bool,
}

pub trait Reader {
    /// The bytes that reading so many columns touches.
    fn bytes_of(row: &[u8], column: usize, count: usize) -> &[u8];
    fn read<const N: usize>(row: &[u8], column: usize, cpu: Cpu) -> [f32; N];
}

pub struct Floats<W>(PhantomData<W>);

impl<W: Float> Reader for Floats<W> {
    #[inline(always)]
    fn bytes_of(row: &[u8], column: usize, count: usize) -> &[u8] {
        &row[column * size_of::<W>()..][..count * size_of::<W>()]
    }

    #[inline(always)]
    fn read<const N: usize>(row: &[u8], column: usize, cpu: Cpu) -> [f32; N] {
        // A served row may have any alignment.
        let mut values = [W::zeroed(); N];
        cast_slice_mut(&mut values).copy_from_slice(Self::bytes_of(row, column, N));
        W::widen_all(&values, cpu)
    }
}

/// Reads served rows of integers.
pub struct Codes<const BITS: usize>;

impl<const BITS: usize> Reader for Codes<BITS> {
    #[inline(always)]
    fn bytes_of(row: &[u8], column: usize, count: usize) -> &[u8] {
        &row[column * BITS / 8..][..SERVED_RANGE_BYTES + count * BITS / 8]
    }

    #[inline(always)]
    fn read<const N: usize>(row: &[u8], column: usize, cpu: Cpu) -> [f32; N] {
        let (range, codes) = row.split_at(SERVED_RANGE_BYTES);
        let [scale, bias] = f16::widen_all::<2>(&pod_read_unaligned(range), cpu);
        // With a constant length, the loops unroll.
        let codes = &codes[column * BITS / 8..][..(N * BITS).div_ceil(8)];
        let mut values = [0.0; N];
        ScaleAndBias { scale, bias }.unpack::<BITS>(
            codes,
            if N == 1 { column % (8 / BITS) } else { 0 },
            &mut values,
        );
        values
    }
}

/// The conversions of `half` do not inline into a vector loop.
pub trait Float: Element {
    fn widen_all<const N: usize>(values: &[Self; N], cpu: Cpu) -> [f32; N];
}

impl Float for f32 {
    #[inline(always)]
    fn widen_all<const N: usize>(values: &[Self; N], _: Cpu) -> [f32; N] {
        *values
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen_all<const N: usize>(values: &[Self; N], _: Cpu) -> [f32; N] {
        let mut wide = [0.0; N];
        wide.iter_mut().zip(values).for_each(|(wide, &value)| *wide = widen_bf16(value));
        wide
    }
}

impl Float for f16 {
    #[allow(unsafe_code)]
    #[inline(always)]
    fn widen_all<const N: usize>(values: &[Self; N], cpu: Cpu) -> [f32; N] {
        let mut wide = [0.0; N];
        if cpu.has_f16c {
            #[cfg(target_arch = "x86_64")]
            for (wide, values) in wide.chunks_mut(8).zip(values.chunks(8)) {
                let mut padded = [f16::ZERO; 8];
                padded[..values.len()].copy_from_slice(values);
                // SAFETY: the CPU has the instruction.
                let vector = unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(padded)) };
                wide.copy_from_slice(&bytemuck::cast::<_, [f32; 8]>(vector)[..values.len()]);
            }
            return wide;
        }
        wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.to_f32());
        wide
    }
}
