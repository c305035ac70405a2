//! The modules' backward pass: make an entry for each id, sort the entries by row, and give each
//! row the sum of its gradients, to update it or to return it.

#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod hyperparameters;
mod kept;
pub mod ops;
mod optimizers;
mod plan;
mod step;

pub use hyperparameters::{Hyperparameters, WeightDecayMode};
pub use kept::OPS as KEPT_OPS;
pub use ops::OPS;
pub use optimizers::{OPTIMIZERS, OptimType};
pub use step::Step;

use super::batch::{Batch, Entries, GradientLayout, checked_sample_weights};
use super::cache::rows::{CacheArgs, CachedRows, Purpose, RowCache};
use super::tables::{Format, NUM_PARTS, Slots, Storage, TableSet, are_apart, overlap};
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{Device, InPlace, MaybeCopied, Tensor, structure};

structure! {
    /// The gradient of a lookup's output.
    pub struct GradientArgs<'a> {
        pub grad_output: &'a Tensor,
        /// The floats of a [`Step`]. Without them, nothing is clipped.
        pub step: Option<&'a Tensor>,
    }
}

/// The tables, and the cache that may hold some of their rows.
struct Rows<'a> {
    tables: TableSet<'a>,
    cache: Option<RowCache<'a>>,
}

impl<'a> Rows<'a> {
    fn new(tables: TableSet<'a>, cache: CacheArgs<'a>) -> Result<Self> {
        Ok(Self { cache: RowCache::of(cache, &tables)?, tables })
    }

    fn cached(&self, keys: &Tensor, purpose: Purpose) -> Result<CachedRows<'a>> {
        let rows = self.cache.as_ref().map(|cache| cache.rows_of(keys, &self.tables, purpose));
        Ok(rows.transpose()?.unwrap_or_default())
    }

    fn slots(&self) -> impl Iterator<Item = &Slots<'a>> {
        self.cache.iter().flat_map(|cache| &cache.parts)
    }

    fn are_aligned_for(&self, width: usize, parts: &[Storage]) -> bool {
        parts.iter().all(|part| part.is_aligned_for(width))
            && self.slots().all(|part| part.is_aligned_for(width))
    }

    /// Whether the kernels can read this gradient where it is, in vectors of this width.
    fn can_read(&self, gradient: &Tensor, width: usize, parts: &[Storage]) -> bool {
        // The gradient of a concatenation arrives as a slice of columns, which needs no copy.
        let (start, stride) = (gradient.as_ptr().addr(), stride_of(gradient));
        let is_usable = gradient.strides().ends_with(&[1])
            && start.is_multiple_of(width * gradient.dtype().size())
            && stride.is_multiple_of(width)
            && stride.saturating_mul(gradient.sizes()[0]).max(gradient.numel())
                <= width << u32::BITS;
        // A user may pass a view of the very rows that are about to change.
        let span = start..start + gradient.span() * gradient.dtype().size();
        let mut written =
            parts.iter().flat_map(Storage::spans).chain(self.slots().map(Slots::span));
        is_usable && !written.any(|each| overlap(&each, &span))
    }
}

fn stride_of(gradient: &Tensor) -> usize {
    if gradient.rank() == 2 { gradient.strides()[0] } else { 0 }
}

/// Some tables with the gradient of a lookup's output, once both are checked.
struct Backward<'a> {
    rows: Rows<'a>,
    step: Option<&'a Tensor>,
    /// Each of its rows is contiguous.
    gradient: MaybeCopied<'a>,
    gradient_format: Format,
    gradient_layout: GradientLayout,
}

/// Where the sums of the gradients go.
#[derive(Default)]
struct Update<'a> {
    /// Without one, each sum is stored in place of its row.
    optimizer: Option<OptimType>,
    parts: [Storage<'a>; NUM_PARTS],
    /// Whether a table that has a buffer of its own is in the host's memory.
    is_on_host: bool,
    seed: Option<&'a Tensor>,
    /// With these, the weights have a row for each run in turn.
    run_starts: Option<&'a Tensor>,
    /// A GPU sets this if a run finds no room there.
    flag: Option<&'a InPlace>,
    /// Whether the first state has a float for each entry. Then nothing else is written, and a
    /// run's first entry gets the squared norm of its sum.
    measures: bool,
}

impl<'a> Update<'a> {
    fn new(
        optimizer: i64,
        parts: [Storage<'a>; NUM_PARTS],
        seed: Option<&'a Tensor>,
        gradient: GradientArgs,
    ) -> Result<Self> {
        let optimizer = OptimType::of(optimizer)?;
        // The CPU borrows each part of a row on its own.
        ensure!(are_apart(&parts)?, "the weights and their states must not share memory");
        ensure!(
            gradient.step.is_some() || optimizer == OptimType::KeepGradient,
            "an update needs a step"
        );
        seed.map_or(Ok(()), |seed| check::counter("seed", seed, gradient.grad_output.device()))?;
        Ok(Self { optimizer: Some(optimizer), parts, seed, ..Self::default() })
    }

    fn storing_gradient(rows: &'a mut Tensor) -> Self {
        let parts = [Storage::of_output(rows), Storage::default(), Storage::default()];
        Self { parts, ..Self::default() }
    }

    fn measuring(squares: &'a mut Tensor) -> Self {
        let parts = [Storage::default(), Storage::of_output(squares), Storage::default()];
        Self { parts, measures: true, ..Self::default() }
    }

    fn optimizer(&self) -> OptimType {
        self.optimizer.unwrap_or(OptimType::KeepGradient)
    }
}

impl<'a> Backward<'a> {
    /// `parts` are the buffers that the kernels will read or write beside the gradient.
    fn of_batch(
        batch: &Batch<'a>,
        cache: CacheArgs<'a>,
        args: GradientArgs<'a>,
        parts: &[Storage],
    ) -> Result<Self> {
        let (rows, gradient) = (Rows::new(batch.tables, cache)?, args.grad_output);
        check::device("grad_output", gradient, batch.device)?;
        check::sizes("grad_output", gradient, &batch.output_sizes())?;
        let width = if batch.is_in_fours && rows.are_aligned_for(4, parts) { 4 } else { 1 };
        Self::check_count(gradient, width)?;
        let gradient = gradient.copy_unless(rows.can_read(gradient, width, parts))?;
        Self::new(rows, gradient, args.step, width)
    }

    /// Takes a gradient into which entries point already, so that it cannot be copied.
    fn of_entries(rows: Rows<'a>, args: GradientArgs<'a>, parts: &[Storage]) -> Result<Self> {
        let (gradient, width) = (args.grad_output, rows.tables.vector_width());
        check::device("grad_output", gradient, rows.tables.device())?;
        Self::check_count(gradient, width)?;
        ensure!(
            rows.are_aligned_for(width, parts)
                && (gradient.is_empty() || rows.can_read(gradient, width, parts)),
            "the tables and their gradient must be apart, and aligned to {width} elements"
        );
        Self::new(rows, MaybeCopied::Original(gradient), args.step, width)
    }

    fn check_count(gradient: &Tensor, vector_width: usize) -> Result<()> {
        let (count, most) = (gradient.numel(), vector_width << u32::BITS);
        ensure!(count <= most, "the output must have at most {most} elements, got {count}");
        Ok(())
    }

    fn new(
        rows: Rows<'a>,
        gradient: MaybeCopied<'a>,
        step: Option<&'a Tensor>,
        vector_width: usize,
    ) -> Result<Self> {
        step.map_or(Ok(()), |step| Step::check("step", step, rows.tables.device()))?;
        let gradient_format = Format::of("grad_output", &gradient, Format::FLOATS)?;
        let gradient_layout = GradientLayout { stride: stride_of(&gradient), vector_width };
        Ok(Self { rows, step, gradient, gradient_format, gradient_layout })
    }

    /// The entries must be in runs.
    fn apply(&self, entries: Entries<&Tensor>, update: &Update) -> Result<()> {
        if entries.keys.is_empty() {
            return Ok(());
        }
        let cached = &self.rows.cached(entries.keys, Purpose::Updating)?;
        match self.rows.tables.device() {
            Device::Cpu => cpu::update(self, entries, update, cached),
            Device::Cuda(gpu) => cuda::update(gpu, self, entries, update, cached),
        }
    }
}

/// Makes them with their weights. A feature with a zero in `wanted` gets no rows.
fn entries_of(batch: &Batch, gradient: GradientLayout, wanted: Option<&Tensor>) -> Result<Entries> {
    let weights = checked_sample_weights(batch.sample_weights, batch.bags.ids, Format::F32)?;
    Entries::of(batch, gradient, weights.as_deref(), wanted)
}
