//! Pools one feature's bags: in registers where its rows are all plain floats, else a row at a time.

use std::ops::{Div, Range};

use half::{bf16, f16};
use multiversion::multiversion;
use multiversion::target::target_cfg_f;

use super::rows::{BLOCK, PREFETCH_DISTANCE, Table, prefetch, row_of};
use crate::embedding::format::Format;
use crate::embedding::lookup::Pooling;
use crate::number::{Wide, widen_bf16};
use crate::offsets::clamped;
use crate::torch::{DType, Element, Tensor};

pub struct Feature<'a> {
    pub table: Table<'a>,
    /// From the first bag to pool on.
    pub offsets: &'a [i64],
    pub pooling: Pooling,
    /// Of the output.
    pub dtype: DType,
}

impl Feature<'_> {
    /// Pools one bag into each target.
    pub fn pool<'t>(&self, targets: impl Iterator<Item = &'t mut [u8]>) {
        match (self.table.backing.format, &self.table.cache) {
            (Format::F32, None) => pool_floats::<f32>(self, targets),
            (Format::F16, None) => pool_floats::<f16>(self, targets),
            (Format::BF16, None) => pool_floats::<bf16>(self, targets),
            (Format::F64, _) => pool_any::<f64>(self, targets),
            _ => pool_any::<f32>(self, targets),
        }
    }

    #[inline(always)]
    fn bags<S: Sum>(&self) -> impl Iterator<Item = Bag<'_, S>> {
        let weights = self.table.sample_weights.map(Tensor::elements);
        self.offsets.windows(2).map(move |ends| {
            let positions = clamped(ends[0], ends[1], self.table.ids.len());
            let divisor = if self.pooling == Pooling::Mean { positions.len().max(1) } else { 1 };
            Bag { positions, weights, factor: S::of(1) / S::of(divisor), dtype: self.dtype }
        })
    }
}

struct Bag<'a, S> {
    positions: Range<usize>,
    weights: Option<&'a [S]>,
    factor: S,
    dtype: DType,
}

impl<S: Sum> Bag<'_, S> {
    #[inline(always)]
    fn add(&self, position: usize, values: &[S], sums: &mut [S]) {
        let terms = sums.iter_mut().zip(values);
        match self.weights.map(|weights| weights[position]) {
            Some(weight) => terms.for_each(|(sum, &value)| *sum = value.mul_add(weight, *sum)),
            None => terms.for_each(|(sum, &value)| *sum = sum.plus(value)),
        }
    }

    #[inline(always)]
    fn store(&self, sums: &mut [S], column: usize, target: &mut [u8]) {
        sums.iter_mut().for_each(|sum| *sum = sum.times(self.factor));
        let size = self.dtype.size();
        S::narrow(sums, self.dtype, &mut target[column * size..][..sums.len() * size]);
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn pool_any<'t, S: Sum>(feature: &Feature, targets: impl Iterator<Item = &'t mut [u8]>) {
    let (table, mut buffers) = (&feature.table, [[S::of(0); BLOCK]; 2]);
    for (bag, target) in feature.bags().zip(targets) {
        for column in (0..table.dim).step_by(BLOCK) {
            let width = BLOCK.min(table.dim - column);
            let [sums, values] = buffers.each_mut().map(|buffer| &mut buffer[..width]);
            sums.fill(S::of(0));
            for position in bag.positions.clone() {
                if let Some(row) = table.row_with_prefetch(position) {
                    row.decode(column, values);
                    bag.add(position, values, sums);
                }
            }
            bag.store(sums, column, target);
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn pool_floats<'t, W: Float>(feature: &Feature, targets: impl Iterator<Item = &'t mut [u8]>) {
    let Table { backing, dim, ids, .. } = &feature.table;
    // Even no bytes must be aligned to be cast.
    let items = bytemuck::try_cast_slice(backing.bytes).unwrap_or_default();
    let cpu = Cpu { has_f16c: target_cfg_f!(target_feature = "f16c") };
    let table = Floats::<W> { items, dim: *dim, ids, cpu };
    for (bag, target) in feature.bags().zip(targets) {
        let column = table.pool_columns::<64>(&bag, 0, target);
        let column = table.pool_columns::<16>(&bag, column, target);
        let column = table.pool_columns::<4>(&bag, column, target);
        table.pool_columns::<1>(&bag, column, target);
    }
}

struct Floats<'a, W> {
    items: &'a [W],
    dim: usize,
    ids: &'a [i64],
    cpu: Cpu,
}

/// A constant in each version of a function. Asking at run time pushes the sums out of registers.
#[derive(Clone, Copy)]
struct Cpu {
    has_f16c: bool,
}

impl<W: Float> Floats<'_, W> {
    /// From `column` on, pools N columns at a time. Returns the first column left.
    #[inline(always)]
    fn pool_columns<const N: usize>(
        &self,
        bag: &Bag<f32>,
        mut column: usize,
        target: &mut [u8],
    ) -> usize {
        while column + N <= self.dim {
            let piece = |position| {
                row_of(self.items, self.dim, *self.ids.get(position)?)?[column..].first_chunk::<N>()
            };
            let mut sums = [0.0; N];
            for position in bag.positions.clone() {
                if let Some(upcoming) = piece(position + PREFETCH_DISTANCE) {
                    prefetch(upcoming);
                }
                if let Some(values) = piece(position) {
                    bag.add(position, &W::widen_all(values, self.cpu), &mut sums);
                }
            }
            bag.store(&mut { sums }, column, target);
            column += N;
        }
        column
    }
}

/// What rows are added in.
trait Sum: Wide + Div<Output = Self> {
    fn of(count: usize) -> Self;
    fn mul_add(self, factor: Self, term: Self) -> Self;
}

macro_rules! sums {
    ($($Type:ty),*) => {$(
        impl Sum for $Type {
            #[inline(always)]
            fn of(count: usize) -> Self {
                count as Self
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                self.mul_add(factor, term)
            }
        }
    )*};
}

sums!(f32, f64);

/// The conversions of `half` do not inline into a vector loop.
trait Float: Element {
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
    #[inline(always)]
    fn widen_all<const N: usize>(values: &[Self; N], cpu: Cpu) -> [f32; N] {
        let mut wide = [0.0; N];
        if N.is_multiple_of(8) && cpu.has_f16c {
            #[cfg(target_arch = "x86_64")]
            for (wide, &values) in
                wide.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0)
            {
                // SAFETY: the CPU has the instruction.
                *wide = bytemuck::cast(unsafe {
                    std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(values))
                });
            }
            return wide;
        }
        wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.to_f32());
        wide
    }
}
