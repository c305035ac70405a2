//! Exact copies between jagged `values [R, D]` and dense `[B, L1, .., Ln, D]`.

use std::slice;

use super::gather::{Gather, Padding};
use super::shape;
use crate::common::check;
use crate::error::Result;
use crate::torch::{Op, Tensor, op};

pub const TO_DENSE: Op = op!(
    "_jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, \
     float padding_value=0) -> Tensor",
    to_dense,
);

pub fn to_dense(
    values: &Tensor,
    offsets: &[Tensor],
    max_lengths: &[i64],
    padding_value: f64,
) -> Result<Tensor> {
    let sizes = shape::padded(["values", "offsets", "max_lengths"], values, offsets, max_lengths)?;
    Gather::pad(values, offsets, &sizes, Padding::new(padding_value, values.dtype())?).copy()
}

/// Python's side of the dispatcher drops an argument that equals its default, so [`TO_DENSE`] would
/// pad with 0.0 for -0.0. This op has no default.
pub const TO_DENSE_WITHOUT_DEFAULT: Op = op!(
    "_jagged_to_padded_dense__no_default(Tensor values, Tensor[] offsets, SymInt[] max_lengths, \
     float padding_value) -> Tensor",
    to_dense,
);

pub const MATRIX_TO_DENSE: Op = op!(
    "_jagged_2d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor",
    matrix_to_dense,
);

/// Like FBGEMM, it takes 1-D values too.
pub fn matrix_to_dense(values: &Tensor, offsets: &Tensor, max_length: i64) -> Result<Tensor> {
    shape::values("values", values)?;
    pad_one_level(values, offsets, max_length, Padding::ZERO)
}

pub const VECTOR_TO_DENSE: Op = op!(
    "_jagged_1d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length, \
     int padding_value) -> Tensor",
    vector_to_dense,
);

pub fn vector_to_dense(
    values: &Tensor,
    offsets: &Tensor,
    max_length: i64,
    padding_value: i64,
) -> Result<Tensor> {
    check::rank("values", values, 1)?;
    pad_one_level(values, offsets, max_length, Padding::integer(padding_value, values.dtype())?)
}

fn pad_one_level(
    values: &Tensor,
    offsets: &Tensor,
    max_length: i64,
    padding: Padding,
) -> Result<Tensor> {
    let batch_size = shape::level("offsets", offsets, values.sizes()[0], values.device())?;
    let max_length = check::size("max_sequence_length", max_length)?;
    let sizes = [&[batch_size, max_length], &values.sizes()[1..]].concat();
    Gather::pad(values, slice::from_ref(offsets), &sizes, padding).copy()
}

pub const TO_JAGGED: Op =
    op!("_dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L) -> Tensor", to_jagged);

pub fn to_jagged(dense: &Tensor, offsets: &[Tensor], num_rows: Option<i64>) -> Result<Tensor> {
    let batch_size = shape::levels("x_offsets", offsets, dense.device())?;
    let [dense_batch_size, width] = shape::dense("dense", dense.sizes(), offsets.len())?;
    shape::same_batch_size(dense_batch_size, batch_size)?;
    shape::contents("x_offsets", offsets, None)?;
    let num_rows = match num_rows {
        Some(num_rows) => check::size("total_L", num_rows)?,
        None => check::size("the last offset", offsets[offsets.len() - 1].last_index()?)?,
    };
    Gather::take(dense, offsets, &[num_rows, width]).copy()
}
