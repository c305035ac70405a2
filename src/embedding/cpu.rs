//! The pooled lookup with the additions of `csrc/embedding/forward.cu`, in the same order.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use super::{Lookup, Pooling, Precision};
use crate::error::{Result, ensure};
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
    let (ids, offsets) = (bags.ids.indices(), bags.offsets.indices());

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
    let (dim_offsets, total_dim) = (lookup.features.dim_offsets.indices(), lookup.features.total_dim);
    ensure!(
        dim_offsets[0] == 0 && dim_offsets.is_sorted() && dim_offsets.ends_with(&[total_dim as i64]),
        "D_offsets must rise from 0 to total_D = {total_dim}, got {dim_offsets:?}"
    );
    let weights = lookup.weights.elements();
    let table = |(&start, columns): (&i64, &[i64])| Table {
        weights: weights.get(start as usize..).unwrap_or_default(),
        columns: columns[0] as usize..columns[1] as usize,
    };
    Ok(lookup.features.weights_offsets.indices().iter().zip(dim_offsets.windows(2)).map(table).collect())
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
    let mut sums = vec![0.0; table.dim()];
    let mut widened = vec![0.0; table.dim()];
    for (bounds, target) in offsets.windows(2).zip(targets) {
        let bag = clamped(bounds[0])..clamped(bounds[1]);
        sums.fill(0.0);
        for position in bag.clone() {
            if let Some(row) = ids.get(position + PREFETCH_DISTANCE).and_then(|&id| table.row(id)) {
                prefetch(row);
            }
            if let Some(row) = table.row(ids[position]) {
                let row = W::widen(row, &mut widened);
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
        }
        if pooling == Pooling::Mean && bag.len() > 1 {
            let reciprocal = (bag.len() as f32).recip();
            sums.iter_mut().for_each(|sum| *sum *= reciprocal);
        }
        match output_precision {
            Precision::F32 => target.copy_from_slice(bytemuck::cast_slice(&sums)),
            Precision::F16 => bytemuck::cast_slice_mut::<_, f16>(target).convert_from_f32_slice(&sums),
            Precision::BF16 => bytemuck::cast_slice_mut::<_, bf16>(target).convert_from_f32_slice(&sums),
        }
    }
}

#[inline(always)]
fn prefetch<W>(row: &[W]) {
    #[cfg(target_arch = "x86_64")]
    for line in row.chunks(CACHE_LINE_BYTES / size_of::<W>()) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch accesses nothing, and every x86-64 has the instruction.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) }
    }
}

/// What a table may hold.
trait Float: Element {
    fn widen<'a>(row: &'a [Self], buffer: &'a mut [f32]) -> &'a [f32];
}

impl Float for f32 {
    #[inline(always)]
    fn widen<'a>(row: &'a [Self], _: &'a mut [f32]) -> &'a [f32] {
        row
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen<'a>(row: &'a [Self], buffer: &'a mut [f32]) -> &'a [f32] {
        row.convert_to_f32_slice(buffer);
        buffer
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen<'a>(row: &'a [Self], buffer: &'a mut [f32]) -> &'a [f32] {
        row.convert_to_f32_slice(buffer);
        buffer
    }
}
