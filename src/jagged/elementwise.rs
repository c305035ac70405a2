//! Adds and multiplies, fused into the copies between jagged and dense.
//!
//! `pad` is the dense form of jagged values, and `take` the rows of a dense tensor, with zeros in
//! dropped ones. FBGEMM's ops with a jagged output ask for one dtype, and the others mix them.

use super::gather::{Arithmetic, Gather, Operation, Padding};
use super::shape;
use crate::common::check;
use crate::common::number::promoted;
use crate::error::Result;
use crate::torch::{DType, Op, Tensor, op};

pub const ADD_TO_DENSE: Op = op!(
    "_jagged_dense_elementwise_add(Tensor x_values, Tensor y, Tensor[] x_offsets) -> Tensor",
    add_to_dense,
);

/// Computes `pad(x) + y`, which promotes and broadcasts as PyTorch's add does.
pub fn add_to_dense(x: &Tensor, y: &Tensor, offsets: &[Tensor]) -> Result<Tensor> {
    let precision = precision_of([("x_values", x), ("y", y)])?;
    let batch_size = shape::levels("x_offsets", offsets, x.device())?;
    let width = shape::values("x_values", x)?;
    let [dense_batch_size, dense_width] = shape::dense("y", y.sizes(), offsets.len())?;
    if batch_size != 1 && dense_batch_size != 1 {
        shape::same_batch_size(dense_batch_size, batch_size)?;
    }
    if width != 1 && dense_width != 1 {
        shape::same_width(dense_width, width)?;
    }
    shape::contents("x_offsets", offsets, Some(x))?;

    let width = if width == 1 { dense_width } else { width };
    let mut sizes = [&[batch_size], &y.sizes()[1..y.rank() - 1], &[width]].concat();
    let x = x.expanded(&[x.sizes()[0], width])?;
    let pad = Gather::pad(&x, offsets, &sizes, Padding::ZERO);
    let sum = Arithmetic::new(Operation::Add, precision, precision);
    if batch_size == 1 && dense_batch_size != 1 {
        let only_sample = pad.copy()?;
        sizes[0] = dense_batch_size;
        return Gather::combine_in_order(
            &*only_sample.expanded(&sizes)?,
            &*y.expanded(&sizes)?,
            sum,
        );
    }
    pad.combine(&*y.expanded(&sizes)?, sum)
}

pub const ADD: Op = op!(
    "_jagged_dense_elementwise_add_jagged_output(Tensor x_values, Tensor y, Tensor[] x_offsets) \
     -> Tensor",
    add,
);

/// Computes `x + take(y)`.
pub fn add(x: &Tensor, y: &Tensor, offsets: &[Tensor]) -> Result<Tensor> {
    take_like(x, ("y", y), offsets)?.combine(x, Arithmetic::all_in(x.dtype(), Operation::Add))
}

pub const MULTIPLY: Op = op!(
    "_jagged_dense_elementwise_mul(Tensor x_values, Tensor y, Tensor[] x_offsets) -> Tensor",
    multiply,
);

/// Computes `x * take(y)`.
pub fn multiply(x: &Tensor, y: &Tensor, offsets: &[Tensor]) -> Result<Tensor> {
    take_like(x, ("y", y), offsets)?.combine(x, Arithmetic::all_in(x.dtype(), Operation::Multiply))
}

pub const ADD_BOTH: Op = op!(
    "_jagged_dense_dense_elementwise_add_jagged_output(Tensor x_values, Tensor y_0, Tensor y_1, \
     Tensor[] x_offsets) -> Tensor",
    add_both,
);

/// Computes `(x + take(y_0)) + take(y_1)`. With bfloat16, `y_1` may be float32, and is rounded
/// first.
pub fn add_both(x: &Tensor, y_0: &Tensor, y_1: &Tensor, offsets: &[Tensor]) -> Result<Tensor> {
    let first = take_like(x, ("y_0", y_0), offsets)?;
    check::device("y_1", y_1, x.device())?;
    if (x.dtype(), y_1.dtype()) != (DType::BF16, DType::F32) {
        check::dtype("y_1", y_1, &[x.dtype()])?;
    }
    check::sizes("y_1", y_1, y_0.sizes())?;

    if y_1.dtype() == x.dtype() {
        return first.combine_with_second(Some(x), y_1, Operation::Add);
    }
    let sum = Arithmetic::all_in(x.dtype(), Operation::Add);
    Gather::take(y_1, offsets, x.sizes()).combine(&first.combine(x, sum)?, sum)
}

pub const PADDED_PRODUCT: Op = op!(
    "_jagged_dense_elementwise_mul_backward(Tensor grad_output, Tensor x_values, \
     Tensor[] x_offsets, SymInt[] y_shape) -> Tensor",
    padded_product,
);

/// Computes `pad(grad * x)`, which is the gradient of [`multiply`] for `y`.
pub fn padded_product(
    grad: &Tensor,
    x: &Tensor,
    offsets: &[Tensor],
    y_shape: &[i64],
) -> Result<Tensor> {
    check::operands([("grad_output", grad), ("x_values", x)])?;
    check::sizes("grad_output", grad, x.sizes())?;
    let sizes = check::shape("y_shape", y_shape)?;
    check_fit(("x_values", x), ("y", &sizes), ("x_offsets", offsets))?;
    let pad = Gather::pad(grad, offsets, &sizes, Padding::ZERO);
    pad.combine_with_second(None, x, Operation::Multiply)
}

pub const TO_DENSE_WITH: Op = op!(
    "_jagged_to_dense_elementwise(Tensor jagged_values, Tensor operation_dense, \
     Tensor[] jagged_offsets, SymInt[] jagged_max_lengths, float padding_value, bool multiply) \
     -> Tensor",
    to_dense_with,
);

/// Computes `pad(values, padding_value)` plus or times `dense`, in the dtype of `values`.
pub fn to_dense_with(
    values: &Tensor,
    dense: &Tensor,
    offsets: &[Tensor],
    max_lengths: &[i64],
    padding_value: f64,
    multiply: bool,
) -> Result<Tensor> {
    let precision = precision_of([("jagged_values", values), ("operation_dense", dense)])?;
    let names = ["jagged_values", "jagged_offsets", "jagged_max_lengths"];
    let sizes = shape::padded(names, values, offsets, max_lengths)?;
    check::sizes("operation_dense", dense, &sizes)?;
    Gather::pad(values, offsets, &sizes, Padding::new(padding_value, values.dtype())?)
        .combine(dense, Arithmetic::new(operation(multiply), precision, values.dtype()))
}

pub const TO_JAGGED_WITH: Op = op!(
    "_dense_to_jagged_elementwise(Tensor dense, Tensor jagged_values, Tensor[] jagged_offsets, \
     bool multiply) -> Tensor",
    to_jagged_with,
);

/// Computes `take(dense)` plus or times `values`, in the dtype of `dense`.
pub fn to_jagged_with(
    dense: &Tensor,
    values: &Tensor,
    offsets: &[Tensor],
    multiply: bool,
) -> Result<Tensor> {
    let precision = precision_of([("dense", dense), ("jagged_values", values)])?;
    check_fit(("jagged_values", values), ("dense", dense.sizes()), ("jagged_offsets", offsets))?;
    Gather::take(dense, offsets, values.sizes())
        .combine(values, Arithmetic::new(operation(multiply), precision, dense.dtype()))
}

pub const COMBINE_VALUES: Op =
    op!("_jagged_jagged_elementwise(Tensor x, Tensor y, bool multiply) -> Tensor", combine_values);

/// Computes `x` plus or times `y`, in the dtype of `x`.
pub fn combine_values(x: &Tensor, y: &Tensor, multiply: bool) -> Result<Tensor> {
    let precision = precision_of([("x", x), ("y", y)])?;
    check::sizes("y", y, x.sizes())?;
    Gather::combine_in_order(x, y, Arithmetic::new(operation(multiply), precision, x.dtype()))
}

fn operation(multiply: bool) -> Operation {
    if multiply { Operation::Multiply } else { Operation::Add }
}

/// Checks the operands, and returns the dtype that they are promoted to.
fn precision_of(operands: [(&str, &Tensor); 2]) -> Result<DType> {
    check::mixed_operands(operands)?;
    Ok(promoted(operands[0].1.dtype(), operands[1].1.dtype()))
}

/// Checks that the dense sizes are those of a dense form of the values.
fn check_fit(
    (values_name, values): (&str, &Tensor),
    (dense_name, dense_sizes): (&str, &[usize]),
    (offsets_name, offsets): (&str, &[Tensor]),
) -> Result<()> {
    let batch_size = shape::levels(offsets_name, offsets, values.device())?;
    let [dense_batch_size, dense_width] = shape::dense(dense_name, dense_sizes, offsets.len())?;
    shape::same_batch_size(dense_batch_size, batch_size)?;
    shape::same_width(dense_width, shape::values(values_name, values)?)?;
    shape::contents(offsets_name, offsets, Some(values))
}

/// Returns `take(y)`, with the shape and the dtype of `x`.
fn take_like<'a>(
    x: &'a Tensor,
    (name, y): (&str, &'a Tensor),
    offsets: &'a [Tensor],
) -> Result<Gather<'a>> {
    check::operands([("x_values", x), (name, y)])?;
    check_fit(("x_values", x), (name, y.sizes()), ("x_offsets", offsets))?;
    Ok(Gather::take(y, offsets, x.sizes()))
}
