//! The modules' backward pass: make an entry for each id, sort the entries by row, and give each
//! row the sum of its gradients, to update it or to return it.

#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod hyperparameters;
pub mod ops;
mod optimizers;
mod plan;
mod step;

pub use hyperparameters::{Hyperparameters, WeightDecayMode};
pub use ops::OPS;
pub use optimizers::{OPTIMIZERS, OptimType};
pub use step::Step;

use super::batch::{Batch, BatchArgs, Entries, GradientLayout, checked_sample_weights};
use super::cache::rows::{CacheArgs, CachedRows, Purpose, RowCache};
use super::tables::{Format, LayoutArgs, NUM_PARTS, Storage, overlap};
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

/// A batch, and the cache that may hold some of its rows.
struct BatchRows<'a> {
    batch: Batch<'a>,
    cache: Option<RowCache<'a>>,
}

impl<'a> BatchRows<'a> {
    fn new(layout: LayoutArgs<'a>, batch: BatchArgs<'a>, cache: CacheArgs<'a>) -> Result<Self> {
        let batch = Batch::new(layout, batch)?;
        Ok(Self { cache: RowCache::of(cache, &batch.tables)?, batch })
    }

    fn cached(&self, keys: &Tensor, purpose: Purpose) -> Result<CachedRows<'a>> {
        let rows =
            self.cache.as_ref().map(|cache| cache.rows_of(keys, &self.batch.tables, purpose));
        Ok(rows.transpose()?.unwrap_or_default())
    }
}

/// A batch with the gradient of its output, once both are checked.
struct Backward<'a> {
    rows: BatchRows<'a>,
    step: Option<&'a Tensor>,
    /// Each of its rows is contiguous.
    gradient: MaybeCopied<'a>,
    gradient_format: Format,
    gradient_layout: GradientLayout,
}

/// Where the sums of the gradients go.
struct Update<'a> {
    optimizer: OptimType,
    parts: [Storage<'a>; NUM_PARTS],
    seed: Option<&'a Tensor>,
    /// With these, the weights have a row for each run in turn.
    run_starts: Option<&'a Tensor>,
    /// A GPU sets this if a run finds no room there.
    flag: Option<&'a InPlace>,
}

impl<'a> Update<'a> {
    fn storing_gradient(rows: &'a mut Tensor) -> Self {
        let parts = [Storage::of_output(rows), Storage::default(), Storage::default()];
        Self { optimizer: OptimType::KeepGradient, parts, seed: None, run_starts: None, flag: None }
    }
}

impl<'a> Backward<'a> {
    /// `parts` are the buffers that the kernels will read or write beside the gradient.
    fn new(rows: BatchRows<'a>, args: GradientArgs<'a>, parts: &[Storage]) -> Result<Self> {
        let (GradientArgs { grad_output: gradient, step }, batch) = (args, &rows.batch);
        step.map_or(Ok(()), |step| Step::check("step", step, batch.device))?;
        check::device("grad_output", gradient, batch.device)?;
        check::sizes("grad_output", gradient, &batch.output_sizes())?;
        let gradient_format = Format::of("grad_output", gradient, Format::FLOATS)?;

        let slots = rows.cache.iter().flat_map(|cache| &cache.parts);
        let is_in_fours = batch.is_in_fours
            && parts.iter().all(|part| part.is_aligned_for(4))
            && slots.clone().all(|part| part.is_aligned_for(4));
        let vector_width = if is_in_fours { 4 } else { 1 };
        let (count, max_span) = (gradient.numel(), vector_width << u32::BITS);
        ensure!(count <= max_span, "the output must have at most {max_span} elements, got {count}");

        // The gradient of a concatenation arrives as a slice of columns, which needs no copy.
        let stride_of = |rows: &Tensor| if rows.rank() == 2 { rows.strides()[0] } else { 0 };
        let start = gradient.as_ptr().addr();
        let is_usable = gradient.strides().ends_with(&[1])
            && start.is_multiple_of(vector_width * gradient.dtype().size())
            && stride_of(gradient).is_multiple_of(vector_width)
            && stride_of(gradient).saturating_mul(gradient.sizes()[0]) <= max_span;
        // A user may pass a view of the very rows that are about to change.
        let span = start..start + gradient.span() * gradient.dtype().size();
        let mut written =
            parts.iter().flat_map(Storage::spans).chain(slots.map(|part| part.span()));
        let gradient =
            gradient.copy_unless(is_usable && !written.any(|each| overlap(&each, &span)))?;
        let gradient_layout = GradientLayout { stride: stride_of(&gradient), vector_width };
        Ok(Self { rows, step, gradient, gradient_format, gradient_layout })
    }

    /// A feature with a zero in `wanted` gets no rows.
    fn entries(&self, wanted: Option<&Tensor>) -> Result<Entries> {
        let batch = &self.rows.batch;
        let weights = checked_sample_weights(batch.sample_weights, batch.bags.ids, Format::F32)?;
        Entries::of(batch, self.gradient_layout, weights.as_deref(), wanted)
    }

    fn apply(&self, entries: &Entries, update: &Update) -> Result<()> {
        if entries.keys.is_empty() {
            return Ok(());
        }
        let cached = &self.rows.cached(&entries.keys, Purpose::Updating)?;
        match self.rows.batch.device {
            Device::Cpu => cpu::update(self, entries, update, cached),
            Device::Cuda(gpu) => cuda::update(gpu, self, entries, update, cached),
        }
    }
}
