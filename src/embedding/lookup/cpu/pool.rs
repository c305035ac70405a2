//! Pools one feature's bags: in registers where its rows have a usual format, else a row at a time.

use std::ops::{Div, Range};

use half::{bf16, f16};
use multiversion::multiversion;
use multiversion::target::target_cfg_f;

use super::readers::{Codes, Cpu, Floats, Reader};
use super::rows::{BLOCK, PREFETCH_DISTANCE, Source, row_of};
use crate::common::number::Wide;
use crate::common::offsets::clamped;
use crate::common::prefetch::prefetch;
use crate::embedding::batch::PoolingMode;
use crate::embedding::tables::{AnyFormat, Format, ServedFormat, StoredRows};
use crate::torch::{DType, Tensor};

/// Rows up to this width take so few passes that whole bags are faster than windows.
const NARROW_DIM: usize = 128;
/// How many wider rows are added at a time.
const WINDOW: usize = 12;
/// Rows beyond this width are added in blocks on the stack, so that no allocation can be vast.
const MAX_BUFFERED_DIM: usize = 1 << 15;
/// Narrow rows are added so soon that they must be requested earlier.
const NARROW_ROWS_AHEAD: usize = 32;

pub struct Feature<'a> {
    pub source: Source<'a>,
    /// They begin with the first bag to pool.
    pub offsets: &'a [i64],
    pub pooling: PoolingMode,
    /// The output has this dtype.
    pub dtype: DType,
}

impl Feature<'_> {
    /// Pools one bag into each target.
    pub fn pool<'t>(&self, targets: impl Iterator<Item = &'t mut [u8]>) {
        use AnyFormat::{Plain, Served};
        match self.source.table.format {
            Plain(Format::F64) => pool_any::<f64>(self, targets),
            _ if self.source.dim > MAX_BUFFERED_DIM || self.source.cache.is_some() => {
                pool_any::<f32>(self, targets)
            }
            Plain(Format::F32) | Served(ServedFormat::F32, _) => {
                pool_in_registers::<Floats<f32>>(self, targets)
            }
            Plain(Format::F16) | Served(ServedFormat::F16, _) => {
                pool_in_registers::<Floats<f16>>(self, targets)
            }
            Plain(Format::BF16) => pool_in_registers::<Floats<bf16>>(self, targets),
            Served(ServedFormat::Int8, _) => pool_in_registers::<Codes<8>>(self, targets),
            Served(ServedFormat::Int4, _) => pool_in_registers::<Codes<4>>(self, targets),
            _ => pool_any::<f32>(self, targets),
        }
    }

    #[inline(always)]
    fn bags<S: Sum>(&self) -> impl Iterator<Item = Bag<'_, S>> {
        let weights = self.source.sample_weights.map(Tensor::elements);
        self.offsets.windows(2).map(move |ends| {
            let positions = clamped(ends[0], ends[1], self.source.ids.len());
            let divisor =
                if self.pooling == PoolingMode::Mean { positions.len().max(1) } else { 1 };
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
        // With a constant length, short bags are spared a call of `memmove`.
        if self.dtype == S::DTYPE {
            let bytes: &[u8] = bytemuck::cast_slice(sums);
            return target[column * size_of::<S>()..][..bytes.len()].copy_from_slice(bytes);
        }
        let size = self.dtype.size();
        S::narrow(sums, self.dtype, &mut target[column * size..][..sums.len() * size]);
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn pool_any<'t, S: Sum>(feature: &Feature, targets: impl Iterator<Item = &'t mut [u8]>) {
    let (source, mut buffers) = (&feature.source, [[S::of(0); BLOCK]; 2]);
    for (bag, target) in feature.bags().zip(targets) {
        for column in (0..source.dim).step_by(BLOCK) {
            let width = BLOCK.min(source.dim - column);
            let [sums, values] = buffers.each_mut().map(|buffer| &mut buffer[..width]);
            sums.fill(S::of(0));
            for position in bag.positions.clone() {
                if let Some(row) = source.row_with_prefetch(position) {
                    row.decode(column, values);
                    bag.add(position, values, sums);
                }
            }
            bag.store(sums, column, target);
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn pool_in_registers<'t, R: Reader>(
    feature: &Feature,
    targets: impl Iterator<Item = &'t mut [u8]>,
) {
    let Source { table: StoredRows { bytes, stride, .. }, dim, ids, .. } = feature.source;
    let cpu = Cpu { has_f16c: target_cfg_f!(target_feature = "f16c") };
    let row = move |position| row_of(bytes, stride, *ids.get(position)?);
    let mut sums_so_far = vec![0.0; dim];
    let ahead = if dim <= NARROW_DIM { NARROW_ROWS_AHEAD } else { PREFETCH_DISTANCE };
    // No earlier row requests the first ones, and a task may have few more of this feature.
    let first = feature.offsets.first().map_or(0, |&offset| (offset as usize).min(ids.len()));
    (first..first + ahead)
        .filter_map(row)
        .for_each(|row| prefetch(R::bytes_of(row, 0, dim.min(NARROW_DIM))));

    for (bag, target) in feature.bags().zip(targets) {
        if dim <= NARROW_DIM || bag.positions.len() <= WINDOW {
            let whole_bag = Window { bag: &bag, positions: bag.positions.clone(), row, ahead, cpu };
            whole_bag.add::<R>(&mut sums_so_far, target);
            continue;
        }
        // A pass down a whole bag for every few columns would locate each wide row many times, and
        // come back to its page long after the TLB has dropped it.
        for start in bag.positions.clone().step_by(WINDOW) {
            let located: [_; WINDOW + PREFETCH_DISTANCE] = std::array::from_fn(|i| row(start + i));
            let positions = start..bag.positions.end.min(start + WINDOW);
            let row = |position| located[position - start];
            Window { bag: &bag, positions, row, ahead: PREFETCH_DISTANCE, cpu }
                .add::<R>(&mut sums_so_far, target);
        }
    }
}

/// Consecutive rows of a bag.
struct Window<'a, Locate> {
    bag: &'a Bag<'a, f32>,
    positions: Range<usize>,
    /// It knows the rows up to `ahead` past the window too, which are prefetched.
    row: Locate,
    ahead: usize,
    cpu: Cpu,
}

impl<'r, Locate: Fn(usize) -> Option<&'r [u8]>> Window<'_, Locate> {
    /// The last window of a bag writes to `target`, and the others to `sums_so_far`.
    #[inline(always)]
    fn add<R: Reader>(&self, sums_so_far: &mut [f32], target: &mut [u8]) {
        let column = self.add_columns::<R, 64>(0, sums_so_far, target);
        let column = self.add_columns::<R, 16>(column, sums_so_far, target);
        let column = self.add_columns::<R, 4>(column, sums_so_far, target);
        self.add_columns::<R, 1>(column, sums_so_far, target);
    }

    /// From `column` on, adds N columns at a time. Returns the first column left.
    #[inline(always)]
    fn add_columns<R: Reader, const N: usize>(
        &self,
        mut column: usize,
        sums_so_far: &mut [f32],
        target: &mut [u8],
    ) -> usize {
        let Self { bag, positions, cpu, .. } = self;
        while let Some(so_far) = sums_so_far[column..].first_chunk_mut::<N>() {
            let mut sums = if positions.start == bag.positions.start { [0.0; N] } else { *so_far };
            for position in positions.clone() {
                if let Some(upcoming) = (self.row)(position + self.ahead) {
                    prefetch(R::bytes_of(upcoming, column, N));
                }
                if let Some(row) = (self.row)(position) {
                    bag.add(position, &R::read::<N>(row, column, *cpu), &mut sums);
                }
            }
            if positions.end == bag.positions.end {
                bag.store(&mut { sums }, column, target);
            } else {
                *so_far = sums;
            }
            column += N;
        }
        column
    }
}

/// A type in which rows are added.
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
