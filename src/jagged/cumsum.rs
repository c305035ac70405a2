//! Prefix sums that turn lengths into offsets. They keep their dtype, and wrap on overflow.
//!
//! As in FBGEMM, the CPU sums floats too.

use crate::common::check;
use crate::common::layout::Dim;
use crate::common::scan::{ONE_ROW, Scan};
use crate::error::{Result, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const INCLUSIVE: Op = op!("asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor", inclusive);

pub fn inclusive(input: &Tensor) -> Result<Tensor> {
    scan_flattened(input, 0)
}

pub const EXCLUSIVE: Op = op!("asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor", exclusive);

pub fn exclusive(input: &Tensor) -> Result<Tensor> {
    scan_flattened(input, 1)
}

pub const COMPLETE: Op = op!("asynchronous_complete_cumsum(Tensor t_in) -> Tensor", complete);

pub fn complete(input: &Tensor) -> Result<Tensor> {
    check_terms("t_in", input)?;
    let (rows, len) = match *input.sizes() {
        [len] => (ONE_ROW, len),
        [size, len] => (Dim { size, stride: input.strides()[0] }, len),
        ref sizes => return Err(invalid!("t_in must be 1-D or 2-D, got shape {sizes:?}")),
    };
    let sizes = &[rows.size, len + 1][2 - input.rank()..];
    let columns = Dim { size: len + 1, stride: input.strides()[input.rank() - 1] };
    Scan { input, rows, columns, shift: 1 }.run(sizes)
}

pub const BATCHED_COMPLETE: Op =
    op!("asynchronous_batched_complete_cumsum(Tensor values) -> Tensor", batched_complete);

pub fn batched_complete(values: &Tensor) -> Result<Tensor> {
    check_terms("values", values)?;
    check::rank("values", values, 2)?;
    complete(values)
}

/// Checks the lengths that divide `num_rows` rows, and returns offsets that can count those.
pub fn offsets_of(name: &str, lengths: &Tensor, num_rows: usize, on: Device) -> Result<Tensor> {
    let dtype = if i32::try_from(num_rows).is_ok() { lengths.dtype() } else { DType::I64 };
    offsets_as(dtype, name, lengths, num_rows, on)
}

pub fn offsets_as(
    dtype: DType,
    name: &str,
    lengths: &Tensor,
    num_rows: usize,
    on: Device,
) -> Result<Tensor> {
    check::indices(name, lengths, on)?;
    check::lengths(name, lengths, num_rows)?;
    if dtype == lengths.dtype() { complete(lengths) } else { complete(&lengths.copy_as(dtype)?) }
}

fn check_terms(name: &str, terms: &Tensor) -> Result<()> {
    let is_on_cpu = terms.device() == Device::Cpu;
    check::dtype(name, terms, if is_on_cpu { DType::NUMBERS } else { DType::INDICES })
}

fn scan_flattened(input: &Tensor, shift: usize) -> Result<Tensor> {
    check_terms("t_in", input)?;
    let (flat, columns) = input.flattened()?;
    Scan { input: &flat, rows: ONE_ROW, columns, shift }.run(input.sizes())
}
