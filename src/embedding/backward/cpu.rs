//! The backward pass on the CPU. A task is a stretch of whole runs of the sorted entries.

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use multiversion::multiversion;

use super::cached::{CachedRows, Home};
use super::entries::{Entries, Source};
use super::optimizers::{Optimizer, Row, dot};
use super::rounding::{self, Noise};
use super::step::Step;
use super::storage::{NUM_PARTS, Place, Storage, TableLayout};
use super::{Backward, Update};
use crate::common::number::Wide;
use crate::common::prefetch::prefetch_front;
use crate::embedding::format::Format;
use crate::error::Result;
use crate::torch::{Tensor, parallel};

/// How far ahead rows and gradients are requested from memory, and how much of each.
const RUNS_AHEAD: usize = 8;
const ENTRIES_AHEAD: usize = 12;
const PREFETCH_BYTES: usize = 1024;
/// A longer run is summed in parts, or a hot row's sum would swallow its later terms.
const CHUNK: usize = 256;

/// What every task reads.
struct Reader<'a> {
    call: &'a Backward<'a>,
    keys: &'a [i64],
    tables: &'a [TableLayout],
    gradient: &'a [u8],
    step: Step,
    cached: &'a CachedRows<'a>,
    /// Of each entry in the cache, if there is one.
    locations: &'a [i32],
}

impl<'a> Reader<'a> {
    fn new(call: &'a Backward, keys: &'a [i64], cached: &'a CachedRows) -> Self {
        let (tables, gradient) = (cast_slice(call.lookup.tables.bytes()), call.gradient.bytes());
        let locations = cached.locations_on_host();
        Self { call, keys, tables, gradient, step: Step::read(call.step), cached, locations }
    }

    /// With the row's number in it.
    #[inline(always)]
    fn table_at(&self, position: usize) -> Option<(&TableLayout, usize)> {
        let key = *self
            .keys
            .get(position)
            .filter(|&&key| key < self.call.lookup.batch.shape.num_rows as i64)?;
        let table = &self.tables[TableLayout::number_of(self.tables, key)];
        Some((table, (key - table.first_row) as usize))
    }

    #[inline(always)]
    fn locate(&self, position: usize, part: usize, home: Home) -> Option<(*mut [u8], Format)> {
        self.cached.locate(self.locations.get(position), part, home)
    }

    #[inline(always)]
    fn stored_gradient(&self, source: Source, dim: usize) -> Option<&[u8]> {
        let size = self.call.gradient.dtype().size();
        self.gradient
            .get(source.piece as usize * self.call.pieces.width * size..)?
            .get(..dim * size)
    }

    /// Clipped, and as long as `buffer`.
    #[inline(always)]
    fn gradient<'b>(&'b self, source: Source, buffer: &'b mut [f32]) -> &'b [f32] {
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
    fn sum(&self, sources: impl Iterator<Item = Source>, sums: &mut [f32], buffer: &mut [f32]) {
        sums.fill(0.0);
        for source in sources {
            let terms = sums.iter_mut().zip(self.gradient(source, buffer));
            terms.for_each(|(sum, term)| *sum = term.mul_add(source.factor, *sum));
        }
    }
}

pub fn update(
    call: &Backward,
    entries: &Entries,
    update: &Update,
    cached: &CachedRows,
) -> Result<()> {
    let keys = entries.keys.indices()?;
    let run_starts = update.run_starts.map(Tensor::indices).transpose()?;
    let seed = update.seed.map(|seed| seed.elements::<i64>()[0].cast_unsigned());
    let (reader, sources) = (Reader::new(call, &keys, cached), entries.sources());

    let task_len = parallel::task_len(keys.len(), 8 * call.lookup.batch.shape.max_dim);
    let start_of_task = |task: usize| match keys.get(task * task_len) {
        Some(first) => keys.partition_point(|key| key < first),
        None => keys.len(),
    };
    parallel::for_each(0..keys.len().div_ceil(task_len), |task| {
        let positions = start_of_task(task)..start_of_task(task + 1);
        let target = Target { parts: &update.parts, run_starts: run_starts.as_deref(), seed };
        update_runs(&reader, &sources, positions, update.optimizer, target);
    });
    Ok(())
}

struct Target<'a> {
    parts: &'a [Storage<'a>; NUM_PARTS],
    run_starts: Option<&'a [i64]>,
    seed: Option<u64>,
}

impl Target<'_> {
    /// The width, the format and the parts of the row at which a run starts.
    #[inline(always)]
    fn locate(
        &self,
        reader: &Reader,
        position: usize,
    ) -> Option<(usize, Format, [*mut [u8]; NUM_PARTS])> {
        let (&TableLayout { dim, mut places, .. }, mut row) = reader.table_at(position)?;
        if let Some(starts) = self.run_starts {
            (row, places[0]) =
                (starts.partition_point(|&start| start <= position as i64) - 1, Place::at(0));
        }
        let home = |part: usize| Home { storage: &self.parts[part], place: places[part], row, dim };
        let (weights, format) = reader.locate(position, 0, home(0))?;
        let state = |part| reader.locate(position, part, home(part)).map(|(bytes, _)| bytes);
        Some((dim, format, [weights, state(1)?, state(2)?]))
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn update_runs(
    reader: &Reader,
    sources: &impl Fn(usize) -> Source,
    positions: Range<usize>,
    optimizer: Optimizer,
    target: Target,
) {
    let [mut sums, mut row, mut scratch] =
        [(); 3].map(|_| vec![0.0; reader.call.lookup.batch.shape.max_dim]);
    let (last, mut end) = (positions.end.saturating_sub(1), positions.start);
    let mut runs =
        reader.keys[positions].chunk_by(|left, right| left == right).filter_map(|keys| {
            let run = end..end + keys.len();
            end = run.end;
            let (dim, format, parts) = target.locate(reader, run.start)?;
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
        format.decode(stored, weights);
        optimizer.update(Row { gradient, weights, momentum1, momentum2 }, &reader.step);
        let noise = target.seed.map(|seed| Noise::of(seed, reader.keys[run.start].cast_unsigned()));
        rounding::store(weights, format, noise, stored);
    }
}

pub fn weight_gradients(
    call: &Backward,
    entries: &Entries,
    weights: Storage,
    cached: &CachedRows,
    results: &mut Tensor,
) -> Result<()> {
    let keys = entries.keys.indices()?;
    let (reader, sources) = (Reader::new(call, &keys, cached), entries.sources());
    let task_len = parallel::task_len(keys.len(), 8 * call.lookup.batch.shape.max_dim);
    parallel::for_each(
        results.elements_mut().chunks_mut(task_len).enumerate(),
        |(task, results)| {
            multiply(&reader, &sources, &weights, task * task_len, results);
        },
    );
    Ok(())
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn multiply(
    reader: &Reader,
    sources: &impl Fn(usize) -> Source,
    weights: &Storage,
    first: usize,
    results: &mut [f32],
) {
    let mut buffers: [_; 2] =
        std::array::from_fn(|_| vec![0.0; reader.call.lookup.batch.shape.max_dim]);
    results.fill(0.0);
    for (position, result) in (first..).zip(results) {
        let Some((table, row)) = reader.table_at(position) else { continue };
        let home = Home { storage: weights, place: table.places[0], row, dim: table.dim };
        let Some((stored, format)) = reader.locate(position, 0, home) else { continue };
        let [values, buffer] = buffers.each_mut().map(|buffer| &mut buffer[..table.dim]);
        // SAFETY: the row lies inside its buffer, and this op writes to neither.
        format.decode(unsafe { &*stored }, values);
        let source = sources(position);
        *result = dot(values, reader.gradient(source, buffer)) * source.factor;
    }
}
