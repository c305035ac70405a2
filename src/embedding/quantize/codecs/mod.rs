//! The codecs of `csrc/embedding/quantize/codecs.cuh`: N-bit integers, FP8 with and without a
//! scale, and MX4.

mod arithmetic;
mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::{empty_rows_like, float_output, last_size, width_without};
use crate::common::check;
use crate::embedding::tables::{Format, Minifloat, SERVED_RANGE_BYTES};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

crate::cuda::declarations!("embedding/quantize/codecs.cuh");

pub const OPS: &[Op] = &[
    op!(
        "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate) -> Tensor",
        to_integers
    ),
    op!(
        "FloatToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate) -> Tensor",
        to_integers
    ),
    op!(
        "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(Tensor input, int bit_rate, \
         int output_dtype=0, bool scale_bias_last=True) -> Tensor",
        from_integers,
    ),
    op!(
        "FusedNBitRowwiseQuantizedSBHalfToFloat(Tensor input, int bit_rate) -> Tensor",
        |input: &Tensor, bits: i64| from_integers(input, bits, 0, true),
    ),
    op!(
        "FloatToHFP8Quantized(Tensor input, int ebits, int exponent_bias, float max_pos) -> Tensor",
        to_hfp8
    ),
    op!("HFP8QuantizedToFloat(Tensor input, int ebits, int exponent_bias) -> Tensor", from_hfp8),
    op!("FloatToFP8RowwiseQuantized(Tensor t, bool forward) -> Tensor", to_scaled_fp8),
    op!(
        "FP8RowwiseQuantizedToFloat(Tensor input, bool forward, int output_dtype=0) -> Tensor",
        from_scaled_fp8
    ),
    op!("float_to_mx4(Tensor input, int group_size=32, int rounding_mode=2) -> Tensor", to_mx4),
    op!("mx4_to_float(Tensor input, int group_size=32, int output_dtype=0) -> Tensor", from_mx4),
];

const SCALED_FP8_TRAILER_BYTES: usize = 8;

/// How the rows of a contiguous tensor of floats and one of bytes correspond.
#[derive(Clone, Copy)]
struct Rows {
    codec: CodecSettings,
    /// A row has so many floats, which may be fewer or more than its tensor's last size.
    dim: usize,
    codes_size: usize,
    trailer_size: usize,
    has_trailer_first: bool,
}

impl Rows {
    fn new(codec: CodecSettings, dim: usize) -> Self {
        let (codes_size, trailer_size) = match codec.kind {
            CodecKind::Int8 => (dim, SERVED_RANGE_BYTES),
            CodecKind::Int4 => (dim / 2, SERVED_RANGE_BYTES),
            CodecKind::Int2 => (dim / 4, SERVED_RANGE_BYTES),
            CodecKind::Hfp8 => (dim, 0),
            CodecKind::ScaledFp8 => (dim.next_multiple_of(4), SCALED_FP8_TRAILER_BYTES),
            CodecKind::Mx4 => (dim / 2, 1),
        };
        Self { codec, dim, codes_size, trailer_size, has_trailer_first: false }
    }

    fn row_bytes(&self) -> usize {
        self.codes_size + self.trailer_size
    }

    fn encode(&self, (name, floats): (&str, &Tensor), mut bytes: Tensor) -> Result<Tensor> {
        let (format, floats) = (Format::of(name, floats, Format::FLOATS)?, &floats.contiguous()?);
        match floats.device() {
            _ if bytes.is_empty() => {}
            _ if floats.is_empty() => {
                bytes = Tensor::zeros(bytes.sizes(), DType::U8, bytes.device())?
            }
            Device::Cpu => cpu::encode(self, floats, &mut bytes),
            Device::Cuda(gpu) => cuda::encode(gpu, self, (floats, format), &mut bytes)?,
        }
        Ok(bytes)
    }

    fn decode(&self, bytes: &Tensor, mut floats: Tensor) -> Result<Tensor> {
        check::dtype("input", bytes, &[DType::U8])?;
        let (format, bytes) =
            (Format::of("output", &floats, Format::FLOATS)?, &bytes.contiguous()?);
        match bytes.device() {
            _ if floats.is_empty() => {}
            Device::Cpu => cpu::decode(self, bytes, &mut floats),
            Device::Cuda(gpu) => cuda::decode(gpu, self, bytes, (&mut floats, format))?,
        }
        Ok(floats)
    }
}

impl CodecSettings {
    fn of(kind: CodecKind) -> Self {
        Self { kind, fp8: Minifloat::default(), largest: 0.0, carry: 0 }
    }

    /// Also returns the number of codes in a byte.
    fn of_integers(bits: i64) -> Result<(Self, usize)> {
        let kind = match bits {
            8 => CodecKind::Int8,
            4 => CodecKind::Int4,
            2 => CodecKind::Int2,
            _ => return Err(invalid!("bit_rate must be 2, 4 or 8, got {bits}")),
        };
        Ok((Self::of(kind), 8 / bits as usize))
    }

    fn of_hfp8(exponent_bits: i64, bias: i64) -> Result<Self> {
        let fp8 = Minifloat::of_bytes(("ebits", exponent_bits), ("exponent_bias", bias))?;
        Ok(Self { fp8, ..Self::of(CodecKind::Hfp8) })
    }

    /// Gradients get a wider range and less precision.
    fn of_scaled_fp8(is_forward: bool) -> Self {
        let (fraction_bits, bias, largest) =
            if is_forward { (3, 15, 0.9375) } else { (2, 31, 0.875) };
        Self { fp8: Minifloat { fraction_bits, bias }, largest, ..Self::of(CodecKind::ScaledFp8) }
    }
}

pub fn to_integers(floats: &Tensor, bits: i64) -> Result<Tensor> {
    let ((codec, per_byte), dim) = (CodecSettings::of_integers(bits)?, last_size("input", floats)?);
    ensure!(
        dim.is_multiple_of(per_byte),
        "the codes must fill whole bytes, so the last size of input must be a multiple of \
         {per_byte}, got {dim}"
    );
    let rows = Rows::new(codec, dim);
    rows.encode(("input", floats), empty_rows_like(floats, rows.row_bytes(), DType::U8)?)
}

pub fn from_integers(
    bytes: &Tensor,
    bits: i64,
    output_dtype: i64,
    has_range_last: bool,
) -> Result<Tensor> {
    let (codec, per_byte) = CodecSettings::of_integers(bits)?;
    let dim = width_without(SERVED_RANGE_BYTES, bytes)? * per_byte;
    let rows = Rows { has_trailer_first: !has_range_last, ..Rows::new(codec, dim) };
    rows.decode(bytes, empty_rows_like(bytes, dim, float_output(output_dtype)?.dtype())?)
}

pub fn to_hfp8(floats: &Tensor, exponent_bits: i64, bias: i64, largest: f64) -> Result<Tensor> {
    let is_positive = largest > 0.0;
    ensure!(is_positive, "max_pos must be positive, got {largest}");
    let largest = (largest as f32).min(f32::MAX);
    let codec = CodecSettings { largest, ..CodecSettings::of_hfp8(exponent_bits, bias)? };
    let bytes = Tensor::empty(floats.sizes(), DType::U8, floats.device())?;
    Rows::new(codec, floats.numel()).encode(("input", floats), bytes)
}

pub fn from_hfp8(bytes: &Tensor, exponent_bits: i64, bias: i64) -> Result<Tensor> {
    let rows = Rows::new(CodecSettings::of_hfp8(exponent_bits, bias)?, bytes.numel());
    rows.decode(bytes, Tensor::empty(bytes.sizes(), DType::F32, bytes.device())?)
}

pub fn to_scaled_fp8(floats: &Tensor, is_forward: bool) -> Result<Tensor> {
    let rows = Rows::new(CodecSettings::of_scaled_fp8(is_forward), last_size("t", floats)?);
    rows.encode(("t", floats), empty_rows_like(floats, rows.row_bytes(), DType::U8)?)
}

pub fn from_scaled_fp8(bytes: &Tensor, is_forward: bool, output_dtype: i64) -> Result<Tensor> {
    let dim = width_without(SCALED_FP8_TRAILER_BYTES, bytes)?;
    let width = dim + SCALED_FP8_TRAILER_BYTES;
    ensure!(width.is_multiple_of(4), "the last size of input must be a multiple of 4, got {width}");
    let floats = empty_rows_like(bytes, dim, float_output(output_dtype)?.dtype())?;
    Rows::new(CodecSettings::of_scaled_fp8(is_forward), dim).decode(bytes, floats)
}

pub fn to_mx4(floats: &Tensor, group_size: i64, rounding_mode: i64) -> Result<Tensor> {
    // The exponent goes up once the fraction is so close to its end.
    let carry = match rounding_mode {
        0 => (1 << 23) - (std::f32::consts::SQRT_2.to_bits() % (1 << 23) + 1),
        1 => 0,
        2 => 1 << 21,
        4 => (1 << 23) - 1,
        _ => {
            return Err(invalid!(
                "rounding_mode must be 0 (nearest), 1 (floor), 2 (even) or 4 (ceil), got {rounding_mode}"
            ));
        }
    };
    let rows = mx4_rows(group_size, carry)?;
    let width = num_groups(floats, rows.dim)? * rows.row_bytes();
    rows.encode(("input", floats), empty_rows_like(floats, width, DType::U8)?)
}

pub fn from_mx4(bytes: &Tensor, group_size: i64, output_dtype: i64) -> Result<Tensor> {
    let rows = mx4_rows(group_size, 0)?;
    let width = num_groups(bytes, rows.row_bytes())? * rows.dim;
    rows.decode(bytes, empty_rows_like(bytes, width, float_output(output_dtype)?.dtype())?)
}

fn mx4_rows(group_size: i64, carry: u32) -> Result<Rows> {
    ensure!(
        (2..1 << 31).contains(&group_size) && group_size % 2 == 0,
        "group_size must be even, and from 2 to below 2^31, got {group_size}"
    );
    Ok(Rows::new(CodecSettings { carry, ..CodecSettings::of(CodecKind::Mx4) }, group_size as usize))
}

/// A flat message may have any length.
fn num_groups(tensor: &Tensor, group_len: usize) -> Result<usize> {
    let len =
        tensor.sizes().last().ok_or_else(|| invalid!("input must have a dim, got a scalar"))?;
    ensure!(
        len.is_multiple_of(group_len),
        "the last size of input must be a multiple of a group's, {group_len}, got {len}"
    );
    Ok(len / group_len)
}
