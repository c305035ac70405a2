//! A matrix product for each segment. The gradients of either form are the two forms again.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::matmul::Matmul;
use super::shape;
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

struct Product<'a> {
    /// Those of the left factor, which is jagged.
    segments: Matmul<'a>,
    left: &'a Tensor,
    /// It is jagged too, or else it has a matrix for each segment.
    right: &'a Tensor,
    allows_tf32: bool,
}

pub const BY_DENSE: Op = op!(
    "_jagged_dense_bmm(Tensor x_values, Tensor y, Tensor x_offsets, SymInt max_L, bool allow_tf32) \
     -> Tensor",
    by_dense,
);

pub fn by_dense(
    left: &Tensor,
    right: &Tensor,
    offsets: &Tensor,
    max_length: i64,
    allows_tf32: bool,
) -> Result<Tensor> {
    let product = Product::new(left, ("y", right), offsets, max_length, allows_tf32)?;
    let Matmul { num_segments, num_rows, head_width, .. } = product.segments;
    let sizes = right.sizes();
    ensure!(
        sizes.len() == 3 && sizes[..2] == [num_segments, head_width],
        "y must have shape [{num_segments}, {head_width}, N], got {sizes:?}"
    );
    product.compute(&[num_rows, shape::row_width("y", sizes[2])?])
}

pub const BY_JAGGED: Op = op!(
    "_jagged_jagged_bmm(Tensor x_values, Tensor y_values, Tensor x_offsets, SymInt max_L, \
     bool allow_tf32) -> Tensor",
    by_jagged,
);

pub fn by_jagged(
    left: &Tensor,
    right: &Tensor,
    offsets: &Tensor,
    max_length: i64,
    allows_tf32: bool,
) -> Result<Tensor> {
    let product = Product::new(left, ("y_values", right), offsets, max_length, allows_tf32)?;
    let Matmul { num_segments, num_rows, head_width, .. } = product.segments;
    let [_, width] = shape::matrix("y_values", right)?;
    check::sizes("y_values", right, &[num_rows, width])?;
    product.compute(&[num_segments, head_width, width])
}

impl<'a> Product<'a> {
    fn new(
        left: &'a Tensor,
        (name, right): (&str, &'a Tensor),
        offsets: &'a Tensor,
        max_length: i64,
        allows_tf32: bool,
    ) -> Result<Self> {
        check::dtype("x_values", left, DType::FLOATS)?;
        check::operands([("x_values", left), (name, right)])?;
        check::rank("x_values", left, 2)?;
        let max_length = check::size("max_L", max_length)?;
        let segments =
            Matmul::without_weights(["x_values", "x_offsets"], left, offsets, max_length)?;
        Ok(Self { segments, left, right, allows_tf32 })
    }

    fn is_by_jagged(&self) -> bool {
        self.right.rank() == 2
    }

    fn compute(&self, sizes: &[usize]) -> Result<Tensor> {
        match self.left.device() {
            device if self.left.is_empty() || self.right.is_empty() || sizes.contains(&0) => {
                Tensor::zeros(sizes, self.left.dtype(), device)
            }
            Device::Cpu => cpu::multiply(self, sizes),
            Device::Cuda(gpu) => cuda::multiply(gpu, self, sizes),
        }
    }
}
