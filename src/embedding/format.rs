//! The ways in which a row's values can be stored.

use crate::common::check;
use crate::common::number::Wide;
use crate::error::{Result, invalid};
use crate::torch::{DType, InPlace, Tensor};

/// An INT8 row is one code for each column, and then its scale and its bias as float32.
pub const RANGE_BYTES: usize = 8;

/// The twin of the enum in `csrc/embedding/format.cuh`.
#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Format {
    #[default]
    F32,
    F16,
    BF16,
    F64,
    F8,
    Int8,
}

impl Format {
    const ALL: [Self; 6] = [Self::F32, Self::F16, Self::BF16, Self::F64, Self::F8, Self::Int8];
    /// In the same order.
    pub const DTYPES: &[DType] =
        &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::F8E4M3, DType::U8];
    /// Those that float32 is rounded to.
    pub const FLOATS: &[DType] = Self::DTYPES.split_at(3).0;
    /// Those of tables that can be written.
    pub const TRAINABLE: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::U8];

    pub fn dtype(self) -> DType {
        Self::DTYPES[self as usize]
    }

    /// Of a tensor that must have one of these dtypes.
    pub fn of(name: &str, tensor: &Tensor, allowed: &[DType]) -> Result<Self> {
        check::dtype(name, tensor, allowed)?;
        let format = Self::ALL.into_iter().find(|format| format.dtype() == tensor.dtype());
        Ok(format.expect("only the dtypes of formats are allowed"))
    }

    /// From FBGEMM's `SparseType`.
    pub fn of_output(code: i64) -> Result<Self> {
        match code {
            2 => Ok(Self::Int8),
            _ => Self::of_float_output(code).map_err(|_| {
                invalid!(
                    "output_dtype must be 0 (FP32), 1 (FP16), 2 (INT8) or 5 (BF16), got {code}"
                )
            }),
        }
    }

    pub fn of_float_output(code: i64) -> Result<Self> {
        match code {
            0 => Ok(Self::F32),
            1 => Ok(Self::F16),
            5 => Ok(Self::BF16),
            _ => Err(invalid!("output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), got {code}")),
        }
    }

    /// What rows of this format are added in.
    pub fn of_sums(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }

    /// A whole row, of one of the trainable formats.
    #[inline(always)]
    pub fn decode(self, row: &[u8], values: &mut [f32]) {
        match self {
            Self::Int8 => ScaleAndBias::read(&row[values.len()..]).decode(row, values),
            _ => f32::widen(self.dtype(), row, values),
        }
    }

    pub fn row_bytes(self, dim: usize) -> usize {
        dim * self.dtype().size() + if self == Self::Int8 { RANGE_BYTES } else { 0 }
    }
}

/// The twin of `Output` in `csrc/embedding/output.cuh`.
#[repr(C)]
pub struct DeviceFloats {
    data: *const u8,
    width: u32,
    format: Format,
}

impl DeviceFloats {
    /// Of a contiguous tensor, whose rows are its last dim.
    pub fn of(rows: &Tensor, format: Format) -> Self {
        Self { data: rows.as_ptr(), width: rows.sizes()[rows.rank() - 1] as u32, format }
    }

    pub fn in_place(rows: &InPlace, format: Format) -> Self {
        Self { data: rows.as_target(), ..Self::of(rows, format) }
    }
}

/// What turns the codes of an INT8 row into its values.
#[derive(Clone, Copy)]
pub struct ScaleAndBias(pub [f32; 2]);

impl ScaleAndBias {
    pub fn read(bytes: &[u8]) -> Self {
        Self(bytemuck::pod_read_unaligned(bytes))
    }

    #[inline(always)]
    pub fn decode(self, codes: &[u8], values: &mut [f32]) {
        let Self([scale, bias]) = self;
        for (value, &code) in values.iter_mut().zip(codes) {
            *value = f32::from(code).mul_add(scale, bias);
        }
    }
}
