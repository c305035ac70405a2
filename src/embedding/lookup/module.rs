//! The modules' lookup, which knows where tables end, counts faults and takes variable batches.

use std::borrow::Cow;

use super::{Lookup, cpu, cuda};
use crate::common::check;
use crate::cuda::upload;
use crate::embedding::batch::{Bags, Batch, BatchArgs, PooledColumns, PoolingMode, Repaired};
use crate::embedding::cache::rows::LocatedArgs;
use crate::embedding::quantize::encode_output;
use crate::embedding::tables::{Format, LayoutArgs, OutputMatrix, Weights, WeightsArgs};
use crate::error::{Error, Result};
use crate::torch::{DType, Device, InPlace, Op, Tensor, op, structure};

structure! {
    /// What becomes of a batch's faults.
    pub struct ReportArgs<'a> {
        /// Whether the first fault is an error. That makes the host wait for a GPU.
        pub is_fatal: bool,
        /// This int64 gets the number of faults.
        pub fault_count: Option<&'a InPlace>,
        /// If there is a fault and a count, this int64 becomes the number of its feature plus 1.
        pub fault_flag: Option<&'a InPlace>,
    }
}

pub const FORWARD: Op = op!(
    "_embedding_forward__lookup(..layout, ..batch, ..weights, ..cache, ..report, int output_dtype, \
     Tensor(a!)? vbe_output) -> Tensor",
    forward,
);

/// With `vbe_output`, the result is empty.
pub fn forward(
    layout: LayoutArgs,
    batch: BatchArgs,
    weights: WeightsArgs,
    cache: LocatedArgs,
    report: ReportArgs,
    output_dtype: i64,
    vbe_output: Option<&InPlace>,
) -> Result<Tensor> {
    let batch @ Batch { device, tables, bags, segments, bad_ids, .. } = Batch::new(layout, batch)?;
    let allowed = if segments.is_some() { Format::FLOATS } else { Format::TRAINABLE };
    let output_format = Format::of_sparse_type("output_dtype", output_dtype, allowed)?;
    let (weights, cache) =
        (Weights::of_module(weights, tables)?, cache.located_rows.zip(cache.locations));
    let lookup = Lookup::new(weights, bags, cache, batch.sample_weights, output_format)?;
    let lookup = Lookup { segments, bad_ids, ..lookup };
    if let Some(buffer) = vbe_output {
        check::device("vbe_output", buffer, device)?;
        check::dtype("vbe_output", buffer, &[output_format.dtype()])?;
        check::sizes("vbe_output", buffer, &batch.output_sizes())?;
        buffer.check_is_plain("vbe_output")?;
    }
    for counter in report.fault_count.iter().chain(&report.fault_flag) {
        check::counter("bounds_check_warning", counter, device)?;
    }

    let columns =
        PooledColumns { dim_offsets: tables.dim_offsets, total_dim: tables.total_dim, padding: 0 };
    let call = ModuleCall { batch: &batch, columns, vbe_output, report };
    let output = match device {
        Device::Cpu => call.on_cpu(lookup)?,
        Device::Cuda(gpu) => call.on_gpu(gpu, &lookup)?,
    };
    encode_output(output, output_format, (batch.pooling != PoolingMode::None).then_some(columns))
}

struct ModuleCall<'a> {
    batch: &'a Batch<'a>,
    columns: PooledColumns<'a>,
    vbe_output: Option<&'a InPlace>,
    report: ReportArgs<'a>,
}

impl ModuleCall<'_> {
    fn on_gpu(&self, gpu: i32, lookup: &Lookup) -> Result<Tensor> {
        let Self { batch, report: ReportArgs { is_fatal, fault_count, fault_flag }, .. } = *self;
        let sizes = if self.vbe_output.is_some() { vec![0] } else { batch.output_sizes() };
        let mut output = lookup.empty_output(&sizes)?;
        let mut own_count =
            is_fatal.then(|| Tensor::zeros(&[1], DType::I64, batch.device)).transpose()?;
        let faults = cuda::fault_counter(gpu, own_count.as_mut(), fault_count, fault_flag)?;
        let target = match self.vbe_output {
            Some(buffer) => OutputMatrix::in_place(buffer, lookup.float_format()),
            None => OutputMatrix::of(&output, lookup.float_format()),
        };
        match batch.pooling {
            PoolingMode::None if output.is_empty() => {}
            PoolingMode::None => cuda::gather(gpu, lookup, &mut output, faults)?,
            _ if batch.bags.count() == 0 => {}
            pooling => cuda::pool(gpu, lookup, self.columns, pooling, target, faults)?,
        }
        if let Some(count) = own_count
            && count.last_index()? > 0
        {
            Repaired::of(batch)?.faults.first.map(Error::Invalid).map_or(Ok(()), Err)?;
        }
        Ok(output)
    }

    #[allow(unsafe_code)]
    fn on_cpu(&self, lookup: Lookup) -> Result<Tensor> {
        let Self { batch, report: ReportArgs { is_fatal, fault_count, fault_flag }, .. } = *self;
        let Repaired { ids, offsets, blocks, faults, .. } = Repaired::of(batch)?;
        if let Some(fault) = faults.first.filter(|_| is_fatal) {
            return Err(Error::Invalid(fault));
        }
        let copy = |values: Cow<[i64]>| (faults.count > 0).then(|| upload(&values, Device::Cpu));
        let (ids, offsets) = (copy(ids).transpose()?, copy(offsets).transpose()?);
        let (ids, offsets) =
            ids.as_ref().zip(offsets.as_ref()).unwrap_or((batch.bags.ids, batch.bags.offsets));
        let lookup = Lookup { bags: Bags { ids, offsets, ..batch.bags }, ..lookup };

        let mut output = lookup.empty_output(&batch.output_sizes())?;
        match batch.pooling {
            _ if output.is_empty() => {}
            PoolingMode::None => cpu::gather(&lookup, &mut output)?,
            pooling if batch.segments.is_some() => {
                cpu::pool_blocks(&lookup, &blocks, pooling, &mut output)?
            }
            pooling => cpu::pool(&lookup, self.columns, pooling, &mut output)?,
        }

        // SAFETY: the kernels have returned, and with them every slice of an argument.
        unsafe {
            if let Some(count) = fault_count {
                count.store_index(&[0], faults.count as i64);
                let flag = fault_flag.filter(|_| faults.count > 0);
                flag.inspect(|flag| flag.store_index(&[0], faults.feature as i64 + 1));
            }
            if let Some(buffer) = self.vbe_output {
                for bytes in blocks.iter().filter_map(|block| block.bytes(output.dtype())) {
                    buffer.store_bytes(bytes.start, &output.bytes()[bytes]);
                }
                output = lookup.empty_output(&[0])?;
            }
        }
        Ok(output)
    }
}
