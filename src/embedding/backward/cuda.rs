//! Launches the kernels of `csrc/embedding/backward/`.

use std::ptr;

use super::optimizers::OptimType;
use super::plan::{OutputGradient, RunSums, UpdatePlan};
use super::step::Step;
use super::{Backward, Update};
use crate::cuda::{self, Indices};
use crate::embedding::batch::{Entries, EntryList};
use crate::embedding::cache::rows::{CachedEntries, CachedRows, EntryWeights};
use crate::embedding::tables::{Buffers, Extent, Format, Storage, TableList, TableSet};
use crate::error::Result;
use crate::torch::{DType, InPlace, Tensor};

cuda::declarations!("embedding/backward/chunks.cu");
cuda::declarations!("embedding/backward/kept_rows.cu");
cuda::declarations!("embedding/backward/step.cu");
cuda::declarations!("embedding/backward/update.cu");
cuda::declarations!("embedding/backward/weight_gradients.cu");

pub fn count_step(gpu: i32, settings: &Tensor, count: &InPlace, step: &mut Tensor) -> Result<()> {
    let (settings, step) = (settings.as_ptr().cast(), step.as_mut_ptr().cast());
    // SAFETY: all three have the sizes of their types, on `gpu`.
    unsafe {
        cuda::launch(gpu, serrate_step, &StepArgs { settings, count: count.as_target(), step })
    }
}

pub(super) fn update(
    gpu: i32,
    backward: &Backward,
    entries: Entries<&Tensor>,
    update: &Update,
    cached: &CachedRows,
) -> Result<()> {
    let (tables, num_entries) = (&backward.rows.tables, entries.keys.numel());
    let mean_dim = tables.total_dim.div_ceil(tables.num_features).min(tables.max_dim).max(1);
    let plan = UpdatePlan::new(num_entries, mean_dim, tables.max_dim);
    let sizes = [num_entries >> plan.chunk_shift, tables.max_dim];
    let mut chunk_sums = Tensor::empty(&sizes, DType::F32, tables.device())?;
    let runs = RunSums {
        entries: entries.on_device(),
        gradient: gradient_of(backward),
        chunk_sums: chunk_sums.as_mut_ptr(),
        stride: tables.max_dim as u32,
        chunk_shift: plan.chunk_shift,
        num_levels: plan.num_levels,
    };
    let vector_width = backward.gradient_layout.vector_width as u32;
    let (mean_dim, crew_shift) = (mean_dim as u32, plan.crew_shift);
    let chunks = ChunksArgs { runs, tables: tables.list(), mean_dim, crew_shift, vector_width };
    // SAFETY: the entries point into the gradient, and each chunk has a row for its sum.
    unsafe { cuda::launch(gpu, serrate_sum_chunks, &chunks) }?;

    let args = UpdateArgs {
        runs,
        tables: tables.list(),
        parts: update.parts.map(|part| part.buffers),
        cache: cached.on_device(),
        run_starts: Indices::optional(update.run_starts),
        squares: if update.measures {
            update.parts[1].buffers.device.data
        } else {
            ptr::null_mut()
        },
        flag: cuda::optional_in_place(update.flag),
        seed: cuda::optional_input(update.seed),
        tile_size: plan.tile_size as u32,
        num_threads: plan.num_threads as u32,
        vector_width,
        format: tables.format,
        optimizer: update.optimizer(),
        states: update.optimizer().info().states,
        prefetches: update.optimizer() != OptimType::KeepGradient
            && !update.is_on_host
            && !update.parts.iter().any(Storage::has_host_buffer),
    };
    // SAFETY: `Backward` has checked devices, sizes and alignment, the entries point into the
    // gradient, and the kernel checks each row against its buffer.
    unsafe { cuda::launch(gpu, serrate_update, &args) }
}

pub(super) fn weight_gradients(
    gpu: i32,
    backward: &Backward,
    entries: Entries<&Tensor>,
    rows: (Storage, &CachedRows),
    results: &mut Tensor,
) -> Result<()> {
    let tables = &backward.rows.tables;
    let args = WeightGradientsArgs {
        entries: entries.on_device(),
        gradient: gradient_of(backward),
        weights: weights_of(tables, rows),
        results: results.as_mut_ptr(),
        vector_width: backward.gradient_layout.vector_width as u32,
        format: tables.format,
    };
    // SAFETY: all is checked as for an update, and there is a result for each entry.
    unsafe { cuda::launch(gpu, serrate_weight_gradients, &args) }
}

pub fn kept_rows(
    gpu: i32,
    tables: &TableSet,
    keys: &Tensor,
    rows: (Storage, &CachedRows),
    copy: &mut Tensor,
) -> Result<()> {
    let (keys, weights) = (Indices::of(keys), weights_of(tables, rows));
    let args = KeptRowsArgs { keys, weights, rows: copy.as_mut_ptr(), width: tables.max_dim };
    // SAFETY: the kernel checks each row against its buffer, and the copy has a row for each key.
    unsafe { cuda::launch(gpu, serrate_kept_rows, &args) }
}

fn gradient_of(backward: &Backward) -> OutputGradient {
    let step = cuda::optional_input(backward.step).cast();
    OutputGradient { data: backward.gradient.as_ptr(), step, format: backward.gradient_format }
}

fn weights_of(tables: &TableSet, (weights, cached): (Storage, &CachedRows)) -> EntryWeights {
    EntryWeights { tables: tables.list(), buffers: weights.buffers, cache: cached.on_device() }
}
