use std::ops::Range;

use super::Scan;
use crate::torch::{DType, Element, Tensor, parallel};

pub fn scan(scan: &Scan, output: &mut Tensor) {
    // Sums wrap in 64 bits, of which an int32 keeps the low half.
    match output.dtype() {
        DType::I32 => scan_as(scan, output.elements_mut(), |sum| sum as i32),
        _ => scan_as(scan, output.elements_mut(), |sum| sum),
    }
}

fn scan_as<T>(scan: &Scan, output: &mut [T], narrow: impl Fn(i64) -> T + Sync)
where
    T: Element + Into<i64>,
{
    let input = scan.input.elements::<T>();
    let terms = |row: usize, columns: Range<usize>| {
        columns.map(move |column| match column.checked_sub(scan.shift) {
            Some(column) => input[row * scan.rows.stride + column * scan.columns.stride].into(),
            None => 0,
        })
    };
    let fill = |row: usize, first_column: usize, mut sum: i64, sums: &mut [T]| {
        for (term, slot) in terms(row, first_column..first_column + sums.len()).zip(sums) {
            sum = sum.wrapping_add(term);
            *slot = narrow(sum);
        }
    };

    let width = scan.columns.size;
    let task_len = parallel::task_len(output.len(), size_of::<T>());
    if width <= task_len {
        let task_rows = task_len / width;
        return parallel::for_each(output.chunks_mut(task_rows * width).enumerate(), |(task, rows)| {
            for (row, sums) in (task * task_rows..).zip(rows.chunks_mut(width)) {
                fill(row, 0, 0, sums);
            }
        });
    }
    // Threads share a long row by totalling its pieces first.
    for (row, sums) in output.chunks_mut(width).enumerate() {
        let mut totals = vec![0; width.div_ceil(task_len) - 1];
        parallel::for_each(totals.iter_mut().enumerate(), |(piece, total)| {
            *total = terms(row, piece * task_len..(piece + 1) * task_len).fold(0, i64::wrapping_add);
        });
        parallel::for_each(sums.chunks_mut(task_len).enumerate(), |(piece, sums)| {
            let before = totals[..piece].iter().copied().fold(0, i64::wrapping_add);
            fill(row, piece * task_len, before, sums);
        });
    }
}
