//! The backward pass on the CPU. A task takes consecutive whole runs of the entries.

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice_mut};
use multiversion::multiversion;

use super::optimizers::{OptimType, RowState, dot};
use super::step::Step;
use super::{Backward, Update};
use crate::common::number::Wide;
use crate::common::prefetch::prefetch_front;
use crate::embedding::batch::{Entries, GradientSource};
use crate::embedding::cache::rows::CachedRows;
use crate::embedding::tables::{
    Format, Location, NUM_PARTS, Noise, Region, Storage, Table, TableSet,
};
use crate::error::Result;
use crate::torch::{InPlace, Tensor, parallel};

/// How far ahead rows and gradients are requested from memory, and how much of each.
const RUNS_AHEAD: usize = 8;
const ENTRIES_AHEAD: usize = 12;
const PREFETCH_BYTES: usize = 1024;
/// A longer run is summed in chunks, or a hot row's sum would swallow its later terms.
const CHUNK: usize = 256;

pub fn count_step(settings: &Tensor, count: &InPlace, step: &mut Tensor) {
    let (settings, number) =
        (Step::read(Some(settings)), count.elements::<i64>()[0].wrapping_add(1));
    // SAFETY: no slice is in use.
    unsafe { count.store_index(&[0], number) };
    step.bytes_mut().copy_from_slice(bytes_of(&settings.numbered(number as f64)));
}

/// Finds the rows of entries.
struct RowFinder<'a> {
    keys: &'a [i64],
    tables: &'a [Table],
    no_key: i64,
    max_dim: usize,
    cached: &'a CachedRows<'a>,
    /// With a cache, each entry has one.
    locations: &'a [i32],
}

impl<'a> RowFinder<'a> {
    fn new(tables: &TableSet<'a>, keys: &'a [i64], cached: &'a CachedRows) -> Self {
        let (no_key, max_dim, locations) =
            (tables.no_key as i64, tables.max_dim, cached.locations_on_cpu());
        Self { keys, tables: tables.tables_on_cpu(), no_key, max_dim, cached, locations }
    }

    /// The table that holds this entry's key, and the row within that table.
    #[inline(always)]
    fn table_at(&self, position: usize) -> Option<(&Table, usize)> {
        let key = *self.keys.get(position).filter(|&&key| key < self.no_key)?;
        let table = &self.tables[Table::number_of(self.tables, key)];
        Some((table, (key - table.first_key) as usize))
    }

    /// The entry must have a row.
    #[inline(always)]
    fn noise_at(&self, position: usize, seed: u64) -> Noise {
        let (key, table) =
            (self.keys[position], Table::number_of(self.tables, self.keys[position]));
        Noise::of_row(seed, table, (key - self.tables[table].first_key) as usize)
    }

    /// Decodes an entry's weights into the front of `buffer`, and returns that front.
    #[inline(always)]
    fn load<'b>(
        &self,
        position: usize,
        weights: &Storage,
        buffer: &'b mut [f32],
    ) -> Option<&'b [f32]> {
        let (table, row) = self.table_at(position)?;
        let (stored, format) =
            self.cached.locate(0, self.locations.get(position), (weights, table.weights(), row))?;
        // SAFETY: the row lies inside its buffer, which an op that calls this does not write.
        format.load(unsafe { &*stored }, &mut buffer[..table.dim()]);
        Some(&buffer[..table.dim()])
    }

    fn task_len(&self) -> usize {
        parallel::task_len(self.keys.len(), 2 * size_of::<f32>() * self.max_dim)
    }
}

/// Reads the gradient of the output.
struct GradientReader<'a> {
    call: &'a Backward<'a>,
    gradient: &'a [u8],
    step: Step,
}

impl<'a> GradientReader<'a> {
    fn new(call: &'a Backward) -> Self {
        Self { call, gradient: call.gradient.bytes(), step: Step::read(call.step) }
    }

    #[inline(always)]
    fn stored_gradient(&self, source: GradientSource, dim: usize) -> Option<&[u8]> {
        let size = self.call.gradient.dtype().size();
        self.gradient
            .get(source.vector as usize * self.call.gradient_layout.vector_width * size..)?
            .get(..dim * size)
    }

    /// Returns as many clipped values as `buffer` holds.
    #[inline(always)]
    fn gradient<'b>(&'b self, source: GradientSource, buffer: &'b mut [f32]) -> &'b [f32] {
        let (dtype, limit) = (self.call.gradient.dtype(), self.step.max_gradient);
        let bytes = self.stored_gradient(source, buffer.len()).expect("entries point into it");
        if limit == f32::INFINITY {
            return f32::widened(dtype, bytes, buffer);
        }
        f32::widen(dtype, bytes, buffer);
        buffer.iter_mut().for_each(|g| *g = if g.abs() > limit { limit.copysign(*g) } else { *g });
        buffer
    }

    #[inline(always)]
    fn sum(
        &self,
        sources: impl Iterator<Item = GradientSource>,
        sums: &mut [f32],
        buffer: &mut [f32],
    ) {
        sums.fill(0.0);
        for source in sources {
            let terms = sums.iter_mut().zip(self.gradient(source, buffer));
            terms.for_each(|(sum, term)| *sum = term.mul_add(source.factor, *sum));
        }
    }
}

pub(super) fn update(
    call: &Backward,
    entries: Entries<&Tensor>,
    update: &Update,
    cached: &CachedRows,
) -> Result<()> {
    let keys = entries.keys.indices()?;
    let run_starts = update.run_starts.map(Tensor::indices).transpose()?;
    let target = Target {
        rows: RowFinder::new(&call.rows.tables, &keys, cached),
        parts: &update.parts,
        run_starts: run_starts.as_deref(),
        seed: update.seed.map(|seed| seed.elements::<i64>()[0].cast_unsigned()),
        measures: update.measures,
    };
    let (reader, sources, task_len) =
        (GradientReader::new(call), entries.source_at(), target.rows.task_len());
    // Only the key of no row may have several runs, so a search would not find the end of its run.
    let start_of_task = |task: usize| match keys.split_at(keys.len().min(task * task_len)) {
        (earlier @ [.., last], rest) if *last != target.rows.no_key => {
            earlier.len() + rest.partition_point(|key| key == last)
        }
        (earlier, _) => earlier.len(),
    };
    parallel::for_each(0..keys.len().div_ceil(task_len), |task| {
        let positions = start_of_task(task)..start_of_task(task + 1);
        update_runs(&reader, &sources, positions, update.optimizer(), &target);
    });
    Ok(())
}

/// The rows that an update writes.
struct Target<'a> {
    rows: RowFinder<'a>,
    parts: &'a [Storage<'a>; NUM_PARTS],
    run_starts: Option<&'a [i64]>,
    seed: Option<u64>,
    measures: bool,
}

impl Target<'_> {
    /// Returns the width, the format and the parts of the row at which a run starts.
    #[inline(always)]
    fn locate(&self, position: usize) -> Option<(usize, Format, [*mut [u8]; NUM_PARTS])> {
        let (table, mut row) = self.rows.table_at(position)?;
        if self.measures {
            let floats = Region::new(Format::F32, 1, Location::Device, 0);
            let square = self.parts[1].locate(&floats, position)?;
            let absent = self.parts[0].locate(&Region::default(), 0)?;
            return Some((table.dim(), Format::F32, [absent, square, absent]));
        }
        let mut weights = *table.weights();
        if let Some(starts) = self.run_starts {
            (row, weights.start) =
                (starts.partition_point(|&start| start <= position as i64) - 1, 0);
        }
        let location = self.rows.locations.get(position);
        let locate = |part: usize, region: &Region| {
            self.rows.cached.locate(part, location, (&self.parts[part], region, row))
        };
        let (weights, format) = locate(0, &weights)?;
        let state = |part: usize| locate(part, &table.parts[part]).map(|(bytes, _)| bytes);
        Some((table.dim(), format, [weights, state(1)?, state(2)?]))
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn update_runs(
    reader: &GradientReader,
    sources: &impl Fn(usize) -> GradientSource,
    positions: Range<usize>,
    optimizer: OptimType,
    target: &Target,
) {
    let [mut sums, mut row, mut scratch] = [(); 3].map(|_| vec![0.0; target.rows.max_dim]);
    let (last, mut end) = (positions.end.saturating_sub(1), positions.start);
    let mut runs =
        target.rows.keys[positions].chunk_by(|left, right| left == right).filter_map(|keys| {
            let run = end..end + keys.len();
            end = run.end;
            let (dim, format, parts) = target.locate(run.start)?;
            parts.iter().for_each(|&part| prefetch_front(part, PREFETCH_BYTES));
            Some((run, dim, format, parts))
        });
    let mut requested: VecDeque<_> = runs.by_ref().take(RUNS_AHEAD).collect();
    while let Some((run, dim, format, [stored, momentum1, momentum2])) = requested.pop_front() {
        if let Some(upcoming) = runs.next() {
            requested.push_back(upcoming);
        }
        let (gradient, weights, buffer) = (&mut sums[..dim], &mut row[..dim], &mut scratch[..dim]);

        let source_at = |position: usize| {
            let upcoming = sources(last.min(position + ENTRIES_AHEAD));
            prefetch_front(reader.stored_gradient(upcoming, dim).unwrap_or(&[]), PREFETCH_BYTES);
            sources(position)
        };
        let chunk_from = |first: usize| (first..run.end.min(first + CHUNK)).map(source_at);
        reader.sum(chunk_from(run.start), gradient, buffer);
        for first in run.clone().step_by(CHUNK).skip(1) {
            reader.sum(chunk_from(first), weights, buffer);
            gradient.iter_mut().zip(&*weights).for_each(|(sum, part)| *sum += part);
        }

        // SAFETY: these lie inside the module's buffers, which overlap neither each other nor the
        // gradient. Only this run has this row.
        let (stored, momentum1, momentum2) =
            unsafe { (&mut *stored, &mut *momentum1, &mut *momentum2) };
        let (momentum1, momentum2) = (cast_slice_mut(momentum1), cast_slice_mut(momentum2));
        if target.measures {
            momentum1[0] = dot(gradient, gradient);
            continue;
        }
        format.load(stored, weights);
        optimizer.update(RowState { gradient, weights, momentum1, momentum2 }, &reader.step);
        let noise = target.seed.map(|seed| target.rows.noise_at(run.start, seed));
        format.store(weights, noise, stored);
    }
}

pub(super) fn weight_gradients(
    call: &Backward,
    entries: Entries<&Tensor>,
    (weights, cached): (Storage, &CachedRows),
    results: &mut Tensor,
) -> Result<()> {
    let keys = entries.keys.indices()?;
    let rows = RowFinder::new(&call.rows.tables, &keys, cached);
    let (reader, sources, task_len) =
        (GradientReader::new(call), entries.source_at(), rows.task_len());
    parallel::for_each(
        results.elements_mut().chunks_mut(task_len).enumerate(),
        |(task, results)| {
            multiply(&reader, &sources, (&rows, &weights), task * task_len, results);
        },
    );
    Ok(())
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn multiply(
    reader: &GradientReader,
    sources: &impl Fn(usize) -> GradientSource,
    rows: (&RowFinder, &Storage),
    first: usize,
    results: &mut [f32],
) {
    let (rows, weights) = rows;
    let [mut row, mut buffer] = [(); 2].map(|_| vec![0.0; rows.max_dim]);
    results.fill(0.0);
    for (position, result) in (first..).zip(results) {
        if let Some(values) = rows.load(position, weights, &mut row) {
            let source = sources(position);
            *result =
                dot(values, reader.gradient(source, &mut buffer[..values.len()])) * source.factor;
        }
    }
}

pub fn kept_rows(
    tables: &TableSet,
    keys: &Tensor,
    (weights, cached): (Storage, &CachedRows),
    copy: &mut [f32],
) -> Result<()> {
    let keys = keys.indices()?;
    let rows = RowFinder::new(tables, &keys, cached);
    let (task_len, width) = (rows.task_len(), tables.max_dim);
    parallel::for_each(copy.chunks_mut(task_len * width).enumerate(), |(task, copy)| {
        copy.fill(0.0);
        for (position, row) in (task * task_len..).zip(copy.chunks_mut(width)) {
            rows.load(position, &weights, row);
        }
    });
    Ok(())
}
