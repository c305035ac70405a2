//! The lookups: dense or split tables, pooled with or without weights, or not pooled.

mod cpu;
mod cuda;
pub mod module;
mod ops;
mod padded_rows;
mod plan;
mod tables;

pub use module::FORWARD;
pub use ops::OPS;
pub use tables::{Storage, as_sums};

use self::cuda::Extras;
use self::tables::Tables;
use super::bags::{self, Bags};
use super::batch::Pooling;
use super::columns::{FeatureColumns, row_width};
use super::format::{DeviceFloats, Format};
use super::int8;
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{Device, Tensor};

/// What every lookup is given, as it arrives.
pub struct Request<'a> {
    pub storage: Storage<'a>,
    pub weights_offsets: &'a Tensor,
    pub ids: &'a Tensor,
    pub offsets: &'a Tensor,
    pub output_dtype: i64,
}

impl<'a> Request<'a> {
    /// Returns `[batch_size, total_dim]`.
    pub fn pool(
        self,
        dim_offsets: &Tensor,
        total_dim: i64,
        pooling_mode: i64,
        sample_weights: Option<&'a Tensor>,
    ) -> Result<Tensor> {
        let lookup = self.checked(sample_weights)?;
        let Bags { num_features, batch_size, .. } = lookup.bags;
        check::indices("D_offsets", dim_offsets, lookup.device)?;
        ensure!(
            dim_offsets.numel() == num_features + 1,
            "D_offsets must have {} entries, one more than weights_offsets, got {}",
            num_features + 1,
            dim_offsets.numel()
        );
        let total_dim = row_width("total_D", total_dim)?;
        let columns = FeatureColumns { dim_offsets, total_dim, padding: 0 };
        let pooling = pooling_of(pooling_mode)?;
        padded_rows::refuse_in_pooled(&lookup.tables, columns)?;

        let mut output = lookup.empty_output(&[batch_size, total_dim])?;
        match lookup.device {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::pool(&lookup, columns, pooling, &mut output)?,
            Device::Cuda(gpu) => {
                let target = DeviceFloats::of(&output, lookup.float_format());
                cuda::pool(gpu, &lookup, columns, pooling, target, Extras::default())?;
            }
        }
        finish(output, lookup.output_format, Some(columns))
    }

    /// Returns `[num_ids, dim]`.
    pub fn gather(self, dim: i64) -> Result<Tensor> {
        let lookup = self.checked(None)?;
        let dim = row_width("D", dim)?;
        padded_rows::refuse(&lookup.tables, dim)?;
        let mut output = lookup.empty_output(&[lookup.bags.ids.numel(), dim])?;
        match lookup.device {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::gather(&lookup, &mut output)?,
            Device::Cuda(gpu) => cuda::gather(gpu, &lookup, &mut output, Extras::default())?,
        }
        finish(output, lookup.output_format, None)
    }

    fn checked(self, sample_weights: Option<&'a Tensor>) -> Result<Lookup<'a>> {
        let device = self.storage.dev_weights.device();
        let num_features =
            bags::count_features("weights_offsets", self.weights_offsets, 0, device)?;
        let bags = Bags::new(self.ids, self.offsets, num_features, device)?;
        let tables = Tables::new(self.storage, self.weights_offsets, &bags, sample_weights)?;
        let output_format = match (tables.format, Format::of_output(self.output_dtype)?) {
            (Format::F64, Format::F32) => Format::F64,
            (Format::F64, _) => {
                let code = self.output_dtype;
                return Err(invalid!("output_dtype must be 0 for float64 tables, got {code}"));
            }
            (_, format) => format,
        };
        Ok(Lookup { device, tables, bags, output_format })
    }
}

/// The checked arguments of a lookup, all on one device.
struct Lookup<'a> {
    device: Device,
    tables: Tables<'a>,
    bags: Bags<'a>,
    output_format: Format,
}

impl Lookup<'_> {
    /// What the kernel writes. Codes need a whole row's range, so they are a second step.
    fn float_format(&self) -> Format {
        if self.output_format == Format::Int8 { Format::F32 } else { self.output_format }
    }

    fn empty_output(&self, sizes: &[usize]) -> Result<Tensor> {
        Tensor::empty(sizes, self.float_format().dtype(), self.device)
    }
}

/// Turns what the kernel has written into a result of that format.
fn finish(output: Tensor, format: Format, columns: Option<FeatureColumns>) -> Result<Tensor> {
    match format {
        Format::Int8 => int8::quantize_lookup(&output, columns),
        _ => Ok(output),
    }
}

fn pooling_of(mode: i64) -> Result<Pooling> {
    match mode {
        0 => Ok(Pooling::Sum),
        1 => Ok(Pooling::Mean),
        _ => Err(invalid!("pooling_mode must be 0 (SUM) or 1 (MEAN), got {mode}")),
    }
}
