//! What the two kinds of tables share: their layout on the device, and the calls of the ops.

use std::borrow::Borrow;

use tch::{Device, Kind, Tensor};

use crate::common::check;
use crate::cuda::upload_all;
use crate::embedding::backward::ops::sample_weight_gradients;
use crate::embedding::backward::{GradientArgs, OptimType};
use crate::embedding::batch::{BatchArgs, PoolingMode, variable};
use crate::embedding::lookup::module::forward;
use crate::embedding::lookup::report::ReportArgs;
use crate::embedding::tables::{
    DESCRIPTOR_WORDS, Format, Layout, LayoutArgs, Location, Packing, PartLayout, StateSpec,
    TableSpec, WeightsArgs,
};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::tch::{Input, Output, undeclared};
use crate::torch::{self, DType};

/// What stays the same throughout the life of [`Tables`](super::Tables) or [`DenseTables`](super::DenseTables).
#[derive(Clone, Debug)]
pub struct TablesConfig {
    /// Each feature's table, in any order. With `None`, feature `i` has table `i`.
    pub feature_table_map: Option<Vec<usize>>,
    /// The default is the sum.
    pub pooling_mode: PoolingMode,
    /// `Float`, the default, `Half`, `BFloat16`, or `Uint8` for INT8 rows.
    pub weights_kind: Kind,
    /// `Float`, the default, `Half` or `BFloat16`.
    pub output_kind: Kind,
    /// The default is SGD. Dense tables take only that default, or `KeepGradient`.
    pub optimizer: OptimType,
    /// Whether rows narrower than float32 are rounded up or down at random, as they are by default,
    /// so that small updates count on average. The seeds come from libtorch's generator.
    pub stochastic_rounding: bool,
    /// Whether a lookup fails on a bad id or offset, which makes it wait for the GPU. By default
    /// it repairs them, and [counts them](super::Tables::num_faults).
    pub faults_are_fatal: bool,
}

impl Default for TablesConfig {
    fn default() -> Self {
        Self {
            feature_table_map: None,
            pooling_mode: PoolingMode::Sum,
            weights_kind: Kind::Float,
            output_kind: Kind::Float,
            optimizer: OptimType::Sgd,
            stochastic_rounding: true,
            faults_are_fatal: false,
        }
    }
}

/// Where each bag begins among a batch's ids. A plain `&Tensor` stands for a batch of one size.
#[derive(Clone, Copy, Debug)]
pub struct Offsets<'a> {
    offsets: &'a Tensor,
    batch_sizes: Option<&'a [Vec<i64>]>,
}

impl<'a> Offsets<'a> {
    /// Describes a batch in which feature `t` has `batch_sizes[t][r]` samples from rank `r`.
    ///
    /// Its bags go by feature, rank and sample. Its output is 1-D, and goes by rank, feature, sample
    /// and column.
    pub fn variable(offsets: &'a Tensor, batch_sizes: &'a [Vec<i64>]) -> Self {
        Self { offsets, batch_sizes: Some(batch_sizes) }
    }
}

// A generic argument is not coerced, so these take what a `&Tensor` parameter would: `&&Tensor`,
// `&Arc<Tensor>`, `&mut Tensor` and the like.
impl<'a, T: Borrow<Tensor>> From<&'a T> for Offsets<'a> {
    fn from(offsets: &'a T) -> Self {
        Self { offsets: offsets.borrow(), batch_sizes: None }
    }
}

impl<'a> From<&'a mut Tensor> for Offsets<'a> {
    fn from(offsets: &'a mut Tensor) -> Self {
        Self { offsets, batch_sizes: None }
    }
}

/// A batch as a Rust program passes it.
#[derive(Clone, Copy)]
pub struct TchBatch<'a> {
    pub indices: &'a Tensor,
    pub offsets: Offsets<'a>,
    pub per_sample_weights: Option<&'a Tensor>,
}

#[derive(Debug)]
pub struct Engine {
    pub config: TablesConfig,
    pub layout: Layout,
    pub device: torch::Device,
    /// Such tables are never sorted one by one, since their sums would then depend on their room.
    pub can_grow: bool,
    output_format: Format,
    descriptors: Tensor,
    dim_offsets: Tensor,
    num_faults: Tensor,
}

impl Engine {
    pub fn new(
        sizes: &[[i64; 2]],
        config: &TablesConfig,
        optimizer: OptimType,
        device: Device,
    ) -> Result<Self> {
        // This lets libtorch explain a device that it lacks, and number the one that it has.
        let model = |name, kind| Tensor::f_empty([0], (kind, device))?.own(name);
        let weights = model("weights_kind", config.weights_kind)?;
        let format = Format::of("weights_kind", &weights, Format::TRAINABLE)?;
        let output = model("output_kind", config.output_kind)?;
        let output_format = Format::of("output_kind", &output, Format::FLOATS)?;

        let spec =
            |&[num_rows, dim]: &[i64; 2]| TableSpec { num_rows, dim, location: Location::Device };
        let specs = list::of(sizes.iter().map(spec))?;
        let map: Option<Vec<_>> = config
            .feature_table_map
            .as_ref()
            .map(|map| map.iter().map(|&table| table as i64).collect());
        let states = StateSpec { extents: optimizer.info().states, prefer_host: false };
        let layout =
            Layout::new(("sizes", &specs), map.as_deref(), format, states, Packing::Shared)?;
        if config.pooling_mode == PoolingMode::None {
            layout.check_one_width("sizes")?;
        }

        let (device, words, ends) = (weights.device(), layout.descriptors(), layout.dim_offsets());
        let sizes = [words.len() / DESCRIPTOR_WORDS, DESCRIPTOR_WORDS];
        let [descriptors, dim_offsets] =
            upload_all([(&words, &sizes[..]), (&ends, &[ends.len()][..])], device)?
                .map(Output::into_tch);
        let num_faults = torch::Tensor::zeros(&[1], DType::I64, device)?.into_tch();
        Ok(Self {
            config: config.clone(),
            layout,
            device,
            can_grow: false,
            output_format,
            descriptors,
            dim_offsets,
            num_faults,
        })
    }

    /// Allocates the device's buffer of one part.
    pub fn zeros(&self, part: &PartLayout) -> Result<Tensor> {
        Ok(torch::Tensor::zeros(&part.sizes[..1], part.format.dtype(), self.device)?.into_tch())
    }

    /// Hands the layout and the batch to `op`, as the ops take them.
    pub fn call<T>(
        &self,
        batch: TchBatch,
        op: impl FnOnce(LayoutArgs, BatchArgs) -> Result<T>,
    ) -> Result<T> {
        let Self { layout, config, .. } = self;
        batch.per_sample_weights.map_or(Ok(()), |_| self.check_is_pooled())?;
        let offsets = &batch.offsets.offsets.own("offsets")?;
        let (mut segments, mut output_size) = (None, 0);
        if let Some(batch_sizes) = batch.offsets.batch_sizes {
            check::indices("offsets", offsets, self.device)?;
            let dims: Vec<_> = layout.features().map(|table| table.dim() as i64).collect();
            let lengths: Vec<_> = batch_sizes.iter().map(Vec::len).collect();
            ensure!(
                lengths.len() == dims.len()
                    && lengths.iter().all(|&len| len > 0 && len == lengths[0]),
                "batch_sizes must have a list for each of the {} features, with a size for each \
                 rank, got lists of lengths {lengths:?}",
                dims.len()
            );
            segments = Some(variable::lay_out(offsets, &batch_sizes.concat(), &dims)?);
            let of_feature = |(sizes, dim): (&Vec<i64>, &i64)| sizes.iter().sum::<i64>() * dim;
            output_size = batch_sizes.iter().zip(&dims).map(of_feature).sum();
        }
        op(
            LayoutArgs {
                descriptors: &self.descriptors.own("descriptors")?,
                dim_offsets: &self.dim_offsets.own("dim_offsets")?,
                precision: layout.parts[0].format.sparse_type(),
                total_dim: layout.total_dim() as i64,
                max_dim: layout.max_dim() as i64,
                num_rows: layout.num_rows() as i64,
                max_rows_in_turn: if self.can_grow {
                    layout.num_rows()
                } else {
                    layout.max_rows_in_turn()
                } as i64,
                is_in_fours: layout.is_in_fours(),
            },
            BatchArgs {
                indices: &batch.indices.own("indices")?,
                offsets,
                per_sample_weights: batch.per_sample_weights.own("per_sample_weights")?.as_ref(),
                first_bags: segments.as_ref().map(|(first_bags, _)| first_bags),
                output_starts: segments.as_ref().map(|(_, output_starts)| output_starts),
                output_size,
                is_placed: false,
                pooling_mode: config.pooling_mode as i64,
                // The forward pass always counts faults or fails on them.
                reports_faults: true,
            },
        )
    }

    pub fn forward(&self, weights: &Tensor, batch: TchBatch) -> Result<torch::Tensor> {
        let count = undeclared(&self.num_faults, "num_faults")?;
        let is_fatal = self.config.faults_are_fatal;
        let report = ReportArgs { is_fatal, fault_count: Some(&count), fault_flag: None };
        with_weights(weights, |weights| {
            self.call(batch, |layout, batch| {
                let output_dtype = self.output_format.sparse_type();
                forward(layout, batch, weights, Default::default(), report, output_dtype, None)
            })
        })
    }

    pub fn sample_weight_gradients(
        &self,
        weights: &Tensor,
        batch: TchBatch,
        gradient: GradientArgs,
    ) -> Result<torch::Tensor> {
        self.check_is_pooled()?;
        with_weights(weights, |weights| {
            self.call(batch, |layout, batch| {
                let (cache, kept) = Default::default();
                sample_weight_gradients(layout, batch, gradient, weights, cache, kept, None)
            })
        })
    }

    pub fn num_faults(&self) -> i64 {
        self.num_faults.int64_value(&[0])
    }

    fn check_is_pooled(&self) -> Result<()> {
        ensure!(
            self.config.pooling_mode != PoolingMode::None,
            "per_sample_weights need pooling, but pooling_mode is None"
        );
        Ok(())
    }
}

/// Every table is in the device's buffer, so the host's is empty.
fn with_weights<T>(buffer: &Tensor, op: impl FnOnce(WeightsArgs) -> Result<T>) -> Result<T> {
    let buffer = buffer.f_detach()?;
    let (dev_weights, uvm_weights) =
        (&buffer.own("weights")?, &buffer.f_narrow(0, 0, 0)?.own("weights")?);
    op(WeightsArgs { dev_weights, uvm_weights, own_weights: &[] })
}

/// Cuts the buffer of one part into a view of each table.
pub fn views(buffer: &Tensor, part: &PartLayout) -> Vec<Tensor> {
    let view = |(&start, shape): (&usize, &Vec<usize>)| {
        let sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        buffer.narrow(0, start as i64, sizes.iter().product()).view(sizes.as_slice())
    };
    part.starts.iter().zip(&part.shapes).map(view).collect()
}
