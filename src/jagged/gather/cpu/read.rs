//! Reads any chunk of a gather's output.

use super::locate::Runs;
use crate::common::offsets::Walk;
use crate::error::Result;
use crate::jagged::gather::{Gather, Padding};
use crate::jagged::rows::RowLayout;
use crate::torch::DType;

pub struct Reader<'a> {
    pub dtype: DType,
    source: &'a [u8],
    runs: Runs<'a>,
    row: RowLayout,
    padding: Padding,
}

impl<'a> Reader<'a> {
    pub fn of(gather: &Gather<'a>) -> Result<Self> {
        Ok(Self {
            dtype: gather.source.dtype(),
            source: gather.source.bytes(),
            runs: Runs::of(gather)?,
            row: gather.row_layout(),
            padding: gather.padding,
        })
    }

    /// Returns what `read` would put in `buffer`, without a copy if the source has it contiguously.
    pub fn view<'b>(&'b self, first: usize, walk: &mut Walk, buffer: &'b mut [u8]) -> &'b [u8] {
        let RowLayout { width, element_bytes, .. } = self.row;
        let (row_bytes, skipped) = (width * element_bytes, first % width * element_bytes);
        let run = (self.runs.at)(first / width, walk);
        let rows_adjoin = self.runs.row_stride == row_bytes;
        let num_rows = if rows_adjoin { run.num_copied } else { run.num_copied.min(1) };
        if self.row.is_dense() && skipped + buffer.len() <= num_rows * row_bytes {
            return &self.source[run.source_offset + skipped..][..buffer.len()];
        }
        self.read(first, walk, buffer);
        buffer
    }

    /// Fills `target` with the output's elements from `first` on.
    pub fn read(&self, first: usize, walk: &mut Walk, mut target: &mut [u8]) {
        let row_bytes = self.row.width * self.row.element_bytes;
        let (mut row, mut column) = (first / self.row.width, first % self.row.width);
        while !target.is_empty() {
            let run = (self.runs.at)(row, walk);
            let skipped = column * self.row.element_bytes;
            let len_of = |num_rows: usize| {
                num_rows.saturating_mul(row_bytes).saturating_sub(skipped).min(target.len())
            };
            let (copied_len, len) = (len_of(run.num_copied), len_of(run.num_rows));
            let whole_run = target.split_off_mut(..len).expect("no longer than the target");
            let (copied, padded) = whole_run.split_at_mut(copied_len);
            self.copy_rows(run.source_offset, column, copied);
            self.padding.fill(padded);
            (row, column) = (row.saturating_add(run.num_rows), 0);
        }
    }

    fn copy_rows(&self, mut offset: usize, mut column: usize, mut target: &mut [u8]) {
        let RowLayout { width, element_stride, element_bytes, .. } = self.row;
        let (element_stride, is_one_row) = match width {
            1 => (self.runs.row_stride, true),
            _ => (element_stride, self.runs.row_stride == width * element_stride),
        };
        while !target.is_empty() {
            let row_len = if is_one_row { usize::MAX } else { (width - column) * element_bytes };
            let row = target.split_off_mut(..row_len.min(target.len())).expect("it fits");
            let source = &self.source[offset + column * element_stride..];
            match element_bytes {
                _ if element_stride == element_bytes => row.copy_from_slice(&source[..row.len()]),
                1 => copy_strided::<1>(source, element_stride, row),
                2 => copy_strided::<2>(source, element_stride, row),
                4 => copy_strided::<4>(source, element_stride, row),
                8 => copy_strided::<8>(source, element_stride, row),
                _ => copy_strided::<16>(source, element_stride, row),
            }
            (offset, column) = (offset + self.runs.row_stride, 0);
        }
    }
}

fn copy_strided<const BYTES: usize>(source: &[u8], stride: usize, target: &mut [u8]) {
    for (index, element) in target.as_chunks_mut::<BYTES>().0.iter_mut().enumerate() {
        element.copy_from_slice(&source[index * stride..][..BYTES]);
    }
}
