//! Threads multiply parts of the output, in float32 for 16-bit floats.
//!
//! Rust's GEMM crates allocate buffers for packing, and abort the process if memory runs out.

use multiversion::multiversion;

use super::Product;
use crate::common::by_position::fill_by_position;
use crate::common::number::Wide;
use crate::common::offsets::SegmentPosition;
use crate::error::Result;
use crate::torch::{DType, Device, Tensor, parallel};

/// The sums of a tile of the output stay in vector registers.
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 16;
/// A panel of the right factor has this many rows of a tile's columns, and stays in the L1 cache.
const PANEL_DEPTH: usize = 128;

pub fn multiply(product: &Product, sizes: &[usize]) -> Result<Tensor> {
    let dtype = product.left.dtype();
    let output = match dtype {
        DType::F64 => multiply_as::<f64>(product, sizes),
        _ => multiply_as::<f32>(product, sizes),
    }?;
    if output.dtype() == dtype { Ok(output) } else { output.copy_as(dtype) }
}

fn multiply_as<T: Wide + From<u8>>(product: &Product, sizes: &[usize]) -> Result<Tensor> {
    let mut output = Tensor::empty(sizes, T::DTYPE, Device::Cpu)?;
    let (left, right) =
        (product.left.contiguous_as(T::DTYPE)?, product.right.contiguous_as(T::DTYPE)?);
    let (left, right) = (left.elements::<T>(), right.elements::<T>());
    let (segments, width) = (&product.segments, sizes[sizes.len() - 1]);
    let (offsets, left_width) = (segments.offsets.indices()?, segments.head_width);

    let matrix_len = left_width * width;
    if product.is_by_jagged() {
        let task_len = parallel::task_len(
            segments.num_segments,
            (segments.mean_length() + 1).saturating_mul(matrix_len),
        );
        let tasks = output.elements_mut().chunks_mut(task_len * matrix_len).enumerate();
        parallel::for_each(tasks, |(task, matrices)| {
            for (segment, matrix) in (task * task_len..).zip(matrices.chunks_mut(matrix_len)) {
                let start = offsets[segment] as usize;
                let end = (offsets[segment + 1] as usize).min(start + segments.max_length);
                let (left, right) = (
                    &left[start * left_width..end * left_width],
                    &right[start * width..end * width],
                );
                gemm(left, [1, left_width], right, width, matrix);
            }
        });
        return Ok(output);
    }
    let fill = |(): &mut (), found: SegmentPosition, run: &mut [u8]| {
        let Some((segment, position)) = found.inside() else { return run.fill(0) };
        let run: &mut [T] = bytemuck::cast_slice_mut(run);
        let num_kept = segments.max_length.saturating_sub(position).min(run.len() / width);
        let (kept, dropped) = run.split_at_mut(num_kept * width);
        dropped.fill(0.into());
        let rows =
            &left[(offsets[segment] as usize + position) * left_width..][..num_kept * left_width];
        gemm(rows, [left_width, 1], &right[segment * matrix_len..][..matrix_len], width, kept);
    };
    fill_by_position(&mut output, &offsets, || (), fill);
    Ok(output)
}

/// `left` has `[row, depth]` at these strides. `right` and `output` have contiguous rows of `width`.
#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn gemm<T: Wide + From<u8>>(
    left: &[T],
    strides: [usize; 2],
    right: &[T],
    width: usize,
    output: &mut [T],
) {
    let ([row_stride, depth_stride], zeros) = (strides, [T::from(0); TILE_COLUMNS]);
    let num_rows = output.len() / width;
    let mut buffer = [zeros; PANEL_DEPTH];
    output.fill(0.into());
    for (first_depth, rows) in (0..).step_by(PANEL_DEPTH).zip(right.chunks(PANEL_DEPTH * width)) {
        for first_column in (0..width).step_by(TILE_COLUMNS) {
            let columns = first_column..width.min(first_column + TILE_COLUMNS);
            let panel = &mut buffer[..rows.len() / width];
            for (target, row) in panel.iter_mut().zip(rows.chunks(width)) {
                target[..columns.len()].copy_from_slice(&row[columns.clone()]);
            }
            let tiles = output.chunks_mut(TILE_ROWS * width);
            for (first_row, tile) in (0..).step_by(TILE_ROWS).zip(tiles) {
                // A partial tile repeats the last row, and drops the sums that it has no place for.
                let factors: [&[T]; TILE_ROWS] = std::array::from_fn(|row: usize| {
                    let row = (first_row + row).min(num_rows - 1);
                    &left[row * row_stride + first_depth * depth_stride..]
                });
                let mut sums = [zeros; TILE_ROWS];
                for (depth, terms) in panel.iter().enumerate() {
                    for (sums, factors) in sums.iter_mut().zip(factors) {
                        let factor = factors[depth * depth_stride];
                        for (sum, term) in sums.iter_mut().zip(terms) {
                            *sum = sum.plus(factor.times(*term));
                        }
                    }
                }
                for (row, sums) in tile.chunks_mut(width).zip(sums) {
                    for (total, sum) in row[columns.clone()].iter_mut().zip(sums) {
                        *total = total.plus(sum);
                    }
                }
            }
        }
    }
}
