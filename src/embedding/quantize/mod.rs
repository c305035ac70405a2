//! Converts rows of floats to rows of 8-bit codes with a scale and a bias, and back.
//! The other formats are in [`codecs`].

pub mod codecs;
mod cpu;
#[allow(unsafe_code)]
mod cuda;
pub mod padded;

use super::batch::{PooledColumns, count_features, row_width};
use super::tables::{Format, RANGE_BYTES};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const OPS: &[Op] = &[
    op!("FloatToFused8BitRowwiseQuantized(Tensor t) -> Tensor", quantize),
    op!("HalfToFused8BitRowwiseQuantized(Tensor t) -> Tensor", quantize),
    op!("FloatOrHalfToFused8BitRowwiseQuantized(Tensor t) -> Tensor", quantize),
    op!("Fused8BitRowwiseQuantizedToFloat(Tensor input) -> Tensor", |input: &Tensor| {
        decode_rows(input, Format::F32, RangePosition::Last)
    }),
    op!("Fused8BitRowwiseQuantizedToHalf(Tensor input) -> Tensor", |input: &Tensor| {
        decode_rows(input, Format::F16, RangePosition::Last)
    }),
    op!("Fused8BitRowwiseQuantizedToBfloat16(Tensor input) -> Tensor", |input: &Tensor| {
        decode_rows(input, Format::BF16, RangePosition::Last)
    }),
    op!(
        "Fused8BitRowwiseQuantizedToFloatOrHalf(Tensor input, int output_dtype=0, \
         bool scale_bias_last=True, bool quant_padding_float_type=True) -> Tensor",
        dequantize,
    ),
    op!(
        "Fused8BitRowwiseQuantizedToFloatMixedDim(Tensor input, Tensor D_offsets, \
         int output_dtype) -> Tensor",
        dequantize_features,
    ),
];

/// Where a row has its scale and its bias.
#[derive(Clone, Copy, PartialEq)]
enum RangePosition {
    Last,
    First,
    FirstAsHalves,
}

impl RangePosition {
    fn bytes(self) -> usize {
        if self == Self::FirstAsHalves { RANGE_BYTES / 2 } else { RANGE_BYTES }
    }
}

/// How the rows of a contiguous tensor of floats and one of bytes correspond.
#[derive(Clone, Copy)]
struct Coding<'a> {
    format: Format,
    /// Without these, a row is one feature.
    columns: Option<PooledColumns<'a>>,
    position: RangePosition,
}

impl Coding<'_> {
    fn num_features(&self) -> usize {
        self.columns.map_or(1, |columns| columns.num_features())
    }
}

/// FBGEMM has two ways to get the factor that turns a value into its code.
#[derive(Clone, Copy, PartialEq)]
enum Formula {
    OfTables,
    OfLookups,
}

pub fn quantize(floats: &Tensor) -> Result<Tensor> {
    let format = Format::of("t", floats, Format::FLOATS)?;
    encode(
        floats,
        Coding { format, columns: None, position: RangePosition::Last },
        Formula::OfTables,
    )
}

/// Turns a lookup's floats into an output of this format. Each feature is coded on its own.
pub fn encode_output(
    floats: Tensor,
    format: Format,
    columns: Option<PooledColumns>,
) -> Result<Tensor> {
    let coding = Coding { format: Format::F32, columns, position: RangePosition::Last };
    if format.is_quantized() { encode(&floats, coding, Formula::OfLookups) } else { Ok(floats) }
}

fn encode(floats: &Tensor, coding: Coding, formula: Formula) -> Result<Tensor> {
    let width = last_size("t", floats)? + RANGE_BYTES * coding.num_features();
    let mut bytes = empty_rows_like(floats, width, DType::U8)?;
    let floats = &floats.contiguous()?;
    match floats.device() {
        _ if bytes.is_empty() => {}
        Device::Cpu => cpu::encode(floats, coding, formula, &mut bytes)?,
        Device::Cuda(gpu) => cuda::encode(gpu, floats, coding, formula, &mut bytes)?,
    }
    Ok(bytes)
}

pub fn dequantize(
    bytes: &Tensor,
    output_dtype: i64,
    has_range_last: bool,
    has_float_range: bool,
) -> Result<Tensor> {
    let position = match (has_range_last, has_float_range) {
        (true, true) => RangePosition::Last,
        (false, true) => RangePosition::First,
        (false, false) => RangePosition::FirstAsHalves,
        (true, false) => {
            return Err(invalid!("quant_padding_float_type=False needs scale_bias_last=False"));
        }
    };
    decode_rows(bytes, float_output(output_dtype)?, position)
}

fn decode_rows(bytes: &Tensor, format: Format, position: RangePosition) -> Result<Tensor> {
    decode(
        bytes,
        width_without(position.bytes(), bytes)?,
        Coding { format, columns: None, position },
    )
}

/// `dim_offsets` counts bytes, so each feature's scale and bias too.
pub fn dequantize_features(
    bytes: &Tensor,
    dim_offsets: &Tensor,
    output_dtype: i64,
) -> Result<Tensor> {
    let num_features = count_features("D_offsets", dim_offsets, 0, bytes.device())? - 1;
    let total_dim = width_without(RANGE_BYTES * num_features, bytes)?;
    ensure!(
        num_features > 0 || total_dim == 0,
        "D_offsets must have at least two entries, got 1 for an input of {total_dim} columns"
    );
    let columns = Some(PooledColumns { dim_offsets, total_dim, padding: RANGE_BYTES });
    let format = float_output(output_dtype)?;
    decode(bytes, total_dim, Coding { format, columns, position: RangePosition::Last })
}

fn decode(bytes: &Tensor, width: usize, coding: Coding) -> Result<Tensor> {
    let mut floats = empty_rows_like(bytes, width, coding.format.dtype())?;
    let bytes = &bytes.contiguous()?;
    match bytes.device() {
        _ if floats.is_empty() => {}
        Device::Cpu => cpu::decode(bytes, coding, &mut floats)?,
        Device::Cuda(gpu) => cuda::decode(gpu, bytes, coding, &mut floats)?,
    }
    Ok(floats)
}

fn float_output(output_dtype: i64) -> Result<Format> {
    Format::of_sparse_type("output_dtype", output_dtype, Format::FLOATS)
}

fn last_size(name: &str, rows: &Tensor) -> Result<usize> {
    let size =
        rows.sizes().last().ok_or_else(|| invalid!("{name} must have a dim, got a scalar"))?;
    row_width(format_args!("the last size of {name}"), *size as i64)
}

fn width_without(range_bytes: usize, bytes: &Tensor) -> Result<usize> {
    check::dtype("input", bytes, &[DType::U8])?;
    let width = last_size("input", bytes)?;
    ensure!(
        width >= range_bytes,
        "input must have at least {range_bytes} columns, for scale and bias, got {width}"
    );
    Ok(width - range_bytes)
}

fn empty_rows_like(rows: &Tensor, width: usize, dtype: DType) -> Result<Tensor> {
    let sizes = [&rows.sizes()[..rows.rank() - 1], &[width]].concat();
    Tensor::empty(&sizes, dtype, rows.device())
}
