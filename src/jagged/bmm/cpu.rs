//! Threads hand parts of the output to `matrixmultiply`. 16-bit floats are multiplied in float32.

use super::Product;
use crate::common::by_position::fill_by_position;
use crate::common::offsets::SegmentPosition;
use crate::error::Result;
use crate::torch::{DType, Device, Element, Tensor, parallel};

/// `matrixmultiply::sgemm` or `dgemm`.
type Gemm<T> = unsafe fn(
    usize,
    usize,
    usize,
    T,
    *const T,
    isize,
    isize,
    *const T,
    isize,
    isize,
    T,
    *mut T,
    isize,
    isize,
);

pub fn multiply(product: &Product, sizes: &[usize]) -> Result<Tensor> {
    let dtype = product.left.dtype();
    let output = match dtype {
        DType::F64 => multiply_as(matrixmultiply::dgemm, product, sizes),
        _ => multiply_as(matrixmultiply::sgemm, product, sizes),
    }?;
    if output.dtype() == dtype { Ok(output) } else { output.copy_as(dtype) }
}

fn multiply_as<T: Element + From<u8>>(
    gemm: Gemm<T>,
    product: &Product,
    sizes: &[usize],
) -> Result<Tensor> {
    let mut output = Tensor::empty(sizes, T::DTYPE, Device::Cpu)?;
    let (left, right) =
        (product.left.contiguous_as(T::DTYPE)?, product.right.contiguous_as(T::DTYPE)?);
    let (left, right) = (left.elements::<T>(), right.elements::<T>());
    let (segments, width) = (&product.segments, sizes[sizes.len() - 1]);
    let (offsets, left_width) = (segments.offsets.indices()?, segments.head_width);

    // The left factor has `[row, depth]` at these strides, and the other two are contiguous.
    let multiply =
        |left: &[T], [row_stride, depth_stride]: [usize; 2], right: &[T], output: &mut [T]| {
            let (num_rows, depth) = (output.len() / width, right.len() / width);
            assert_eq!(left.len(), num_rows * depth);
            let [row_stride, depth_stride, stride] =
                [row_stride, depth_stride, width].map(usize::cast_signed);
            // SAFETY: each slice is exactly its matrix.
            unsafe {
                gemm(
                    num_rows,
                    depth,
                    width,
                    1.into(),
                    left.as_ptr(),
                    row_stride,
                    depth_stride,
                    right.as_ptr(),
                    stride,
                    1,
                    0.into(),
                    output.as_mut_ptr(),
                    stride,
                    1,
                );
            }
        };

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
                multiply(left, [1, left_width], right, matrix);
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
        multiply(rows, [left_width, 1], &right[segment * matrix_len..][..matrix_len], kept);
    };
    fill_by_position(&mut output, &offsets, || (), fill);
    Ok(output)
}
