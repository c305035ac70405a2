//! How the rows of a tensor lie in memory, and the views through which kernels read them.

use std::ops::Range;

use crate::common::layout::{Dim, access_bytes};
use crate::common::number::Wide;
use crate::torch::{DType, Tensor};

#[derive(Clone, Copy)]
pub struct RowLayout {
    /// The number of elements in a row.
    pub width: usize,
    /// The bytes from one element of a row to the next.
    pub element_stride: usize,
    pub element_bytes: usize,
    /// A number of bytes that divides the address of every row.
    alignment: usize,
}

impl RowLayout {
    /// The rows are the last dim, or single elements if there is only one dim.
    pub fn of(tensor: &Tensor) -> Self {
        let dim = |dim| Dim { size: tensor.sizes()[dim], stride: tensor.strides()[dim] };
        match tensor.rank() {
            1 => Self::new(tensor, [dim(0)], Dim { size: 1, stride: 1 }),
            rank => Self::new(tensor, (0..rank - 1).map(dim), dim(rank - 1)),
        }
    }

    pub fn new(tensor: &Tensor, outer: impl IntoIterator<Item = Dim>, row: Dim) -> Self {
        let element_bytes = tensor.dtype().size();
        let strides = outer.into_iter().filter(|dim| dim.size > 1).map(|dim| dim.stride);
        Self {
            width: row.size,
            element_stride: if row.size > 1 { row.stride * element_bytes } else { element_bytes },
            element_bytes,
            alignment: access_bytes(
                strides.map(|stride| stride * element_bytes).chain([tensor.as_ptr().addr()]),
            ),
        }
    }

    /// Whether a row's elements follow each other.
    pub fn is_dense(&self) -> bool {
        self.element_stride == self.element_bytes
    }

    /// The most elements that a GPU thread can load at a time, anywhere along any row.
    pub fn widest_unit(&self) -> usize {
        let bytes = access_bytes([self.alignment, self.width * self.element_bytes]);
        if self.is_dense() { (bytes / self.element_bytes).max(1) } else { 1 }
    }
}

/// A 2-D CPU tensor of numbers, whose rows are dense.
#[derive(Clone, Copy)]
pub struct HostMatrix<'a> {
    bytes: &'a [u8],
    row_stride: usize,
    dtype: DType,
}

impl<'a> HostMatrix<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        assert!(tensor.is_empty() || RowLayout::of(tensor).is_dense());
        Self { bytes: tensor.bytes(), row_stride: tensor.stride_bytes(0), dtype: tensor.dtype() }
    }

    /// Whether the rows are one element apart, so that a part of a row runs down the first column.
    pub fn is_column(&self) -> bool {
        self.row_stride == self.dtype.size()
    }

    /// Returns part of a row, in `buffer` if it has to be converted.
    #[inline(always)]
    pub fn part<'b, W: Wide>(
        &'b self,
        row: usize,
        columns: Range<usize>,
        buffer: &'b mut [W],
    ) -> &'b [W] {
        let (row, size) = (&self.bytes[row * self.row_stride..], self.dtype.size());
        W::widened(self.dtype, &row[columns.start * size..columns.end * size], buffer)
    }
}
