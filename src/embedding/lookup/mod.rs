//! Looks up rows in FBGEMM's tensors or a module's tables, and pools them or returns each.

mod cpu;
#[allow(unsafe_code)]
mod cuda;
pub mod module;
mod ops;
pub mod plan;
pub mod report;
pub mod served;

pub use ops::OPS;

use super::batch::pruning::Maps;
use super::batch::{BadIds, Bags, PooledColumns, PoolingMode, Segments, checked_sample_weights};
use super::batch::{count_features, row_width};
use super::quantize::{encode_output, padded};
use super::tables::{Format, OutputMatrix, Weights};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, MaybeCopied, Tensor};

/// The arguments that FBGEMM's six lookups share, as they arrive.
pub struct FbgemmLookup<'a> {
    pub dev_weights: &'a Tensor,
    pub split: Option<SplitTensors<'a>>,
    pub weights_offsets: &'a Tensor,
    pub ids: &'a Tensor,
    pub offsets: &'a Tensor,
    pub output_dtype: i64,
}

/// The further tensors of a split lookup. A caller passes any empty tensor for one that is unused.
#[derive(Clone, Copy)]
pub struct SplitTensors<'a> {
    pub uvm_weights: &'a Tensor,
    pub placements: &'a Tensor,
    pub cache_weights: &'a Tensor,
    pub cache_locations: &'a Tensor,
}

impl<'a> FbgemmLookup<'a> {
    /// Returns `[batch_size, total_dim]`.
    pub fn pool(
        self,
        dim_offsets: &Tensor,
        total_dim: i64,
        pooling_mode: i64,
        sample_weights: Option<&'a Tensor>,
    ) -> Result<Tensor> {
        let lookup = self.checked(sample_weights)?;
        let (batch_size, columns) =
            (lookup.bags.batch_size, lookup.columns(dim_offsets, total_dim)?);
        let pooling = match pooling_mode {
            0 | 1 => PoolingMode::of(pooling_mode)?,
            _ => {
                return Err(invalid!(
                    "pooling_mode must be 0 (SUM) or 1 (MEAN), got {pooling_mode}"
                ));
            }
        };
        padded::refuse_in_pooled(&lookup.weights, columns, lookup.device)?;

        let mut output = lookup.empty_output(&[batch_size, columns.total_dim])?;
        match lookup.device {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::pool(&lookup, columns, pooling, &mut output)?,
            Device::Cuda(gpu) => {
                let target = OutputMatrix::of(&output, lookup.float_format());
                cuda::pool(gpu, &lookup, columns, pooling, target, Default::default())?;
            }
        }
        encode_output(output, lookup.output_format, Some(columns))
    }

    /// Returns `[num_ids, dim]`.
    pub fn gather(self, dim: i64) -> Result<Tensor> {
        let lookup = self.checked(None)?;
        let dim = row_width("D", dim)?;
        padded::refuse(&lookup.weights, lookup.bags.num_features, dim, lookup.device)?;
        let mut output = lookup.empty_output(&[lookup.bags.ids.numel(), dim])?;
        match lookup.device {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::gather(&lookup, &mut output)?,
            Device::Cuda(gpu) => cuda::gather(gpu, &lookup, &mut output, Default::default())?,
        }
        encode_output(output, lookup.output_format, None)
    }

    fn checked(self, sample_weights: Option<&'a Tensor>) -> Result<Lookup<'a>> {
        let Self { dev_weights, split, weights_offsets, ids, offsets, output_dtype } = self;
        let device = dev_weights.device();
        let num_features = count_features("weights_offsets", weights_offsets, 0, device)?;
        let bags = Bags::new(ids, offsets, num_features, device)?;
        let on_host = split.map(|split| (split.uvm_weights, split.placements));
        let weights = Weights::of_fbgemm(dev_weights, on_host, weights_offsets)?;
        let cache = split.map(|split| (split.cache_weights, split.cache_locations));
        let mut output_format =
            Format::of_sparse_type("output_dtype", output_dtype, Format::TRAINABLE)?;
        if weights.format == Format::F64 {
            ensure!(
                output_dtype == 0,
                "output_dtype must be 0 for float64 tables, got {output_dtype}"
            );
            output_format = Format::F64;
        }
        Lookup::new(weights, bags, cache, sample_weights, output_format)
    }
}

/// The checked arguments of a lookup, all on one device.
struct Lookup<'a> {
    device: Device,
    weights: Weights<'a>,
    bags: Bags<'a>,
    cache: Option<LocatedRows<'a>>,
    /// They are contiguous, and have the format of the sums.
    sample_weights: Option<MaybeCopied<'a>>,
    output_format: Format,
    /// Only a module has the rest.
    segments: Option<Segments<'a>>,
    bad_ids: BadIds,
    repairs_faults: bool,
    /// The maps come with each feature's number of valid ids.
    pruning: Option<(Maps<'a>, &'a Tensor)>,
}

/// The cache's rows, which are contiguous, and each id's location among them.
struct LocatedRows<'a> {
    rows: MaybeCopied<'a>,
    format: Format,
    locations: &'a Tensor,
}

impl<'a> Lookup<'a> {
    fn new(
        weights: Weights<'a>,
        bags: Bags<'a>,
        cache: Option<(&'a Tensor, &'a Tensor)>,
        sample_weights: Option<&'a Tensor>,
        output_format: Format,
    ) -> Result<Self> {
        let cache = cache.filter(|(rows, _)| !rows.is_empty());
        Ok(Self {
            device: bags.ids.device(),
            cache: cache.map(|cache| LocatedRows::new(cache, &weights, bags.ids)).transpose()?,
            sample_weights: checked_sample_weights(sample_weights, bags.ids, weights.format)?,
            weights,
            bags,
            output_format,
            segments: None,
            bad_ids: BadIds::Padding,
            repairs_faults: false,
            pruning: None,
        })
    }

    /// Checks FBGEMM's `D_offsets` and `total_D`.
    fn columns<'b>(&self, dim_offsets: &'b Tensor, total_dim: i64) -> Result<PooledColumns<'b>> {
        let len = self.bags.num_features + 1;
        check::indices("D_offsets", dim_offsets, self.device)?;
        check::count("D_offsets", dim_offsets.numel(), len, "one more than weights_offsets")?;
        Ok(PooledColumns { dim_offsets, total_dim: row_width("total_D", total_dim)?, padding: 0 })
    }

    /// The format that the kernel writes. Quantising needs a whole row, so it is a second step.
    fn float_format(&self) -> Format {
        if self.output_format.is_quantized() { Format::F32 } else { self.output_format }
    }

    fn empty_output(&self, sizes: &[usize]) -> Result<Tensor> {
        Tensor::empty(sizes, self.float_format().dtype(), self.device)
    }
}

impl<'a> LocatedRows<'a> {
    fn new(
        (rows, locations): (&'a Tensor, &'a Tensor),
        tables: &Weights,
        ids: &Tensor,
    ) -> Result<Self> {
        check::device("lxu_cache_weights", rows, ids.device())?;
        let allowed = match tables.format {
            _ if tables.served.is_some() => &[DType::U8],
            Format::F64 => &[DType::F64],
            _ => Format::FLOATS,
        };
        let format = Format::of("lxu_cache_weights", rows, allowed)?;
        check::rank("lxu_cache_weights", rows, 2)?;
        check::indices("lxu_cache_locations", locations, ids.device())?;
        check::sizes("lxu_cache_locations", locations, ids.sizes())?;
        Ok(Self { rows: rows.contiguous()?, format, locations })
    }
}
