//! The ops of the backward pass, which only the modules call.

#![expect(clippy::too_many_arguments, reason = "a schema lists them all")]

use super::step::Step;
use super::{Backward, GradientArgs, Rows, Update, cpu, cuda, entries_of};
use crate::common::check;
use crate::embedding::batch::{Batch, BatchArgs, Entries};
use crate::embedding::cache::rows::{CacheArgs, CachedRows, LocatedArgs, Purpose};
use crate::embedding::index::{RunOutputs, Runs};
use crate::embedding::tables::{Format, LayoutArgs, Storage, Weights, WeightsArgs};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, Undeclared, op, structure};

// None declares a write, or the compiler of an exported program would clone the tables.
pub const OPS: &[Op] = &[
    op!("_embedding_backward__count_step(Tensor step, Tensor iter) -> Tensor", count_step),
    op!(
        "_embedding_backward__update(..layout, ..batch, ..gradient, ..parts, ..cache, \
         int optimizer, Tensor? seed, Tensor? is_trained) -> ()",
        update,
    ),
    op!(
        "_embedding_backward__dense(..layout, ..batch, ..gradient, Tensor weights) -> Tensor",
        dense_gradient,
    ),
    op!(
        "_embedding_backward__sparse(..layout, ..batch, ..gradient, SymInt? total_unique_indices, \
         Tensor overflow_flag) -> (Tensor, Tensor)",
        sparse_gradient,
    ),
    op!(
        "_embedding_backward__sample_weights(..layout, ..batch, ..gradient, ..weights, ..cache, \
         ..kept, Tensor? feature_requires_grad) -> Tensor",
        sample_weight_gradients,
    ),
    op!(
        "_embedding_backward__kept_rows(..layout, ..batch, ..weights, ..cache) -> Tensor",
        kept_rows
    ),
];

structure! {
    /// The two buffers of each part of the tables, for an update to write.
    pub struct PartsArgs<'a> {
        pub dev_weights: &'a Undeclared,
        pub uvm_weights: &'a Undeclared,
        pub dev_momentum1: Option<&'a Undeclared>,
        pub uvm_momentum1: Option<&'a Undeclared>,
        pub dev_momentum2: Option<&'a Undeclared>,
        pub uvm_momentum2: Option<&'a Undeclared>,
    }
}

/// Adds one to `count`, and returns `settings` with the bias corrections of that step.
pub(super) fn count_step(settings: &Tensor, count: &Undeclared) -> Result<Tensor> {
    let device = settings.device();
    Step::check("step", settings, device)?;
    check::counter("iter", count, device)?;
    let mut step = Tensor::empty(settings.sizes(), DType::F32, device)?;
    match device {
        Device::Cpu => cpu::count_step(settings, count, &mut step),
        Device::Cuda(gpu) => cuda::count_step(gpu, settings, count, &mut step)?,
    }
    Ok(step)
}

/// The layout must be one for this optimizer. `is_trained` is zero for each frozen feature.
pub fn update(
    layout: LayoutArgs,
    batch: BatchArgs,
    gradient: GradientArgs,
    parts: PartsArgs,
    cache: CacheArgs,
    optimizer: i64,
    seed: Option<&Tensor>,
    is_trained: Option<&Tensor>,
) -> Result<()> {
    let batch @ Batch { device, tables, .. } = Batch::new(layout, batch)?;
    let weights = [parts.dev_weights, parts.uvm_weights].map(Some);
    let state = |pair| Storage::to_write("the optimizer's state", pair, DType::F32, device);
    let parts = [
        Storage::to_write("the weights", weights, tables.format.dtype(), device)?,
        state([parts.dev_momentum1, parts.uvm_momentum1])?,
        state([parts.dev_momentum2, parts.uvm_momentum2])?,
    ];
    let update = Update::new(optimizer, parts, seed, gradient)?;
    let backward = Backward::of_batch(&batch, cache, gradient, &parts)?;
    let entries = entries_of(&batch, backward.gradient_layout, is_trained)?.in_runs(&batch)?;
    backward.apply(entries.borrowed(), &update)
}

/// The result is like `weights`, and zero in the rows that were not looked up.
pub fn dense_gradient(
    layout: LayoutArgs,
    batch: BatchArgs,
    gradient: GradientArgs,
    weights: &Tensor,
) -> Result<Tensor> {
    let batch = Batch::new(layout, batch)?;
    let backward = Backward::of_batch(&batch, CacheArgs::default(), gradient, &[])?;
    let entries = entries_of(&batch, backward.gradient_layout, None)?.in_runs(&batch)?;
    let mut rows = backward.zeros(weights.sizes())?;
    backward.apply(entries.borrowed(), &Update::storing_gradient(&mut rows))?;
    Ok(rows)
}

/// Returns the distinct keys and their gradients, for tables of one width. Spare rows are zero, and
/// may have the key after the last. Without `num_distinct`, this waits for a GPU to count them.
fn sparse_gradient(
    layout: LayoutArgs,
    batch: BatchArgs,
    gradient: GradientArgs,
    num_distinct: Option<i64>,
    overflow_flag: &Undeclared,
) -> Result<(Tensor, Tensor)> {
    let batch @ Batch { device, tables, .. } = Batch::new(layout, batch)?;
    let backward = Backward::of_batch(&batch, CacheArgs::default(), gradient, &[])?;
    check::counter("overflow_flag", overflow_flag, device)?;
    let entries = entries_of(&batch, backward.gradient_layout, None)?.borrowed().sorted(&tables)?;
    let runs = |capacity| {
        let wanted = RunOutputs { starts: true, ..RunOutputs::default() };
        Runs::of(entries.keys.copy_as(entries.keys.dtype())?, capacity, DType::I64, wanted)
    };
    let count = || -> Result<usize> {
        let has_padding =
            !entries.keys.is_empty() && entries.keys.last_index()? == tables.no_key as i64;
        Ok(runs(0)?.count.last_index()? as usize - usize::from(has_padding))
    };
    let capacity = match num_distinct {
        Some(stated) => check::size("total_unique_indices", stated)?,
        None => count()?,
    };
    if device == Device::Cpu && num_distinct.is_some() {
        let count = count()?;
        ensure!(capacity >= count, "total_unique_indices must be at least {count}, got {capacity}");
    }
    let Runs { values: keys, starts, .. } = runs(capacity)?;
    let mut rows = backward.zeros(&[capacity, tables.max_dim])?;
    let update = Update::storing_gradient(&mut rows);
    backward.apply(
        entries.borrowed(),
        &Update { run_starts: starts.as_ref(), flag: Some(overflow_flag), ..update },
    )?;
    Ok((keys, rows))
}

impl Backward<'_> {
    /// Allocates the gradient of some weights.
    fn zeros(&self, sizes: &[usize]) -> Result<Tensor> {
        let tables = self.rows.tables;
        let dtype = tables.format.dtype();
        ensure!(Format::FLOATS.contains(&dtype), "only float weights have a gradient, got {dtype}");
        Tensor::zeros(sizes, dtype, tables.device())
    }
}

/// The results of [`kept_rows`], if they are given, stand in for the tables and the cache.
pub fn sample_weight_gradients(
    layout: LayoutArgs,
    batch: BatchArgs,
    gradient: GradientArgs,
    weights: WeightsArgs,
    cache: CacheArgs,
    kept: LocatedArgs,
    wanted: Option<&Tensor>,
) -> Result<Tensor> {
    let batch = &Batch::new(layout, batch)?;
    let weights = Weights::of_module(weights, batch.tables)?;
    let backward = Backward::of_batch(batch, cache, gradient, &[weights.storage()])?;
    let entries = Entries::of(batch, backward.gradient_layout, None, wanted)?;
    let mut results = Tensor::empty(batch.bags.ids.sizes(), DType::F32, batch.device)?;
    if results.is_empty() {
        return Ok(results);
    }
    let cached = &match CachedRows::of_kept(kept, batch)? {
        Some(rows) => rows,
        None => backward.rows.cached(&entries.keys, Purpose::Reading)?,
    };
    let (rows, entries) = ((weights.storage(), cached), entries.borrowed());
    match batch.device {
        Device::Cpu => cpu::weight_gradients(&backward, entries, rows, &mut results)?,
        Device::Cuda(gpu) => cuda::weight_gradients(gpu, &backward, entries, rows, &mut results)?,
    }
    Ok(results)
}

/// Copies a batch's rows, for a backward pass that will come after an update of the tables. The
/// copy is float32 `[ids, max_dim]`, with zeros where an id has no row or a narrower one.
fn kept_rows(
    layout: LayoutArgs,
    batch: BatchArgs,
    weights: WeightsArgs,
    cache: CacheArgs,
) -> Result<Tensor> {
    let batch = Batch::new(layout, batch)?;
    let (device, tables, rows) = (batch.device, &batch.tables, Rows::new(batch.tables, cache)?);
    let (weights, keys) = (Weights::of_module(weights, *tables)?, Entries::keys_of(&batch, None)?);
    let mut copy = Tensor::empty(&[keys.numel(), tables.max_dim], DType::F32, device)?;
    if copy.is_empty() {
        return Ok(copy);
    }
    let rows = (weights.storage(), &rows.cached(&keys, Purpose::Reading)?);
    match device {
        Device::Cpu => cpu::kept_rows(tables, &keys, rows, copy.elements_mut())?,
        Device::Cuda(gpu) => cuda::kept_rows(gpu, tables, &keys, rows, &mut copy)?,
    }
    Ok(copy)
}
