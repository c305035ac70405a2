//! The hyper-parameters of one step, as the kernels read them.

use bytemuck::{Zeroable, pod_read_unaligned};

use crate::common::check;
use crate::cuda;
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("embedding/backward/step.cuh");

impl Step {
    pub const LEN: usize = size_of::<Self>() / size_of::<f32>();

    pub fn check(name: &str, tensor: &Tensor, on: Device) -> Result<()> {
        check::device(name, tensor, on)?;
        check::dtype(name, tensor, &[DType::F32])?;
        check::sizes(name, tensor, &[Self::LEN])?;
        check::contiguous(name, tensor)
    }

    /// Gives it the bias corrections of the step of this number. The first step has the number 1.
    pub fn numbered(self, number: f64) -> Self {
        let unbias = |beta: f32| (1.0 / (1.0 - f64::from(beta).powf(number))) as f32;
        Self { unbias1: unbias(self.beta1), unbias2: unbias(self.beta2), ..self }
    }

    /// Reads a checked CPU tensor. Without one, a step neither clips nor learns.
    pub fn read(tensor: Option<&Tensor>) -> Self {
        let idle = Self { max_gradient: f32::INFINITY, ..Self::zeroed() };
        tensor.map_or(idle, |tensor| pod_read_unaligned(tensor.bytes()))
    }
}
