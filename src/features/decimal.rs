//! Prints values in decimal: `[123, -45]` gives the bytes `123-45` and the offsets `[0, 3, 6]`.
//!
//! The strings are measured first, and printed once their bytes have been allocated.

use std::slice;

use super::columns::{InputColumns, check_vectors};
use super::cpu::{self, HostColumn};
use super::cuda;
use crate::error::Result;
use crate::torch::{DType, Device, Op, Tensor, op, parallel};

pub const TO_STRING: Op =
    op!("fused_int64_to_string_int8(Tensor[] inputs) -> (Tensor[], Tensor[])", to_string);
pub const TO_STRING_TRACED: Op =
    op!("_fused_int64_to_string_int8(Tensor[] inputs) -> (Tensor[], Tensor[])", to_string);

/// Returns the bytes and the offsets. On a GPU, this waits for the stream once.
pub fn to_string(inputs: &[Tensor]) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    check_vectors(inputs, &[DType::I64], "int64")?;
    let columns =
        InputColumns::listed("inputs", inputs, &[DType::I64])?.expect("there is an input");
    let allocate =
        |sizes: &[usize], dtype| columns.allocate(sizes.iter().map(slice::from_ref), dtype);
    let num_offsets: Vec<usize> = columns.sizes().map(|size| size + 1).collect();
    let mut offsets = allocate(&num_offsets, DType::I64)?;
    let num_bytes = match columns.device {
        Device::Cpu => measure_on_cpu(&columns.on_host()?, &mut offsets)?,
        Device::Cuda(gpu) => cuda::measure_decimals(gpu, &columns, &mut offsets)?,
    };
    let mut bytes = allocate(&num_bytes, DType::I8)?;
    match columns.device {
        Device::Cpu => print_on_cpu(&columns.on_host()?, &offsets, &mut bytes),
        Device::Cuda(gpu) => cuda::print_decimals(gpu, &columns, &mut offsets, &mut bytes)?,
    }
    Ok((bytes, offsets))
}

/// Writes all offsets, and returns each column's number of bytes.
fn measure_on_cpu(columns: &[HostColumn], offsets: &mut [Tensor]) -> Result<Vec<usize>> {
    let lengths_before = columns.iter().map(|column| {
        let value_at = column.values::<i64>();
        let length_before = move |position: usize| {
            position.checked_sub(1).map_or(0, |previous| length_of(value_at(previous)))
        };
        (column.size + 1, length_before)
    });
    cpu::fill(offsets, lengths_before)?;
    let accumulate = |offsets: &mut Tensor| {
        let total = offsets.elements_mut::<i64>().iter_mut().fold(0, |total, offset| {
            *offset += total;
            *offset
        });
        total as usize
    };
    Ok(offsets.iter_mut().map(accumulate).collect())
}

fn length_of(value: i64) -> i64 {
    i64::from((value.unsigned_abs() | 1).ilog10() + 1) + i64::from(value < 0)
}

fn print_on_cpu(columns: &[HostColumn], offsets: &[Tensor], bytes: &mut [Tensor]) {
    let num_values = columns.iter().map(|column| column.size).sum();
    let task_len = parallel::task_len(num_values, cpu::ITEM_BYTES);
    let mut tasks = Vec::new();
    for ((column, offsets), bytes) in columns.iter().zip(offsets).zip(bytes) {
        let (offsets, mut rest) = (offsets.elements::<i64>(), bytes.bytes_mut());
        for first in (0..column.size).step_by(task_len) {
            let end = column.size.min(first + task_len);
            let text = rest.split_off_mut(..(offsets[end] - offsets[first]) as usize);
            tasks.push((column.values::<i64>(), first..end, text.expect("it has been measured")));
        }
    }
    parallel::for_each(tasks.into_iter(), |(value_at, positions, mut text)| {
        let mut buffer = itoa::Buffer::new();
        for position in positions {
            let string = buffer.format(value_at(position)).as_bytes();
            text.split_off_mut(..string.len())
                .expect("it has been measured")
                .copy_from_slice(string);
        }
    });
}
