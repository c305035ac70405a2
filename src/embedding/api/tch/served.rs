//! Quantised tables on `tch::Tensor`.

use tch::{Kind, Tensor};

use crate::embedding::batch::{PoolingMode, row_width};
use crate::embedding::cache::rows::LocatedArgs;
use crate::embedding::lookup::served::{PruningArgs, ShapesArgs, TablesArgs, of_module};
use crate::embedding::quantize::codecs;
use crate::embedding::tables::{Format, SERVED_RANGE_BYTES, ServedFormat};
use crate::error::ensure;
use crate::torch::tch::{Error, Input, Output, run, unchanged};

/// This is FBGEMM's, with which rows of floats are loaded in the widest vectors.
const ROW_ALIGNMENT: i64 = 16;

/// One table's rows as Python's modules save them: uint8 `[rows, bytes]`, with any padding.
#[derive(Debug)]
pub struct QuantizedTable {
    /// A row of integers has its float16 scale and bias, and then its codes.
    pub rows: Tensor,
    /// The number of values in a row.
    pub dim: i64,
    /// The type of the values.
    pub format: ServedFormat,
}

impl QuantizedTable {
    /// Quantises a matrix of floats to integers.
    pub fn of_floats(weight: &Tensor, format: ServedFormat) -> Result<Self, Error> {
        let rows = run("QuantizedTable::of_floats", || {
            ensure!(format.has_codes(), "format must be one of integers, got {format:?}");
            ensure!(weight.dim() == 2, "weight must be 2-D, got shape {:?}", weight.size());
            let coded = codecs::to_integers(&weight.own("weight")?, format.bits() as i64)?;
            let range_bytes = SERVED_RANGE_BYTES as i64;
            let rows = coded.into_tch().f_roll([range_bytes], [1])?;
            let ranges =
                rows.f_narrow(1, 0, range_bytes)?.f_contiguous()?.f_view_dtype(Kind::Half)?;
            let is_finite = |values: &Tensor| values.f_isfinite()?.f_all()?.f_int64_value(&[]);
            ensure!(
                is_finite(weight)? * is_finite(&ranges)? == 1,
                "weight has values that are not finite, or beyond float16's range"
            );
            Ok(rows)
        })?;
        Ok(Self { rows, dim: weight.size()[1], format })
    }
}

/// Tables that are only read, each with a format of its own. One launch looks up all of them.
#[derive(Debug)]
pub struct QuantizedTables {
    weights: Tensor,
    /// Each feature has an entry in these, and then `dim_offsets` has one more.
    placements: Tensor,
    starts: Tensor,
    formats: Tensor,
    num_rows: Tensor,
    dim_offsets: Tensor,
    total_dim: i64,
}

unchanged!(QuantizedTables);

impl QuantizedTables {
    /// Copies the tables to `device`. Feature `t` reads the table `feature_table_map[t]`.
    pub fn new(
        tables: &[QuantizedTable],
        feature_table_map: &[usize],
        device: tch::Device,
    ) -> Result<Self, Error> {
        run("QuantizedTables::new", || {
            ensure!(
                !feature_table_map.is_empty()
                    && feature_table_map.iter().all(|&it| it < tables.len()),
                "feature_table_map must have numbers below {}, got {feature_table_map:?}",
                tables.len()
            );
            let parts = tables.iter().enumerate().map(|(number, table)| table.padded(number));
            let parts = parts.collect::<Result<Vec<_>, _>>()?;
            let starts = starts_of(parts.iter().map(|part| part.numel() as i64));
            let per_feature = |value: &dyn Fn(usize) -> i64| {
                Tensor::f_from_slice(&Vec::from_iter(
                    feature_table_map.iter().map(|&it| value(it)),
                ))?
                .f_to(device)
            };
            let dim_offsets = starts_of(feature_table_map.iter().map(|&it| tables[it].dim));
            Ok(Self {
                weights: Tensor::f_cat(&parts, 0)?.f_to(device)?,
                placements: per_feature(&|_| 0)?,
                starts: per_feature(&|it| starts[it])?,
                formats: per_feature(&|it| tables[it].format as i64)?.f_to_kind(Kind::Uint8)?,
                num_rows: per_feature(&|it| tables[it].rows.size()[0])?,
                dim_offsets: Tensor::f_from_slice(&dim_offsets)?.f_to(device)?,
                total_dim: dim_offsets[feature_table_map.len()],
            })
        })
    }

    /// Returns float32 `[B, total_dim]` for `T * B + 1` offsets, or a row for each id.
    ///
    /// The id -1 reads zeros. Any other outside its table fails, so this waits for the GPU.
    #[doc(alias = "int_nbit_split_embedding_codegen_lookup_function")]
    pub fn forward(
        &self,
        indices: &Tensor,
        offsets: &Tensor,
        weights: Option<&Tensor>,
        pooling: PoolingMode,
    ) -> Result<Tensor, Error> {
        run("QuantizedTables::forward", || {
            let tables = TablesArgs {
                dev_weights: &self.weights.own("the tables")?,
                uvm_weights: &self.weights.f_narrow(0, 0, 0)?.own("the tables")?,
                weights_placements: &self.placements.own("the tables")?,
                weights_offsets: &self.starts.own("the tables")?,
                weights_tys: &self.formats.own("the tables")?,
                D_offsets: &self.dim_offsets.own("the tables")?,
                total_D: self.total_dim,
            };
            let shapes = ShapesArgs {
                rows_per_table: &self.num_rows.own("the tables")?,
                dev_size: self.weights.numel() as i64,
                uvm_size: 0,
                row_alignment: ROW_ALIGNMENT,
                fp8_exponent_bits: -1,
                fp8_exponent_bias: -1,
            };
            let (ids, offsets) = (&indices.own("indices")?, &offsets.own("offsets")?);
            let (weights, output) = (weights.own("weights")?, Format::F32.sparse_type());
            let (pruning, cache) = (PruningArgs::default(), LocatedArgs::default());
            of_module(
                tables,
                shapes,
                pruning,
                cache,
                true,
                None,
                None,
                true,
                ids,
                offsets,
                weights.as_ref(),
                pooling as i64,
                output,
            )
        })
    }
}

impl QuantizedTable {
    /// Returns its rows in one vector, with the padding that [`QuantizedTables`] has.
    fn padded(&self, number: usize) -> crate::error::Result<Tensor> {
        let Self { rows, dim, format } = self;
        ServedFormat::of("format", *format as i64)?;
        let needed = format.row_bytes(row_width("dim", *dim)?) as i64;
        ensure!(
            rows.f_kind()? == Kind::Uint8
                && matches!(rows.size()[..], [_, len] if len >= needed)
                && *dim > 0,
            "tables[{number}] must be uint8 rows of at least {needed} bytes, got {:?} of {:?}",
            rows.kind(),
            rows.size()
        );
        let padding = (-needed).rem_euclid(ROW_ALIGNMENT);
        Ok(rows.f_narrow(1, 0, needed)?.f_constant_pad_nd([0, padding])?.f_flatten(0, 1)?)
    }
}

fn starts_of(sizes: impl Iterator<Item = i64>) -> Vec<i64> {
    sizes.fold(vec![0], |mut starts, size| {
        starts.push(starts[starts.len() - 1] + size);
        starts
    })
}
