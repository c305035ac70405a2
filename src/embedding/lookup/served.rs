//! Looks up served tables, for FBGEMM's op and for the modules, which know where each table ends.

#![expect(clippy::too_many_arguments, non_snake_case, reason = "FBGEMM's schemas")]

use super::report::ReportArgs;
use super::{Lookup, cpu, cuda};
use crate::common::check;
use crate::embedding::batch::pruning::Maps;
use crate::embedding::batch::{BadIds, Bags, FaultCounter, PooledColumns, PoolingMode, Repaired};
use crate::embedding::batch::{count_features, row_width};
use crate::embedding::cache::rows::LocatedArgs;
use crate::embedding::quantize::encode_output;
use crate::embedding::tables::{Format, Minifloat, OutputMatrix, ServedTables, Weights};
use crate::error::{Result, ensure};
use crate::torch::{Device, InPlace, Op, SymInt, Tensor, op, structure};

structure! {
    /// FBGEMM's tensors. All but the two buffers have an entry for each feature.
    pub struct TablesArgs<'a> {
        pub dev_weights: &'a Tensor,
        pub uvm_weights: &'a Tensor,
        pub weights_placements: &'a Tensor,
        pub weights_offsets: &'a Tensor,
        pub weights_tys: &'a Tensor,
        pub D_offsets: &'a Tensor,
        pub total_D: SymInt,
    }
}

structure! {
    /// What a module knows of its tables besides.
    pub struct ShapesArgs<'a> {
        pub rows_per_table: &'a Tensor,
        /// The buffers must have so many bytes.
        pub dev_size: i64,
        pub uvm_size: i64,
        pub row_alignment: i64,
        pub fp8_exponent_bits: i64,
        pub fp8_exponent_bias: i64,
    }
}

structure! {
    /// If a table is pruned, all three are there.
    #[derive(Default)]
    pub struct PruningArgs<'a> {
        /// A matrix is hashed.
        pub maps: Option<&'a Tensor>,
        /// Each feature has its map's first entry and its end, in turn.
        pub map_bounds: Option<&'a Tensor>,
        pub original_rows_per_table: Option<&'a Tensor>,
    }
}

pub const OF_FBGEMM: Op = op!(
    "int_nbit_split_embedding_codegen_lookup_function(..tables, int max_int2_D, int max_int4_D, \
     int max_int8_D, int max_float16_D, int max_float32_D, Tensor indices, Tensor offsets, \
     int pooling_mode, Tensor? indice_weights, int output_dtype=1, Tensor? lxu_cache_weights=None, \
     Tensor? lxu_cache_locations=None, int? row_alignment=None, int? max_float8_D=0, \
     int? fp8_exponent_bits=-1, int? fp8_exponent_bias=-1) -> Tensor",
    of_fbgemm,
);

// TorchScript needs a name for each tensor that is written, which a structure does not give.
pub const OF_MODULE: Op = op!(
    "_quantized_lookup(..tables, ..shapes, ..pruning, ..cache, bool is_fatal, \
     Tensor(a!)? fault_count, Tensor(b!)? fault_flag, bool reports_faults, Tensor indices, \
     Tensor offsets, Tensor? per_sample_weights, int pooling_mode, int output_dtype) -> Tensor",
    of_module,
);

pub fn of_fbgemm(
    tables: TablesArgs,
    max_int2_dim: i64,
    max_int4_dim: i64,
    max_int8_dim: i64,
    max_f16_dim: i64,
    max_f32_dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    pooling_mode: i64,
    sample_weights: Option<&Tensor>,
    output_dtype: i64,
    cached_rows: Option<&Tensor>,
    locations: Option<&Tensor>,
    row_alignment: Option<i64>,
    max_fp8_dim: Option<i64>,
    fp8_exponent_bits: Option<i64>,
    fp8_exponent_bias: Option<i64>,
) -> Result<Tensor> {
    let (device, max_fp8_dim) = (tables.dev_weights.device(), max_fp8_dim.unwrap_or(0));
    let fp8 = fp8_of(fp8_exponent_bits.unwrap_or(-1), fp8_exponent_bias.unwrap_or(-1))?;
    let row_alignment = row_alignment.unwrap_or(if device == Device::Cpu { 1 } else { 16 });
    let cache = cached_rows.zip(locations.filter(|locations| !locations.is_empty()));
    let batch = Batch { ids, offsets, sample_weights, cache, output_dtype };
    let lookup = tables.lookup(None, row_alignment, fp8, batch)?;
    let dims = [max_int2_dim, max_int4_dim, max_int8_dim, max_f16_dim, max_f32_dim];
    let (outline, mut output) =
        Outline::of(&lookup, tables, pooling_mode, dims.into_iter().fold(max_fp8_dim, i64::max))?;
    outline.fill(&lookup, FaultCounter::default(), &mut output)?;
    outline.encode(output)
}

pub fn of_module(
    tables: TablesArgs,
    shapes: ShapesArgs,
    pruning: PruningArgs,
    cache: LocatedArgs,
    is_fatal: bool,
    fault_count: Option<&InPlace>,
    fault_flag: Option<&InPlace>,
    reports_faults: bool,
    ids: &Tensor,
    offsets: &Tensor,
    sample_weights: Option<&Tensor>,
    pooling_mode: i64,
    output_dtype: i64,
) -> Result<Tensor> {
    let buffers = [(tables.dev_weights, shapes.dev_size), (tables.uvm_weights, shapes.uvm_size)];
    for (len, size) in buffers.map(|(buffer, size)| (buffer.numel(), size)) {
        ensure!(len as i64 == size, "the tables need a buffer of {size} bytes, got {len}");
    }
    let fp8 = fp8_of(shapes.fp8_exponent_bits, shapes.fp8_exponent_bias)?;
    let cache = cache.located_rows.zip(cache.locations);
    let batch = Batch { ids, offsets, sample_weights, cache, output_dtype };
    let lookup = tables.lookup(Some(shapes.rows_per_table), shapes.row_alignment, fp8, batch)?;
    let (bags, pruning) = (lookup.bags, pruning.checked(&lookup)?);
    let num_ids = pruning.as_ref().map_or(shapes.rows_per_table, |&(_, num_ids)| num_ids);
    let bad_ids = if reports_faults { BadIds::Padding } else { BadIds::RowZero };
    let lookup = Lookup { bad_ids, repairs_faults: true, pruning, ..lookup };
    let report = ReportArgs { is_fatal, fault_count, fault_flag };
    report.check(lookup.device)?;

    let dim = tables.total_D / bags.num_features as i64;
    let (outline, mut output) = Outline::of(&lookup, tables, pooling_mode, dim)?;
    let repair = || Repaired::of_counts(bags, num_ids, bad_ids);
    match lookup.device {
        Device::Cuda(gpu) => {
            report.on_gpu(gpu, |faults| outline.fill(&lookup, faults, &mut output), repair)?
        }
        Device::Cpu => report.on_cpu(bags, repair()?, |bags, _| {
            let rows = lookup.pruning.as_ref().map(|(maps, _)| maps.rows_of(bags)).transpose()?;
            let bags = Bags { ids: rows.as_ref().unwrap_or(bags.ids), ..bags };
            outline.fill(&Lookup { bags, ..lookup }, FaultCounter::default(), &mut output)
        })?,
    }
    outline.encode(output)
}

/// FBGEMM's -1 stands for the default.
fn fp8_of(exponent_bits: i64, bias: i64) -> Result<Minifloat> {
    let or_default = |value, default| if value == -1 { default } else { value };
    Minifloat::of_bytes(
        ("fp8_exponent_bits", or_default(exponent_bits, 4)),
        ("fp8_exponent_bias", or_default(bias, 7)),
    )
}

struct Batch<'a> {
    ids: &'a Tensor,
    offsets: &'a Tensor,
    sample_weights: Option<&'a Tensor>,
    cache: Option<(&'a Tensor, &'a Tensor)>,
    output_dtype: i64,
}

impl<'a> TablesArgs<'a> {
    fn lookup(
        self,
        num_rows: Option<&'a Tensor>,
        row_alignment: i64,
        fp8: Minifloat,
        batch: Batch<'a>,
    ) -> Result<Lookup<'a>> {
        let device = self.dev_weights.device();
        let num_features = count_features("weights_offsets", self.weights_offsets, 0, device)?;
        let served = ServedTables::new(
            self.weights_tys,
            num_rows,
            (num_features, device),
            row_alignment,
            fp8,
        )?;
        let on_host = Some((self.uvm_weights, self.weights_placements));
        let weights =
            Weights::of_fbgemm(self.dev_weights, on_host, self.weights_offsets)?.serving(served)?;
        let bags = Bags::new(batch.ids, batch.offsets, num_features, device)?;
        let output_format =
            Format::of_sparse_type("output_dtype", batch.output_dtype, Format::TRAINABLE)?;
        let sample_weights = batch.sample_weights.filter(|weights| !weights.is_empty());
        Lookup::new(weights, bags, batch.cache, sample_weights, output_format)
    }
}

impl<'a> PruningArgs<'a> {
    fn checked(self, lookup: &Lookup) -> Result<Option<(Maps<'a>, &'a Tensor)>> {
        let (Some(maps), Some(bounds), Some(num_ids)) =
            (self.maps, self.map_bounds, self.original_rows_per_table)
        else {
            return Ok(None);
        };
        for (name, tensor, len) in
            [("map_bounds", bounds, 2), ("original_rows_per_table", num_ids, 1)]
        {
            check::indices(name, tensor, lookup.device)?;
            check::sizes(name, tensor, &[len * lookup.bags.num_features])?;
        }
        Ok(Some((Maps::new(("maps", maps), maps.rank() == 2, (bounds, 2))?, num_ids)))
    }
}

/// What becomes of the rows.
struct Outline<'a> {
    pooling: PoolingMode,
    columns: PooledColumns<'a>,
    format: Format,
}

impl<'a> Outline<'a> {
    /// Also allocates the output. Only rows that are not pooled have the width `dim`.
    fn of(
        lookup: &Lookup,
        tables: TablesArgs<'a>,
        pooling_mode: i64,
        dim: i64,
    ) -> Result<(Self, Tensor)> {
        let (pooling, format) = (PoolingMode::of(pooling_mode)?, lookup.output_format);
        let columns = lookup.columns(tables.D_offsets, tables.total_D)?;
        let mut sizes = [lookup.bags.batch_size, columns.total_dim];
        if pooling == PoolingMode::None {
            sizes = [lookup.bags.ids.numel(), row_width("the width", dim)?];
            ensure!(
                sizes[1] * lookup.bags.num_features == columns.total_dim,
                "features that are not pooled must have one width"
            );
            ensure!(
                lookup.sample_weights.is_none(),
                "features that are not pooled take no weights"
            );
            ensure!(
                !(format.is_quantized() && lookup.device == Device::Cpu),
                "on the CPU, features that are not pooled need an output_dtype of floats, got INT8"
            );
        }
        Ok((Self { pooling, columns, format }, lookup.empty_output(&sizes)?))
    }

    fn fill(&self, lookup: &Lookup, faults: FaultCounter, output: &mut Tensor) -> Result<()> {
        match (lookup.device, self.pooling) {
            _ if output.is_empty() => Ok(()),
            (Device::Cpu, PoolingMode::None) => cpu::gather(lookup, output),
            (Device::Cpu, pooling) => cpu::pool(lookup, self.columns, pooling, output),
            (Device::Cuda(gpu), PoolingMode::None) => cuda::gather(gpu, lookup, output, faults),
            (Device::Cuda(gpu), pooling) => {
                let target = OutputMatrix::of(output, lookup.float_format());
                cuda::pool(gpu, lookup, self.columns, pooling, target, faults)
            }
        }
    }

    fn encode(&self, output: Tensor) -> Result<Tensor> {
        encode_output(
            output,
            self.format,
            (self.pooling != PoolingMode::None).then_some(self.columns),
        )
    }
}
