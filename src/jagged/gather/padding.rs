//! What a gather writes where it has no row.

use bytemuck::bytes_of;
use half::{bf16, f16};

use crate::common::layout::MAX_ACCESS_BYTES;
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

/// A padding element, repeated to the width of the widest access, so that a copy needs no dtype.
#[derive(Clone, Copy)]
pub struct Padding(pub(super) [u8; MAX_ACCESS_BYTES]);

impl Padding {
    pub const ZERO: Self = Self([0; MAX_ACCESS_BYTES]);

    /// Integers round toward zero, and 16-bit floats round through float32, as in FBGEMM.
    pub fn new(value: f64, dtype: DType) -> Result<Self> {
        Ok(match dtype {
            _ if value.to_bits() == 0 => Self::ZERO,
            DType::F32 => Self::repeat(bytes_of(&(value as f32))),
            DType::F16 => Self::repeat(bytes_of(&f16::from_f32(value as f32))),
            DType::BF16 => Self::repeat(bytes_of(&bf16::from_f32(value as f32))),
            DType::I32 => Self::repeat(bytes_of(&(value as i32))),
            DType::I64 => Self::repeat(bytes_of(&(value as i64))),
            _ => Self::converted(value, dtype)?,
        })
    }

    /// It is exact for int64, where a double would lose the low bits of an id.
    pub fn integer(value: i64, dtype: DType) -> Result<Self> {
        match dtype {
            DType::I64 | DType::U64 => Ok(Self::repeat(bytes_of(&value))),
            _ => Self::new(value as f64, dtype),
        }
    }

    /// Lets PyTorch convert the value, which works for every dtype but takes a few microseconds.
    fn converted(value: f64, dtype: DType) -> Result<Self> {
        let mut double = Tensor::empty(&[1], DType::F64, Device::Cpu)?;
        double.elements_mut()[0] = value;
        Ok(Self::repeat(double.copy_as(dtype)?.bytes()))
    }

    fn repeat(element: &[u8]) -> Self {
        Self(std::array::from_fn(|index| element[index % element.len()]))
    }

    /// Fills `target`, which must begin at the start of an element.
    pub fn fill(&self, target: &mut [u8]) {
        if self.0 == Self::ZERO.0 {
            return target.fill(0);
        }
        let (whole, rest) = target.as_chunks_mut();
        whole.fill(self.0);
        rest.copy_from_slice(&self.0[..rest.len()]);
    }
}
