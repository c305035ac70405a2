//! The modules' lookup, which knows where tables end, counts faults and takes uneven batches.

use std::borrow::Cow;

use super::cuda::{self, Extras, Faults};
use super::tables::Tables;
use super::{Lookup, Storage, cpu, finish};
use crate::common::check;
use crate::cuda::{optional_in_place, upload};
use crate::embedding::bags::Bags;
use crate::embedding::batch::{BadIds, Batch, Field, Pooling};
use crate::embedding::columns::FeatureColumns;
use crate::embedding::faults::Repaired;
use crate::embedding::format::{DeviceFloats, Format};
use crate::embedding::segments::Segments;
use crate::error::{Error, Result, ensure};
use crate::torch::{DType, Device, InPlace, Op, Tensor, Undeclared, op};

pub const FORWARD: Op = op!(
    "_embedding_forward(Tensor dev_weights, Tensor uvm_weights, Tensor features, int[] shape, \
     Tensor indices, Tensor offsets, Tensor[] segments, Tensor? per_sample_weights, \
     int output_dtype, SymInt vbe_output_size, Tensor(a!)? vbe_output, bool is_fatal, \
     Tensor(b!) warning, Tensor? alarm, Tensor[] cache) -> Tensor",
    forward,
);

/// With an `alarm`, counts the faults into `warning`, and sets the alarm if there is one. With
/// `vbe_output`, the result is empty.
///
/// `warning` is not optional, because Inductor fails on a call whose mutable arguments are all None.
#[expect(clippy::too_many_arguments, reason = "a schema has no structs")]
pub fn forward(
    dev_weights: &Tensor,
    uvm_weights: &Tensor,
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    sample_weights: Option<&Tensor>,
    output_dtype: i64,
    vbe_output_size: i64,
    vbe_output: Option<&InPlace>,
    is_fatal: bool,
    warning: &InPlace,
    alarm: Option<&Undeclared>,
    cache: &[Tensor],
) -> Result<Tensor> {
    let segments = Segments::of(segments, check::size("vbe_output_size", vbe_output_size)?)?;
    let bad_ids = BadIds::of(is_fatal || alarm.is_some());
    let batch = Batch::new((features, shape), (ids, offsets), segments, bad_ids)?;
    let device = batch.device;
    check::device("the weights", dev_weights, device)?;
    let (placements, starts) =
        (batch.field(Field::Placements)?, batch.field(Field::WeightsOffsets)?);
    let storage = Storage::of_module([dev_weights, uvm_weights], &placements, cache)?;
    let tables = Tables::new(storage, &starts, &batch.bags, sample_weights)?;
    ensure!(tables.format != Format::F64, "the weights must not be float64");
    let output_format = match segments {
        Some(_) => Format::of_float_output(output_dtype)?,
        None => Format::of_output(output_dtype)?,
    };
    let lookup = Lookup { device, tables, bags: batch.bags, output_format };
    if let Some(buffer) = vbe_output {
        check::device("vbe_output", buffer, device)?;
        check::dtype("vbe_output", buffer, &[output_format.dtype()])?;
        check::sizes("vbe_output", buffer, &batch.output_sizes())?;
        buffer.check_is_plain("vbe_output")?;
    }
    let alarm = alarm.map(|alarm| &**alarm);
    let report = Report { is_fatal, warning: alarm.and(Some(warning)), alarm };
    for counter in report.warning.iter().chain(&report.alarm) {
        check::counter("bounds_check_warning", counter, device)?;
    }

    let dim_offsets = batch.field(Field::DimOffsets)?;
    let call = Call {
        batch: &batch,
        columns: FeatureColumns {
            dim_offsets: &dim_offsets,
            total_dim: batch.shape.total_dim,
            padding: 0,
        },
        vbe_output,
        report,
    };
    let output = match device {
        Device::Cpu => call.on_cpu(lookup)?,
        Device::Cuda(gpu) => call.on_gpu(gpu, &lookup)?,
    };
    finish(output, output_format, (batch.shape.pooling != Pooling::None).then_some(call.columns))
}

/// What becomes of faults.
struct Report<'a> {
    is_fatal: bool,
    warning: Option<&'a InPlace>,
    alarm: Option<&'a InPlace>,
}

struct Call<'a> {
    batch: &'a Batch<'a>,
    columns: FeatureColumns<'a>,
    vbe_output: Option<&'a InPlace>,
    report: Report<'a>,
}

impl Call<'_> {
    fn on_gpu(&self, gpu: i32, lookup: &Lookup) -> Result<Tensor> {
        let Self { batch, report: Report { is_fatal, warning, alarm }, .. } = *self;
        let sizes = if self.vbe_output.is_some() { vec![0] } else { batch.output_sizes() };
        let mut output = lookup.empty_output(&sizes)?;
        let mut own_count =
            is_fatal.then(|| Tensor::zeros(&[1], DType::I64, batch.device)).transpose()?;
        let count = own_count.as_mut().map_or(optional_in_place(warning), Tensor::as_mut_ptr);
        if let Some(warning) = warning {
            // SAFETY: it is one int64 on this GPU.
            unsafe { crate::cuda::clear(gpu, warning.as_target(), size_of::<i64>()) }?;
        }

        let rows_per_table = batch.field(Field::RowsPerTable)?;
        let extras = Extras {
            rows_per_table: Some(&rows_per_table),
            segments: batch.segments,
            bad_ids: batch.bad_ids,
            faults: Faults { count, alarm: optional_in_place(alarm) },
        };
        let target = match self.vbe_output {
            Some(buffer) => DeviceFloats::in_place(buffer, lookup.float_format()),
            None => DeviceFloats::of(&output, lookup.float_format()),
        };
        match batch.shape.pooling {
            Pooling::None if output.is_empty() => {}
            Pooling::None => cuda::gather(gpu, lookup, &mut output, extras)?,
            _ if batch.bags.count() == 0 => {}
            pooling => cuda::pool(gpu, lookup, self.columns, pooling, target, extras)?,
        }
        if let Some(count) = own_count
            && count.last_index()? > 0
        {
            Repaired::of(batch)?.faults.first.map(Error::Invalid).map_or(Ok(()), Err)?;
        }
        Ok(output)
    }

    fn on_cpu(&self, lookup: Lookup) -> Result<Tensor> {
        let Self { batch, report: Report { is_fatal, warning, alarm }, .. } = *self;
        let Repaired { ids, offsets, blocks, faults } = Repaired::of(batch)?;
        if let Some(fault) = faults.first.filter(|_| is_fatal) {
            return Err(Error::Invalid(fault));
        }
        let copy = |values: Cow<[i64]>| (faults.count > 0).then(|| upload(&values, Device::Cpu));
        let (ids, offsets) = (copy(ids).transpose()?, copy(offsets).transpose()?);
        let (ids, offsets) =
            ids.as_ref().zip(offsets.as_ref()).unwrap_or((batch.bags.ids, batch.bags.offsets));
        let lookup = Lookup { bags: Bags { ids, offsets, ..batch.bags }, ..lookup };

        let mut output = lookup.empty_output(&batch.output_sizes())?;
        match batch.shape.pooling {
            _ if output.is_empty() => {}
            Pooling::None => cpu::gather(&lookup, &mut output)?,
            pooling if batch.segments.is_some() => {
                cpu::pool_blocks(&lookup, &blocks, pooling, &mut output)?
            }
            pooling => cpu::pool(&lookup, self.columns, pooling, &mut output)?,
        }

        // SAFETY: the kernels have returned, and with them every slice of an argument.
        unsafe {
            warning.inspect(|warning| warning.store_index(&[0], faults.count as i64));
            alarm.filter(|_| faults.count > 0).inspect(|alarm| alarm.store_index(&[0], 1));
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
