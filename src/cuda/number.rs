//! Dtypes as the kernels take them.

use crate::torch::DType;

super::declarations!("common/number.cuh");

impl Number {
    /// Takes one of [`DType::NUMBERS`].
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::Float64,
            DType::F32 => Self::Float32,
            DType::F16 => Self::Float16,
            DType::BF16 => Self::BFloat16,
            DType::I32 => Self::Int32,
            DType::I64 => Self::Int64,
            _ => unreachable!("the op has checked the dtype"),
        }
    }
}

impl VectorType {
    pub fn new(dtype: DType, width: usize) -> Self {
        Self { dtype: Number::of(dtype), width: width as u8 }
    }
}
