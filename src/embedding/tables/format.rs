//! The ways in which a row's values can be stored. Each format owns the layout of its rows.

use half::f16;

use crate::common::check;
use crate::common::number::Wide;
use crate::cuda;
use crate::error::{Result, invalid};
use crate::torch::{DType, InPlace, Tensor};

cuda::declarations!("embedding/tables/format.cuh");
cuda::declarations!("embedding/tables/output.cuh");

/// The bytes that follow the codes of an INT8 row.
pub const RANGE_BYTES: usize = size_of::<ScaleAndBias>();

impl Format {
    pub(super) const ALL: [Self; 6] =
        [Self::F32, Self::F16, Self::BF16, Self::F64, Self::F8, Self::Int8];
    /// The dtype of each format's buffers, in the same order.
    pub const DTYPES: &[DType] =
        &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::F8E4M3, DType::U8];
    /// The dtypes that float32 is rounded to.
    pub const FLOATS: &[DType] = Self::DTYPES.split_at(3).0;
    /// The dtypes of tables that can be written.
    pub const TRAINABLE: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::U8];

    pub fn dtype(self) -> DType {
        Self::DTYPES[self as usize]
    }

    /// The format of a tensor, which must have one of these dtypes.
    pub fn of(name: &str, tensor: &Tensor, allowed: &[DType]) -> Result<Self> {
        check::dtype(name, tensor, allowed)?;
        let format = Self::ALL.into_iter().find(|format| format.dtype() == tensor.dtype());
        Ok(format.expect("only the dtypes of formats are allowed"))
    }

    /// The formats that a module can train or return, with their codes in FBGEMM's `SparseType`.
    const SPARSE_TYPES: [(i64, Self, &str); 4] = [
        (0, Self::F32, "FP32"),
        (1, Self::F16, "FP16"),
        (2, Self::Int8, "INT8"),
        (5, Self::BF16, "BF16"),
    ];

    /// The format that has this code, and one of these dtypes.
    pub fn of_sparse_type(name: &str, code: i64, allowed: &[DType]) -> Result<Self> {
        let offered =
            Self::SPARSE_TYPES.into_iter().filter(|each| allowed.contains(&each.1.dtype()));
        if let Some((_, format, _)) = offered.clone().find(|each| each.0 == code) {
            return Ok(format);
        }
        let names: Vec<_> = offered.map(|(code, _, name)| format!("{code} ({name})")).collect();
        let (last, others) = names.split_last().expect("some format is allowed");
        Err(invalid!("{name} must be {} or {last}, got {code}", others.join(", ")))
    }

    pub fn sparse_type(self) -> i64 {
        Self::SPARSE_TYPES.iter().find(|each| each.1 == self).map_or(-1, |each| each.0)
    }

    /// The format in which rows of this one are added.
    pub fn of_sums(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }

    /// Whether a row's values can only be stored once all of them are known.
    pub fn is_quantized(self) -> bool {
        self == Self::Int8
    }

    pub fn row_bytes(self, dim: usize) -> usize {
        dim * self.dtype().size() + if self == Self::Int8 { RANGE_BYTES } else { 0 }
    }

    /// Decodes the values of a row of `dim` from `column` on. `S` is the type of the format's sums.
    #[inline(always)]
    pub fn decode<S: Wide>(self, row: &[u8], dim: usize, column: usize, values: &mut [S]) {
        let size = self.dtype().size();
        let stored = &row[column * size..][..values.len() * size];
        match self {
            Self::Int8 => {
                ScaleAndBias::read(&row[dim..]).decode(stored, bytemuck::cast_slice_mut(values));
            }
            Self::F8 => {
                let values = bytemuck::cast_slice_mut(values).iter_mut();
                values.zip(stored).for_each(|(value, &byte)| *value = widen_e4m3(byte));
            }
            _ => S::widen(self.dtype(), stored, values),
        }
    }

    /// Decodes a whole row.
    #[inline(always)]
    pub fn load(self, row: &[u8], values: &mut [f32]) {
        self.decode(row, values.len(), 0, values);
    }
}

/// Its bits fit those of a float16, whose exponent has a bias that is larger by 8.
#[inline(always)]
fn widen_e4m3(byte: u8) -> f32 {
    let (sign, magnitude) = (u16::from(byte & 0x80), u16::from(byte & 0x7f));
    let scaled = f16::from_bits(sign << 8 | magnitude << 7).to_f32_const();
    if magnitude == 0x7f { f32::NAN } else { scaled * 256.0 }
}

impl ScaleAndBias {
    pub fn read(bytes: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(bytes)
    }

    #[inline(always)]
    pub fn decode(self, codes: &[u8], values: &mut [f32]) {
        for (value, &code) in values.iter_mut().zip(codes) {
            *value = f32::from(code).mul_add(self.scale, self.bias);
        }
    }
}

impl OutputMatrix {
    /// Takes a contiguous tensor, whose rows are its last dim.
    pub fn of(rows: &Tensor, format: Format) -> Self {
        Self { data: rows.as_ptr().cast_mut(), width: rows.sizes()[rows.rank() - 1] as u32, format }
    }

    pub fn in_place(rows: &InPlace, format: Format) -> Self {
        Self { data: rows.as_target(), ..Self::of(rows, format) }
    }
}
