//! The product of a batch of vectors with a batch of jagged matrices, for B segments and H heads:
//!
//! `sums[b * H + h, d] = Σ weights[b * H + h, l] * values[offsets[b] + l, h * D + d]`
//!
//! where `l` runs over the segment's first `weights.size(1)` rows. The forward pass computes
//! `sums`, and each gradient one of the other two tensors.

mod cpu;
#[allow(unsafe_code)]
pub mod cuda;
mod plan;

use super::shape;
use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{Device, Op, Tensor, op};

pub const WEIGHTED_SUMS: Op = op!(
    "_batched_dense_vec_jagged_2d_mul(Tensor v, Tensor a_values, Tensor a_offsets) -> Tensor",
    weighted_sums,
);

pub fn weighted_sums(weights: &Tensor, values: &Tensor, offsets: &Tensor) -> Result<Tensor> {
    check::operands([("v", weights), ("a_values", values)])?;
    let sizes = [shape::matrix("v", weights)?, shape::matrix("a_values", values)?];
    let matmul = Matmul::new(sizes, offsets, weights.device())?;
    let mut sums = Tensor::empty(&matmul.sums_sizes(), weights.dtype(), weights.device())?;
    match sums.device() {
        _ if sums.is_empty() => {}
        Device::Cpu => cpu::weighted_sums(&matmul, weights, values, &mut sums)?,
        Device::Cuda(gpu) => cuda::weighted_sums(gpu, &matmul, weights, values, &mut sums)?,
    }
    Ok(sums)
}

pub const DOT_PRODUCTS: Op = op!(
    "_batched_dense_vec_jagged_2d_mul_backward_v(Tensor grad_output, Tensor a_values, \
     Tensor a_offsets, SymInt[] v_shape) -> Tensor",
    dot_products,
);

/// The gradient for the weights.
pub fn dot_products(
    sums: &Tensor,
    values: &Tensor,
    offsets: &Tensor,
    weights_sizes: &[i64],
) -> Result<Tensor> {
    check::operands([("grad_output", sums), ("a_values", values)])?;
    let sizes = [shape::matrix_of("v", weights_sizes)?, shape::matrix("a_values", values)?];
    let matmul = Matmul::new(sizes, offsets, sums.device())?;
    check::sizes("grad_output", sums, &matmul.sums_sizes())?;
    if sums.is_empty() {
        return Tensor::zeros(&sizes[0], sums.dtype(), sums.device());
    }
    let mut weights = Tensor::empty(&sizes[0], sums.dtype(), sums.device())?;
    match weights.device() {
        _ if weights.is_empty() => {}
        Device::Cpu => cpu::dot_products(&matmul, sums, values, &mut weights)?,
        Device::Cuda(gpu) => cuda::dot_products(gpu, &matmul, sums, values, &mut weights)?,
    }
    Ok(weights)
}

pub const OUTER_PRODUCTS: Op = op!(
    "_batched_dense_vec_jagged_2d_mul_backward_a_values(Tensor grad_output, Tensor v, \
     Tensor a_offsets, SymInt[] a_values_shape) -> Tensor",
    outer_products,
);

/// The gradient for the values.
pub fn outer_products(
    sums: &Tensor,
    weights: &Tensor,
    offsets: &Tensor,
    values_sizes: &[i64],
) -> Result<Tensor> {
    check::operands([("grad_output", sums), ("v", weights)])?;
    let sizes = [shape::matrix("v", weights)?, shape::matrix_of("a_values", values_sizes)?];
    let matmul = Matmul::new(sizes, offsets, sums.device())?;
    check::sizes("grad_output", sums, &matmul.sums_sizes())?;
    let mut values = Tensor::empty(&sizes[1], sums.dtype(), sums.device())?;
    match values.device() {
        _ if values.is_empty() => {}
        Device::Cpu => cpu::outer_products(&matmul, sums, weights, &mut values)?,
        Device::Cuda(gpu) => cuda::outer_products(gpu, &matmul, sums, weights, &mut values)?,
    }
    Ok(values)
}

/// The sizes that the three tensors share.
pub struct Matmul<'a> {
    pub offsets: &'a Tensor,
    pub num_segments: usize,
    num_heads: usize,
    pub head_width: usize,
    pub max_length: usize,
    /// The rows of the values.
    pub num_rows: usize,
}

impl<'a> Matmul<'a> {
    /// Takes the sizes of the weights and of the values.
    fn new(sizes: [[usize; 2]; 2], offsets: &'a Tensor, device: Device) -> Result<Self> {
        let [[num_vectors, max_length], [num_rows, width]] = sizes;
        let num_segments = shape::level("a_offsets", offsets, num_rows, device)?;
        ensure!(
            num_segments == 0 || num_vectors.is_multiple_of(num_segments),
            "B, {num_segments} doesn't divide v.size(0), {num_vectors}"
        );
        let num_heads = num_vectors.checked_div(num_segments).unwrap_or(1);
        ensure!(
            width.is_multiple_of(num_heads),
            "H, {num_heads} doesn't divide a_values.size(1), {width}"
        );
        let head_width = width / num_heads.max(1);
        Ok(Self { offsets, num_segments, num_heads, head_width, max_length, num_rows })
    }

    /// A reduction has one head.
    pub fn without_weights(
        [values_name, offsets_name]: [&str; 2],
        values: &Tensor,
        offsets: &'a Tensor,
        max_length: usize,
    ) -> Result<Self> {
        let (head_width, num_rows) = (shape::values(values_name, values)?, values.sizes()[0]);
        let num_segments = shape::level(offsets_name, offsets, num_rows, values.device())?;
        let max_length = max_length.min(num_rows);
        Ok(Self { offsets, num_segments, num_heads: 1, head_width, max_length, num_rows })
    }

    /// The rows are `num_entries` entries, each of which picks a row of this width.
    pub fn of_entries(offsets: &'a Tensor, num_entries: usize, head_width: usize) -> Self {
        let (num_segments, num_rows) = (offsets.numel() - 1, num_entries);
        Self { offsets, num_segments, num_heads: 1, head_width, max_length: num_rows, num_rows }
    }

    /// Estimates the mean segment, since only the device may see the offsets.
    pub fn mean_length(&self) -> usize {
        (self.num_rows / self.num_segments).min(self.max_length)
    }

    pub fn sums_sizes(&self) -> [usize; 2] {
        [self.num_segments * self.num_heads, self.head_width]
    }
}
