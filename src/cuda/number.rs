//! The twins of the types in `csrc/common/number.cuh`.

use crate::torch::DType;

/// A dtype, as its place in [`DType::NUMBERS`].
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Number(u8);

impl Number {
    pub fn of(dtype: DType) -> Self {
        let place = DType::NUMBERS.iter().position(|&number| number == dtype);
        Self(place.expect("the op has checked the dtype") as u8)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct VectorType {
    dtype: Number,
    width: u8,
}

impl VectorType {
    pub fn new(dtype: DType, width: usize) -> Self {
        Self { dtype: Number::of(dtype), width: width as u8 }
    }
}
