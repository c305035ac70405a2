//! Each thread takes some rows of the tensor that is being computed, and works in blocks of
//! columns. If the values have a single column, it works down that column instead.

use std::ops::Range;

use multiversion::multiversion;

use super::Matmul;
use crate::common::by_position::fill_by_position;
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::common::offsets::{SegmentPosition, clamped};
use crate::error::Result;
use crate::jagged::rows::{HostMatrix, RowLayout};
use crate::torch::{DType, Tensor, parallel};

pub fn weighted_sums(
    matmul: &Matmul,
    weights: &Tensor,
    values: &Tensor,
    sums: &mut Tensor,
) -> Result<()> {
    with_factors(matmul, [weights, values], |factors| {
        for_each_chunk(matmul, sums, |first, rows| {
            with_wide!(factors.dtype, add_rows(factors, first, rows));
        });
    })
}

pub fn dot_products(
    matmul: &Matmul,
    sums: &Tensor,
    values: &Tensor,
    weights: &mut Tensor,
) -> Result<()> {
    with_factors(matmul, [sums, values], |factors| {
        for_each_chunk(matmul, weights, |first, rows| {
            with_wide!(factors.dtype, multiply_rows(factors, first, rows));
        });
    })
}

pub fn outer_products(
    matmul: &Matmul,
    sums: &Tensor,
    weights: &Tensor,
    values: &mut Tensor,
) -> Result<()> {
    with_factors(matmul, [sums, weights], |factors| {
        with_wide!(factors.dtype, scale_sums(factors, values));
    })
}

/// The two tensors that are given.
struct Factors<'a> {
    matmul: &'a Matmul<'a>,
    offsets: &'a [i64],
    matrices: [HostMatrix<'a>; 2],
    dtype: DType,
}

impl Factors<'_> {
    /// The rows and the first column of the values that belong to a row of weights or sums.
    fn head(&self, row: usize) -> (Range<usize>, usize) {
        let &Matmul { num_heads, head_width, max_length, num_rows, .. } = self.matmul;
        let segment = row / num_heads;
        let Range { start, end } =
            clamped(self.offsets[segment], self.offsets[segment + 1], num_rows);
        (start..end.min(start + max_length), row % num_heads * head_width)
    }
}

fn with_factors(matmul: &Matmul, tensors: [&Tensor; 2], work: impl FnOnce(&Factors)) -> Result<()> {
    let [left, right] = tensors.map(|tensor| tensor.copy_unless(RowLayout::of(tensor).is_dense()));
    let (left, right, offsets) = (left?, right?, matmul.offsets.indices()?);
    let matrices = [HostMatrix::of(&left), HostMatrix::of(&right)];
    work(&Factors { matmul, offsets: &offsets, matrices, dtype: left.dtype() });
    Ok(())
}

/// Divides the rows of weights or sums among threads. `work` gets the index of its first row.
fn for_each_chunk(matmul: &Matmul, output: &mut Tensor, work: impl Fn(usize, &mut [u8]) + Sync) {
    let (num_rows, element_bytes) = (output.sizes()[0], output.dtype().size());
    let row_bytes = output.sizes()[1] * element_bytes;
    let bytes_read = matmul.mean_length().saturating_mul(matmul.head_width * element_bytes);
    let task_rows = parallel::task_len(num_rows, row_bytes.saturating_add(bytes_read));
    let tasks = output.bytes_mut().chunks_mut(task_rows * row_bytes).enumerate();
    parallel::for_each(tasks, |(task, rows)| work(task * task_rows, rows));
}

fn shifted(columns: &Range<usize>, by: usize) -> Range<usize> {
    columns.start + by..columns.end + by
}

/// Cuts `0..len` into blocks.
fn block_ranges(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(BLOCK_LEN).map(move |start| start..len.min(start + BLOCK_LEN))
}

#[multiversion(targets("x86_64+avx2"))]
fn add_rows<W: Wide>(factors: &Factors<'_>, first: usize, output: &mut [u8]) {
    let (dtype, [weights, values]) = (factors.dtype, factors.matrices);
    let [mut sums, mut weights_buffer, mut buffer] = [[W::zeroed(); BLOCK_LEN]; 3];
    for (row, output) in (first..).zip(output.chunks_mut(factors.matmul.head_width * dtype.size()))
    {
        let (rows, first_column) = factors.head(row);
        for (columns, block) in blocks(output, dtype) {
            let sums = &mut sums[..columns.len()];
            sums.fill(W::zeroed());
            for positions in block_ranges(rows.len()) {
                let weights = weights.part(row, positions.clone(), &mut weights_buffer);
                if factors.matmul.head_width == 1 && values.is_column() {
                    let down = shifted(&positions, first_column);
                    let terms = values.part(rows.start, down, &mut buffer);
                    sums[0] = sums[0].plus(dot_product(weights, terms));
                    continue;
                }
                for (row, &weight) in shifted(&positions, rows.start).zip(weights) {
                    let terms = values.part(row, shifted(&columns, first_column), &mut buffer);
                    for (sum, &term) in sums.iter_mut().zip(terms) {
                        *sum = sum.plus(weight.times(term));
                    }
                }
            }
            W::narrow(sums, dtype, block);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn multiply_rows<W: Wide>(factors: &Factors<'_>, first: usize, output: &mut [u8]) {
    let (dtype, [sums, values]) = (factors.dtype, factors.matrices);
    let [mut dots, mut sums_buffer, mut buffer] = [[W::zeroed(); BLOCK_LEN]; 3];
    for (row, output) in (first..).zip(output.chunks_mut(factors.matmul.max_length * dtype.size()))
    {
        let (rows, first_column) = factors.head(row);
        for (positions, block) in blocks(output, dtype) {
            let dots = &mut dots[..positions.len()];
            dots.fill(W::zeroed());
            for columns in block_ranges(factors.matmul.head_width) {
                let left = sums.part(row, columns.clone(), &mut sums_buffer);
                if factors.matmul.head_width == 1 && values.is_column() {
                    let down = positions.start..positions.end.min(rows.len());
                    if !down.is_empty() {
                        let rights =
                            values.part(rows.start, shifted(&down, first_column), &mut buffer);
                        scale(rights, left[0], dots);
                    }
                    continue;
                }
                for (dot, row) in dots.iter_mut().zip(rows.start + positions.start..rows.end) {
                    let right = values.part(row, shifted(&columns, first_column), &mut buffer);
                    *dot = dot.plus(dot_product(left, right));
                }
            }
            W::narrow(dots, dtype, block);
        }
    }
}

#[inline(always)]
fn scale<W: Wide>(terms: &[W], factor: W, products: &mut [W]) {
    products.iter_mut().zip(terms).for_each(|(product, &term)| *product = factor.times(term));
}

/// Keeps eight running sums, which the compiler holds in one vector register.
#[inline(always)]
fn dot_product<W: Wide>(left: &[W], right: &[W]) -> W {
    let ((lefts, left_rest), (rights, right_rest)) =
        (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [W::zeroed(); 8];
    for (left, right) in lefts.iter().zip(rights) {
        sums = std::array::from_fn(|lane| sums[lane].plus(left[lane].times(right[lane])));
    }
    let rest = left_rest.iter().zip(right_rest).map(|(&left, &right)| left.times(right));
    sums.into_iter().chain(rest).fold(W::zeroed(), W::plus)
}

fn scale_sums<W: Wide>(factors: &Factors, output: &mut Tensor) {
    let fill = |buffers: &mut _, found: SegmentPosition, run: &mut [u8]| {
        scale_run::<W>(factors, buffers, found, run);
    };
    fill_by_position(output, factors.offsets, || [[W::zeroed(); BLOCK_LEN]; 3], fill);
}

#[multiversion(targets("x86_64+avx2"))]
fn scale_run<W: Wide>(
    factors: &Factors<'_>,
    buffers: &mut [[W; BLOCK_LEN]; 3],
    found: SegmentPosition,
    run: &mut [u8],
) {
    let Some((segment, first)) = found.inside() else { return run.fill(0) };
    let (dtype, [sums, weights]) = (factors.dtype, factors.matrices);
    let &Matmul { num_heads, head_width, max_length, .. } = factors.matmul;
    let [products, weight_buffer, buffer] = buffers;
    if num_heads * head_width == 1 {
        let num_weighted = max_length.saturating_sub(first).min(run.len() / dtype.size());
        let (weighted, dropped) = run.split_at_mut(num_weighted * dtype.size());
        let sum = sums.part(segment, 0..1, buffer)[0];
        for (positions, block) in blocks(weighted, dtype) {
            scale(weights.part(segment, shifted(&positions, first), weight_buffer), sum, products);
            W::narrow(&products[..positions.len()], dtype, block);
        }
        return dropped.fill(0);
    }
    let mut rows = run.chunks_mut(num_heads * head_width * dtype.size());
    for (position, output) in (first..max_length).zip(&mut rows) {
        for (row, head) in (segment * num_heads..).zip(output.chunks_mut(head_width * dtype.size()))
        {
            let weight = weights.part(row, position..position + 1, weight_buffer)[0];
            for (columns, block) in blocks(head, dtype) {
                let products = &mut products[..columns.len()];
                scale(sums.part(row, columns, buffer), weight, products);
                W::narrow(products, dtype, block);
            }
        }
    }
    rows.for_each(|dropped| dropped.fill(0));
}
