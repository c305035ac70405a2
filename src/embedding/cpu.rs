//! The pooled lookup with the additions of `csrc/embedding/forward.cu`, in the same order.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use super::{Lookup, Pooling, Precision};
use crate::error::{Result, ensure};
use crate::number::widen_bf16;
use crate::torch::{Element, Tensor, parallel};

/// How many ids ahead rows are requested from memory.
const PREFETCH_DISTANCE: usize = 12;
const CACHE_LINE_BYTES: usize = 64;

pub fn forward(lookup: &Lookup, output: &mut Tensor) -> Result<()> {
    match lookup.table_precision {
        Precision::F32 => forward_from::<f32>(lookup, output),
        Precision::F16 => forward_from::<f16>(lookup, output),
        Precision::BF16 => forward_from::<bf16>(lookup, output),
    }
}

fn forward_from<W: Float>(lookup: &Lookup, output: &mut Tensor) -> Result<()> {
    let Lookup { features, bags, .. } = lookup;
    let tables = tables::<W>(lookup)?;
    let (ids, offsets) = (bags.ids.indices()?, bags.offsets.indices()?);

    let output_size = output.dtype().size();
    let sample_bytes = features.total_dim * output_size;
    let mean_length = ids.len().div_ceil(offsets.len());
    let task_len = parallel::task_len(bags.batch_size, sample_bytes * (1 + mean_length));
    let tasks = output.bytes_mut().chunks_mut(task_len * sample_bytes).enumerate();
    parallel::for_each(tasks, |(task, samples)| {
        // One table at a time, so that its hot rows stay in the cache.
        for (feature, table) in tables.iter().enumerate().filter(|(_, table)| table.dim() > 0) {
            let offsets = &offsets[feature * bags.batch_size + task * task_len..];
            let columns = table.columns.start * output_size..table.columns.end * output_size;
            let targets = samples.chunks_mut(sample_bytes).map(|row| &mut row[columns.clone()]);
            pool(table, &ids, offsets, lookup.pooling, lookup.output_precision, targets);
        }
    });
    Ok(())
}

/// A feature's rows, up to the end of the buffer, since we are not told where its table ends.
struct Table<'a, W> {
    weights: &'a [W],
    columns: Range<usize>,
}

impl<W> Table<'_, W> {
    fn dim(&self) -> usize {
        self.columns.len()
    }

    #[inline(always)]
    fn row(&self, id: i64) -> Option<&[W]> {
        let start = usize::try_from(id).ok()?.checked_mul(self.dim())?;
        self.weights.get(start..)?.get(..self.dim())
    }
}

fn tables<'a, W: Float>(lookup: &Lookup<'a>) -> Result<Vec<Table<'a, W>>> {
    let dim_offsets = lookup.features.dim_offsets.indices()?;
    let total_dim = lookup.features.total_dim;
    ensure!(
        dim_offsets[0] == 0
            && dim_offsets.is_sorted()
            && dim_offsets.ends_with(&[total_dim as i64]),
        "D_offsets must rise from 0 to total_D = {total_dim}, got {dim_offsets:?}"
    );
    let weights = lookup.weights.elements();
    let table = |(&start, columns): (&i64, &[i64])| Table {
        weights: weights.get(start as usize..).unwrap_or_default(),
        columns: columns[0] as usize..columns[1] as usize,
    };
    let starts = lookup.features.weights_offsets.indices()?;
    Ok(starts.iter().zip(dim_offsets.windows(2)).map(table).collect())
}

/// Pools one bag of `offsets` into each target.
#[multiversion(targets("x86_64+avx2+f16c"))]
fn pool<'a, W: Float>(
    table: &Table<W>,
    ids: &[i64],
    offsets: &[i64],
    pooling: Pooling,
    output_precision: Precision,
    targets: impl Iterator<Item = &'a mut [u8]>,
) {
    let clamped = |offset: i64| (offset.max(0) as usize).min(ids.len());
    for (bounds, target) in offsets.windows(2).zip(targets) {
        let (start, end) = (clamped(bounds[0]), clamped(bounds[1]));
        let length = end.saturating_sub(start);
        let factor = if pooling == Pooling::Mean { (length.max(1) as f32).recip() } else { 1.0 };
        let bag = Bag { table, ids: &ids[start..], length, factor, output_precision };
        let column = bag.pool_columns::<64>(0, target);
        let column = bag.pool_columns::<16>(column, target);
        let column = bag.pool_columns::<4>(column, target);
        bag.pool_columns::<1>(column, target);
    }
}

struct Bag<'a, W> {
    table: &'a Table<'a, W>,
    /// This bag's `length` ids, and then those of the next bags.
    ids: &'a [i64],
    length: usize,
    factor: f32,
    output_precision: Precision,
}

impl<W: Float> Bag<'_, W> {
    /// From `column` on, pools N columns at a time, in registers. Returns the first column left.
    #[inline(always)]
    fn pool_columns<const N: usize>(&self, mut column: usize, target: &mut [u8]) -> usize {
        while column + N <= self.table.dim() {
            let piece =
                |position| self.table.row(*self.ids.get(position)?)?[column..].first_chunk::<N>();
            let mut sums = [0.0; N];
            for position in 0..self.length {
                if let Some(upcoming) = piece(position + PREFETCH_DISTANCE) {
                    prefetch(upcoming);
                }
                if let Some(values) = piece(position) {
                    W::add_to(&mut sums, values);
                }
            }
            sums.iter_mut().for_each(|sum| *sum *= self.factor);
            match self.output_precision {
                Precision::F32 => part::<f32, N>(target, column).copy_from_slice(&sums),
                Precision::F16 => part::<f16, N>(target, column).convert_from_f32_slice(&sums),
                Precision::BF16 => part::<bf16, N>(target, column).convert_from_f32_slice(&sums),
            }
            column += N;
        }
        column
    }
}

#[inline(always)]
fn part<T: Element, const N: usize>(row: &mut [u8], column: usize) -> &mut [T] {
    &mut bytemuck::cast_slice_mut(row)[column..][..N]
}

#[inline(always)]
fn prefetch<W>(values: &[W]) {
    for _line in values.chunks(CACHE_LINE_BYTES / size_of::<W>()) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch accesses nothing, and every x86-64 has the instruction.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_line.as_ptr().cast());
        }
    }
}

/// What a table may hold. The conversions of `half` do not inline into a vector loop.
trait Float: Element {
    fn add_to(sums: &mut [f32], values: &[Self]);
}

impl Float for f32 {
    #[inline(always)]
    fn add_to(sums: &mut [f32], values: &[Self]) {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn add_to(sums: &mut [f32], values: &[Self]) {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += widen_bf16(*value));
    }
}

impl Float for f16 {
    #[inline(always)]
    fn add_to(sums: &mut [f32], values: &[Self]) {
        #[cfg(target_arch = "x86_64")]
        if values.len().is_multiple_of(8) && is_x86_feature_detected!("f16c") {
            for (sums, &values) in sums.chunks_mut(8).zip(values.as_chunks::<8>().0) {
                // SAFETY: the CPU has the instruction.
                let widened = unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(values)) };
                f32::add_to(sums, &bytemuck::cast::<_, [f32; 8]>(widened));
            }
            return;
        }
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value.to_f32());
    }
}
