//! Reduces each column of each segment, and computes a softmax from such reductions.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::matmul::Matmul;
use super::shape;
use crate::common::check;
use crate::error::{Result, invalid};
use crate::torch::{DType, Device, Op, Str, Tensor, op};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Sum,
    Mean,
    Max,
}

pub const REDUCE: Op =
    op!("_jagged_reduce(Tensor values, Tensor offsets, str mode) -> Tensor", reduce_by_name);

pub fn reduce_by_name(values: &Tensor, offsets: &Tensor, mode: &Str) -> Result<Tensor> {
    let mode = match mode.as_bytes() {
        b"sum" => Mode::Sum,
        b"mean" => Mode::Mean,
        b"max" => Mode::Max,
        other => {
            let other = String::from_utf8_lossy(other);
            return Err(invalid!(r#"mode must be "sum", "mean" or "max", got {other:?}"#));
        }
    };
    reduce(values, offsets, mode)
}

pub fn sum(values: &Tensor, offsets: &Tensor) -> Result<Tensor> {
    reduce(values, offsets, Mode::Sum)
}

fn reduce(values: &Tensor, offsets: &Tensor, mode: Mode) -> Result<Tensor> {
    check::dtype(
        "values",
        values,
        if mode == Mode::Mean { DType::FLOATS } else { DType::NUMBERS },
    )?;
    let segments = Matmul::without_weights(["values", "offsets"], values, offsets, usize::MAX)?;
    let sizes = segments.sums_sizes();
    let mut results = Tensor::empty(&sizes[..values.rank()], values.dtype(), values.device())?;
    let matrix = values.expanded(&[segments.num_rows, segments.head_width])?;
    match results.device() {
        _ if results.is_empty() => {}
        Device::Cpu => cpu::reduce(&segments, &matrix, mode, &mut results)?,
        Device::Cuda(gpu) => cuda::reduce(gpu, &segments, &matrix, mode, &mut results)?,
    }
    Ok(results)
}

pub const SOFTMAX: Op =
    op!("_jagged_softmax(Tensor values, Tensor x_offsets, SymInt max_L) -> Tensor", softmax);

pub fn softmax(values: &Tensor, offsets: &Tensor, max_length: i64) -> Result<Tensor> {
    softmax_or_gradient("values", values, None, offsets, max_length)
}

pub const SOFTMAX_GRADIENT: Op = op!(
    "_jagged_softmax_backward(Tensor grad_output, Tensor output, Tensor x_offsets, SymInt max_L) \
     -> Tensor",
    softmax_gradient,
);

pub fn softmax_gradient(
    grad: &Tensor,
    output: &Tensor,
    offsets: &Tensor,
    max_length: i64,
) -> Result<Tensor> {
    check::operands([("grad_output", grad), ("output", output)])?;
    check::sizes("grad_output", grad, output.sizes())?;
    softmax_or_gradient("output", output, Some(grad), offsets, max_length)
}

fn softmax_or_gradient(
    name: &str,
    values: &Tensor,
    grad: Option<&Tensor>,
    offsets: &Tensor,
    max_length: i64,
) -> Result<Tensor> {
    check::dtype(name, values, DType::FLOATS)?;
    let max_length = check::size("max_L", max_length)?;
    let segments = Matmul::without_weights([name, "x_offsets"], values, offsets, max_length)?;
    if values.is_empty() || segments.num_segments == 0 {
        return Tensor::zeros(values.sizes(), values.dtype(), values.device());
    }
    let sizes = [segments.num_rows, shape::values(name, values)?];
    let mut output = Tensor::empty(values.sizes(), values.dtype(), values.device())?;
    let (values, grad) =
        (values.expanded(&sizes)?, grad.map(|it| it.expanded(&sizes)).transpose()?);
    match output.device() {
        Device::Cpu => cpu::softmax(&segments, &values, grad.as_deref(), &mut output)?,
        Device::Cuda(gpu) => cuda::softmax(gpu, &segments, &values, grad.as_deref(), &mut output)?,
    }
    Ok(output)
}
