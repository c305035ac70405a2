//! The tables of `csrc/embedding/tables/served.cuh`, which are only read.

use std::borrow::Cow;

use bytemuck::pod_read_unaligned;
use half::f16;

use super::format::ScaleAndBias;
use super::minifloat::Minifloat;
use crate::common::check;
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices};
use crate::error::{Result, ensure, invalid};
use crate::list;
use crate::torch::{DType, Device, MaybeCopied, Tensor};

cuda::declarations!("embedding/tables/served.cuh");

impl ServedFormat {
    /// The format that has this code in FBGEMM's `SparseType`.
    pub(crate) fn of(name: &str, code: i64) -> Result<Self> {
        let all = [Self::F32, Self::F16, Self::Int8, Self::Int4, Self::Int2, Self::Fp8];
        all.into_iter().find(|&format| format as i64 == code).ok_or_else(|| {
            invalid!(
                "{name} must be 0 (FP32), 1 (FP16), 2 (INT8), 3 (INT4), 4 (INT2) or 6 (FP8), got {code}"
            )
        })
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> usize {
        if self == Self::Fp8 { 8 } else { 32 >> self as usize }
    }

    pub(crate) fn has_codes(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4 | Self::Int2)
    }

    /// The bytes in a row, without its padding.
    pub(crate) fn row_bytes(self, dim: usize) -> usize {
        (dim * self.bits()).div_ceil(8) + usize::from(self.has_codes()) * SERVED_RANGE_BYTES
    }

    /// Decodes the values of a row from `column` on. It may have any alignment.
    #[inline(always)]
    pub(crate) fn decode(self, fp8: Minifloat, row: &[u8], column: usize, values: &mut [f32]) {
        let (stored, codes) =
            (&row[column * self.bits() / 8..], || row.split_at(SERVED_RANGE_BYTES));
        match self {
            Self::Int8 => ScaleAndBias::of_halves(codes().0).unpack::<8>(codes().1, column, values),
            Self::Int4 => ScaleAndBias::of_halves(codes().0).unpack::<4>(codes().1, column, values),
            Self::Int2 => ScaleAndBias::of_halves(codes().0).unpack::<2>(codes().1, column, values),
            Self::Fp8 => convert(stored, values, |[code]| fp8.decode::<8>(code)),
            Self::F16 => convert(stored, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::F32 | Self::None => convert(stored, values, f32::from_le_bytes),
        }
    }
}

#[inline(always)]
fn convert<const N: usize>(bytes: &[u8], values: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = widen(bytes));
}

/// Calls `decode` for the packed codes from `first` on, which begins a byte unless it is the last.
#[inline(always)]
pub fn unpack<const BITS: usize>(
    codes: &[u8],
    first: usize,
    values: &mut [f32],
    decode: impl Fn(u8) -> f32,
) {
    let mask = (1 << BITS) - 1;
    if BITS == 8 {
        return convert(&codes[first..], values, |[code]| decode(code));
    }
    // Eight codes of one word make a vector, with a shift for each lane.
    let (eights, rest) = values.as_chunks_mut::<8>();
    let (words, last) = (codes[first * BITS / 8..].chunks_exact(BITS), first + 8 * eights.len());
    for (values, bytes) in eights.iter_mut().zip(words) {
        let mut word = [0; 4];
        word[..bytes.len()].copy_from_slice(bytes);
        let word = u32::from_le_bytes(word);
        *values = std::array::from_fn(|i| decode((word >> (i * BITS) & mask) as u8));
    }
    for (value, bit) in rest.iter_mut().zip((last * BITS..).step_by(BITS)) {
        *value = decode(codes[bit / 8] >> (bit % 8) & mask as u8);
    }
}

impl ScaleAndBias {
    #[inline(always)]
    pub fn of_halves(bytes: &[u8]) -> Self {
        let [scale, bias] = pod_read_unaligned::<[f16; 2]>(bytes).map(f16::to_f32);
        Self { scale, bias }
    }

    #[inline(always)]
    pub fn unpack<const BITS: usize>(self, codes: &[u8], first: usize, values: &mut [f32]) {
        unpack::<BITS>(codes, first, values, |code| f32::from(code).mul_add(self.scale, self.bias));
    }
}

/// What served tables have besides their buffers, placements and offsets, once it is checked.
pub struct ServedTables<'a> {
    formats: MaybeCopied<'a>,
    num_rows: Option<&'a Tensor>,
    row_alignment: usize,
    fp8: Minifloat,
}

impl<'a> ServedTables<'a> {
    /// Both tensors have an entry for each feature.
    pub fn new(
        formats: &'a Tensor,
        num_rows: Option<&'a Tensor>,
        (num_features, on): (usize, Device),
        row_alignment: i64,
        fp8: Minifloat,
    ) -> Result<Self> {
        check::device("weights_tys", formats, on)?;
        check::dtype("weights_tys", formats, &[DType::U8])?;
        check::sizes("weights_tys", formats, &[num_features])?;
        if let Some(num_rows) = num_rows {
            check::indices("rows_per_table", num_rows, on)?;
            check::sizes("rows_per_table", num_rows, &[num_features])?;
        }
        ensure!(
            (1..1 << 31).contains(&row_alignment),
            "row_alignment must be from 1 to below 2^31, got {row_alignment}"
        );
        Ok(Self {
            formats: formats.contiguous()?,
            num_rows,
            row_alignment: row_alignment as usize,
            fp8,
        })
    }

    pub fn on_device(&self) -> ServedLayout {
        ServedLayout {
            formats: self.formats.as_ptr(),
            num_rows: Indices::optional(self.num_rows),
            row_alignment: self.row_alignment.into(),
            fp8: self.fp8,
        }
    }

    pub fn on_cpu(&self) -> Result<CpuServedTables<'_>> {
        let formats = self.formats.bytes().iter();
        Ok(CpuServedTables {
            formats: list::try_collect(
                formats.map(|&code| ServedFormat::of("weights_tys", code.into())),
            )?,
            num_rows: self.num_rows.map(Tensor::indices).transpose()?,
            row_alignment: self.row_alignment,
            fp8: self.fp8,
        })
    }
}

/// [`ServedTables`] that are on the CPU.
pub struct CpuServedTables<'a> {
    pub formats: Vec<ServedFormat>,
    num_rows: Option<Cow<'a, [i64]>>,
    row_alignment: usize,
    pub fp8: Minifloat,
}

impl CpuServedTables<'_> {
    /// Takes a buffer from a feature's first row on. Returns only its rows, and their stride.
    pub fn rows_of<'b>(&self, feature: usize, dim: usize, bytes: &'b [u8]) -> (&'b [u8], usize) {
        let stride = self.formats[feature].row_bytes(dim).next_multiple_of(self.row_alignment);
        let num_rows = self.num_rows.as_ref().map_or(usize::MAX, |all| all[feature] as usize);
        (&bytes[..bytes.len().min(num_rows.saturating_mul(stride))], stride)
    }
}
