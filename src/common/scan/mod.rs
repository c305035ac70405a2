//! Prefix sums, for every family. They keep their dtype, and wrap on overflow.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use crate::error::Result;
use crate::torch::{DType, Device, Dim, Tensor};

pub const ONE_ROW: Dim = Dim { size: 1, stride: 0 };

/// Turns 1-D lengths into offsets.
pub fn offsets(lengths: &Tensor) -> Result<Tensor> {
    let columns = Dim { size: lengths.numel() + 1, stride: lengths.strides()[0] };
    Scan { input: lengths, rows: ONE_ROW, columns, shift: 1 }.run(&[columns.size])
}

/// The inclusive sums of each input row with `shift` zeros in front. The sizes of `rows` and
/// `columns` are the output's, and their strides the input's.
pub struct Scan<'a> {
    pub input: &'a Tensor,
    pub rows: Dim,
    pub columns: Dim,
    pub shift: usize,
}

impl Scan<'_> {
    pub fn run(&self, sizes: &[usize]) -> Result<Tensor> {
        let dtype = self.input.dtype();
        // Floats are added in float64, and each sum is rounded once.
        let precision = if DType::INDICES.contains(&dtype) { dtype } else { DType::F64 };
        let mut output = Tensor::empty(sizes, precision, self.input.device())?;
        match output.device() {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::scan(self, &mut output)?,
            Device::Cuda(gpu) => cuda::scan(gpu, self, &mut output)?,
        }
        if precision == dtype { Ok(output) } else { output.copy_as(dtype) }
    }
}
