//! A thread takes whole rows if they are short. Long rows of integers are cut into chunks.

use std::ops::Add;

use super::Scan;
use crate::error::Result;
use crate::torch::{DType, Element, Tensor, parallel};

pub fn scan(scan: &Scan, output: &mut Tensor) -> Result<()> {
    let input = scan.input.contiguous_as(output.dtype())?;
    match output.dtype() {
        DType::I32 => scan_rows(scan, input.elements(), output.elements_mut(), i32::wrapping_add),
        DType::F64 => scan_rows(scan, input.elements(), output.elements_mut(), f64::add),
        _ => scan_rows(scan, input.elements(), output.elements_mut(), i64::wrapping_add),
    }
    Ok(())
}

fn scan_rows<T: Element>(
    scan: &Scan,
    input: &[T],
    output: &mut [T],
    add: impl Fn(T, T) -> T + Copy + Sync,
) {
    let (width, input_width) = (scan.columns.size, input.len() / scan.rows.size);
    let task_len = parallel::task_len(output.len(), size_of::<T>());
    let task_rows = (task_len / width).max(1);
    // A sum of floats depends on its order, which must not depend on the number of threads.
    let chunk_len = if T::DTYPE == DType::F64 { usize::MAX } else { task_len };
    parallel::for_each(output.chunks_mut(task_rows * width).enumerate(), |(task, rows)| {
        for (row, sums) in (task * task_rows..).zip(rows.chunks_mut(width)) {
            let (zeros, sums) = sums.split_at_mut(scan.shift);
            zeros.fill(T::zeroed());
            scan_row(&input[row * input_width..][..sums.len()], sums, chunk_len, add);
        }
    });
}

/// Several threads scan a row of more than `task_len` terms, after totalling its chunks.
fn scan_row<T: Element>(
    terms: &[T],
    sums: &mut [T],
    task_len: usize,
    add: impl Fn(T, T) -> T + Copy + Sync,
) {
    let total_of = |terms: &[T]| terms.iter().copied().fold(T::zeroed(), add);
    let fill = |mut sum: T, terms: &[T], sums: &mut [T]| {
        for (&term, slot) in terms.iter().zip(sums) {
            sum = add(sum, term);
            *slot = sum;
        }
    };
    if terms.len() <= task_len {
        return fill(T::zeroed(), terms, sums);
    }
    let chunks = terms.chunks(task_len);
    let mut totals = vec![T::zeroed(); chunks.len() - 1];
    parallel::for_each(chunks.clone().zip(&mut totals), |(terms, total)| *total = total_of(terms));
    let tasks = chunks.zip(sums.chunks_mut(task_len)).enumerate();
    parallel::for_each(tasks, |(i, (terms, sums))| fill(total_of(&totals[..i]), terms, sums));
}
