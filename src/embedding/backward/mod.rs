//! The modules' backward pass: make an entry for each id, sort the entries by row, and give each
//! row the sum of its gradients, to update it or to return it.

mod cached;
mod cpu;
mod cuda;
mod entries;
mod kept_rows;
pub mod ops;
mod optimizers;
mod plan;
mod rounding;
mod step;
mod storage;

pub use ops::OPS;
pub use optimizers::Optimizer;
pub use plan::MAX_DIM;
pub use rounding::{Noise, store as store_row};
pub use step::Step;
#[cfg(feature = "tch")]
pub use storage::Extent;
pub use storage::{NUM_PARTS, Place, Storage, TableLayout};

use self::cached::{Cache, CachedRows, Purpose};
use self::entries::{Entries, Pieces};
use super::batch::{BadIds, Batch};
use super::format::Format;
use super::index::{Runs, Wanted};
use super::lookup::as_sums;
use super::segments::Segments;
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, MaybeCopied, Tensor, Undeclared};

/// The key of each id, or the number of rows if it has none or its feature is not `wanted`.
pub fn keys_of(batch: &Batch, wanted: Option<&Tensor>) -> Result<Tensor> {
    Ok(Entries::of(batch, Pieces { stride: 0, width: 1 }, None, wanted)?.keys)
}

/// What every op of the backward pass is given, as it arrives.
struct Request<'a> {
    tables: &'a Tensor,
    features: &'a Tensor,
    shape: &'a [i64],
    ids: &'a Tensor,
    offsets: &'a Tensor,
    segments: &'a [Tensor],
    reports_faults: bool,
}

/// The same once it is checked: a batch, and where its rows are.
struct Lookup<'a> {
    batch: Batch<'a>,
    tables: &'a Tensor,
    cache: Option<Cache<'a>>,
}

/// A lookup with the gradient of its output.
struct Backward<'a> {
    lookup: Lookup<'a>,
    step: Option<&'a Tensor>,
    /// Each of its rows is contiguous.
    gradient: MaybeCopied<'a>,
    gradient_format: Format,
    pieces: Pieces,
}

/// Where the sums go.
struct Update<'a> {
    optimizer: Optimizer,
    parts: [Storage<'a>; NUM_PARTS],
    seed: Option<&'a Tensor>,
    /// With these, the weights have a row for each run in turn.
    run_starts: Option<&'a Tensor>,
    /// Set on a GPU if a run finds no room there.
    alarm: Option<&'a InPlace>,
}

impl<'a> Update<'a> {
    fn storing_gradient(rows: &'a mut Tensor) -> Result<Self> {
        let parts = [Storage::of_output(rows)?, Storage::default(), Storage::default()];
        Ok(Self { optimizer: Optimizer::None, parts, seed: None, run_starts: None, alarm: None })
    }
}

impl<'a> Request<'a> {
    /// `output_size` matters only where batch sizes vary.
    fn checked(self, output_size: usize, cache: &'a [Undeclared]) -> Result<Lookup<'a>> {
        let Self { tables, features, shape, ids, offsets, .. } = self;
        let segments = Segments::of(self.segments, output_size)?;
        let bad_ids = BadIds::of(self.reports_faults);
        let batch = Batch::new((features, shape), (ids, offsets), segments, bad_ids)?;
        TableLayout::check(tables, batch.device)?;
        let cache = Cache::of(cache, tables.sizes()[0], batch.device)?;
        let max_dim = batch.shape.max_dim;
        ensure!(max_dim <= MAX_DIM, "a table must have at most {MAX_DIM} columns, got {max_dim}");
        Ok(Lookup { batch, tables, cache })
    }

    fn with_gradient(
        self,
        (gradient, step): (&'a Tensor, Option<&'a Tensor>),
        parts: &[Storage],
        cache: &'a [Undeclared],
    ) -> Result<Backward<'a>> {
        let lookup = self.checked(gradient.numel(), cache)?;
        let Lookup { batch, cache, .. } = &lookup;
        step.map_or(Ok(()), |step| Step::check(step, batch.device))?;
        check::device("grad_output", gradient, batch.device)?;
        check::sizes("grad_output", gradient, &batch.output_sizes())?;
        let gradient_format = Format::of("grad_output", gradient, Format::FLOATS)?;

        let is_in_fours = batch.shape.is_in_fours
            && parts.iter().all(|part| part.is_aligned_for(4))
            && cache.as_ref().is_none_or(|cache| cache.is_aligned_for(4));
        let piece_width = if is_in_fours { 4 } else { 1 };
        let max_span = piece_width << u32::BITS;
        let count = gradient.numel();
        ensure!(count <= max_span, "the output must have at most {max_span} elements, got {count}");
        // The gradient of a concatenation arrives as a slice of columns, which needs no copy.
        let stride_of = |rows: &Tensor| if rows.rank() == 2 { rows.strides()[0] } else { 0 };
        let is_usable = gradient.strides().ends_with(&[1])
            && gradient.as_ptr().addr().is_multiple_of(piece_width * gradient.dtype().size())
            && stride_of(gradient).is_multiple_of(piece_width)
            && stride_of(gradient).saturating_mul(gradient.sizes()[0]) <= max_span;
        // A user may pass a view of the very rows that are about to change.
        let cached_parts = cache.iter().flat_map(Cache::parts);
        let is_apart = !parts.iter().chain(cached_parts).any(|part| part.overlaps(gradient));
        let gradient = gradient.copy_unless(is_usable && is_apart)?;
        let pieces = Pieces { stride: stride_of(&gradient), width: piece_width };
        Ok(Backward { lookup, step, gradient, gradient_format, pieces })
    }
}

impl Backward<'_> {
    fn update(
        &self,
        sample_weights: Option<&Tensor>,
        optimizer: Optimizer,
        parts: [Storage; NUM_PARTS],
        seed: Option<&Tensor>,
        is_trained: Option<&Tensor>,
    ) -> Result<()> {
        ensure!(Storage::are_apart(&parts), "the weights and their states must not share memory");
        ensure!(self.step.is_some(), "an update needs a step");
        seed.map_or(Ok(()), |seed| check::counter("seed", seed, self.lookup.batch.device))?;
        let update = Update { optimizer, parts, seed, run_starts: None, alarm: None };
        self.apply(&self.sorted_entries(sample_weights, is_trained)?, &update)
    }

    /// Like `weights`, and zero in the rows that were not looked up.
    fn dense_gradient(&self, sample_weights: Option<&Tensor>, weights: &Tensor) -> Result<Tensor> {
        let entries = self.sorted_entries(sample_weights, None)?;
        let mut rows = Tensor::zeros(weights.sizes(), weights.dtype(), self.lookup.batch.device)?;
        self.apply(&entries, &Update::storing_gradient(&mut rows)?)?;
        Ok(rows)
    }

    /// The distinct keys and their gradients, for tables of one width. Spare rows are zero, and may
    /// have the key after the last. Without `num_distinct`, this waits for a GPU to count them.
    fn sparse_gradient(
        &self,
        sample_weights: Option<&Tensor>,
        dtype: DType,
        num_distinct: Option<i64>,
        alarm: &InPlace,
    ) -> Result<(Tensor, Tensor)> {
        let Batch { device, shape, .. } = self.lookup.batch;
        check::counter("alarm", alarm, device)?;
        let entries = self.sorted_entries(sample_weights, None)?;
        let runs = |capacity| {
            let wanted = Wanted { starts: true, ..Wanted::default() };
            Runs::of(entries.keys.copy_as(entries.keys.dtype())?, capacity, DType::I64, wanted)
        };
        let count = || -> Result<usize> {
            let has_padding =
                !entries.keys.is_empty() && entries.keys.last_index()? == shape.num_rows as i64;
            Ok(runs(0)?.count.last_index()? as usize - usize::from(has_padding))
        };
        let capacity = match num_distinct {
            Some(stated) => check::size("total_unique_indices", stated)?,
            None => count()?,
        };
        if device == Device::Cpu && num_distinct.is_some() {
            let count = count()?;
            ensure!(
                capacity >= count,
                "total_unique_indices must be at least {count}, got {capacity}"
            );
        }
        let Runs { values: keys, starts, .. } = runs(capacity)?;
        let mut rows = Tensor::zeros(&[capacity, shape.max_dim], dtype, device)?;
        let update = Update::storing_gradient(&mut rows)?;
        self.apply(
            &entries,
            &Update { run_starts: starts.as_ref(), alarm: Some(alarm), ..update },
        )?;
        Ok((keys, rows))
    }

    /// The `kept` rows, if there are any, stand in for the tables.
    fn sample_weight_gradients(
        &self,
        weights: Storage,
        kept: Option<CachedRows>,
        wanted: Option<&Tensor>,
    ) -> Result<Tensor> {
        let Batch { device, bags, .. } = self.lookup.batch;
        let entries = Entries::of(&self.lookup.batch, self.pieces, None, wanted)?;
        let mut results = Tensor::empty(bags.ids.sizes(), DType::F32, device)?;
        if results.is_empty() {
            return Ok(results);
        }
        let cached = &match kept {
            Some(rows) => rows,
            None => Cache::rows_of(&self.lookup, &entries.keys, Purpose::Reading)?,
        };
        match device {
            Device::Cpu => cpu::weight_gradients(self, &entries, weights, cached, &mut results)?,
            Device::Cuda(gpu) => {
                cuda::weight_gradients(gpu, self, &entries, weights, cached, &mut results)?
            }
        }
        Ok(results)
    }

    fn sorted_entries(
        &self,
        sample_weights: Option<&Tensor>,
        wanted: Option<&Tensor>,
    ) -> Result<Entries> {
        let weights = sample_weights
            .map(|w| as_sums(w, Format::F32, self.lookup.batch.bags.ids))
            .transpose()?;
        Entries::of(&self.lookup.batch, self.pieces, weights.as_deref(), wanted)?
            .sorted(self.lookup.batch.shape.num_rows)
    }

    fn apply(&self, entries: &Entries, update: &Update) -> Result<()> {
        if entries.keys.is_empty() {
            return Ok(());
        }
        let cached = &Cache::rows_of(&self.lookup, &entries.keys, Purpose::Updating)?;
        match self.lookup.batch.device {
            Device::Cpu => cpu::update(self, entries, update, cached),
            Device::Cuda(gpu) => cuda::update(gpu, self, entries, update, cached),
        }
    }
}
