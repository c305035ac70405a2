//! The modules' lookup, which knows where tables end, counts faults and takes variable batches.

use super::report::ReportArgs;
use super::{Lookup, cpu, cuda};
use crate::common::check;
use crate::embedding::batch::{Batch, BatchArgs, PooledColumns, PoolingMode, Repaired};
use crate::embedding::cache::rows::LocatedArgs;
use crate::embedding::quantize::encode_output;
use crate::embedding::tables::{Format, LayoutArgs, OutputMatrix, Weights, WeightsArgs};
use crate::error::Result;
use crate::torch::{Device, InPlace, Op, Tensor, op};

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
    let lookup = Lookup { segments, bad_ids, repairs_faults: true, ..lookup };
    if let Some(buffer) = vbe_output {
        check::device("vbe_output", buffer, device)?;
        check::dtype("vbe_output", buffer, &[output_format.dtype()])?;
        check::sizes("vbe_output", buffer, &batch.output_sizes())?;
        buffer.check_is_plain("vbe_output")?;
    }
    report.check(device)?;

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
        let batch = self.batch;
        let sizes = if self.vbe_output.is_some() { vec![0] } else { batch.output_sizes() };
        let mut output = lookup.empty_output(&sizes)?;
        let target = match self.vbe_output {
            Some(buffer) => OutputMatrix::in_place(buffer, lookup.float_format()),
            None => OutputMatrix::of(&output, lookup.float_format()),
        };
        let launch = |faults| match batch.pooling {
            PoolingMode::None if output.is_empty() => Ok(()),
            PoolingMode::None => cuda::gather(gpu, lookup, &mut output, faults),
            _ if batch.bags.count() == 0 => Ok(()),
            pooling => cuda::pool(gpu, lookup, self.columns, pooling, target, faults),
        };
        self.report.on_gpu(gpu, launch, || Repaired::of(batch))?;
        Ok(output)
    }

    #[allow(unsafe_code)]
    fn on_cpu(&self, lookup: Lookup) -> Result<Tensor> {
        let batch = self.batch;
        let mut output = lookup.empty_output(&batch.output_sizes())?;
        self.report.on_cpu(batch.bags, Repaired::of(batch)?, |bags, blocks| {
            let lookup = Lookup { bags, ..lookup };
            match batch.pooling {
                _ if output.is_empty() => {}
                PoolingMode::None => cpu::gather(&lookup, &mut output)?,
                pooling if batch.segments.is_some() => {
                    cpu::pool_blocks(&lookup, blocks, pooling, &mut output)?
                }
                pooling => cpu::pool(&lookup, self.columns, pooling, &mut output)?,
            }
            if let Some(buffer) = self.vbe_output {
                for bytes in blocks.iter().filter_map(|block| block.bytes(output.dtype())) {
                    // SAFETY: the kernels have returned, and with them every slice of an argument.
                    unsafe { buffer.store_bytes(bytes.start, &output.bytes()[bytes]) };
                }
                output = lookup.empty_output(&[0])?;
            }
            Ok(())
        })?;
        Ok(output)
    }
}
