//! Runs one select after the other, and divides the rows of each target among the threads.

use super::RowSelect;
use crate::common::check;
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::common::sort::Sort;
use crate::error::Result;
use crate::torch::{DType, Tensor, parallel};

/// The rows that a select reads.
struct SourceMatrix<'a> {
    bytes: &'a [u8],
    start: usize,
    stride: usize,
    dtype: DType,
}

impl SourceMatrix<'_> {
    fn starting_at(&self, row: usize) -> &[u8] {
        &self.bytes[(self.start + row * self.stride) * self.dtype.size()..]
    }
}

pub fn run(
    name: &str,
    selects: &[RowSelect],
    sources: &[&Tensor],
    targets: &mut [Tensor],
    is_transposed: bool,
) -> Result<()> {
    for (number, select) in selects.iter().enumerate() {
        let picks = select.picks.indices()?;
        for &pick in &*picks {
            check::below(format_args!("{name} of input {number}"), pick, select.num_rows)?;
        }
        let (location, target) = (select.source, &mut targets[select.target.tensor]);
        let (bytes, dtype) = (sources[location.tensor].bytes(), target.dtype());
        let source = SourceMatrix { bytes, start: location.start, stride: location.stride, dtype };
        if is_transposed {
            with_wide!(dtype, add_up(select, &source, target))?;
        } else {
            fill_rows(select, picks.len(), target, |first, rows| {
                for (row, &pick) in rows.zip(&picks[first..]) {
                    row.copy_from_slice(&source.starting_at(pick as usize)[..row.len()]);
                }
            });
        }
    }
    Ok(())
}

/// Calls `fill` on several threads, with some of the target's rows and the index of the first.
fn fill_rows(
    select: &RowSelect,
    num_rows: usize,
    target: &mut Tensor,
    fill: impl Fn(usize, &mut dyn Iterator<Item = &mut [u8]>) + Sync,
) {
    let size = target.dtype().size();
    let (row_bytes, stride) = (select.width * size, select.target.stride * size);
    if num_rows == 0 || row_bytes == 0 {
        return;
    }
    let span = (num_rows - 1) * stride + row_bytes;
    let bytes = &mut target.bytes_mut()[select.target.start * size..][..span];
    let task_rows = parallel::task_len(num_rows, row_bytes);
    parallel::for_each(bytes.chunks_mut(task_rows * stride).enumerate(), |(task, rows)| {
        fill(task * task_rows, &mut rows.chunks_mut(stride).map(|row| &mut row[..row_bytes]));
    });
}

fn add_up<W: Wide>(select: &RowSelect, source: &SourceMatrix, target: &mut Tensor) -> Result<()> {
    let (keys, entries) = Sort::up_to(select.picks, select.num_rows as u64).with_positions()?;
    let (keys, entries, dtype) = (keys.elements::<i32>(), entries.elements::<i32>(), source.dtype);
    fill_rows(select, select.num_rows, target, |first, rows| {
        let [mut sums, mut buffer] = [[W::zeroed(); BLOCK_LEN]; 2];
        let mut begin = keys.partition_point(|&key| (key as usize) < first);
        for (number, row) in (first..).zip(rows) {
            let count = keys[begin..].iter().take_while(|&&key| key as usize == number).count();
            for (elements, block) in blocks(row, dtype) {
                let sums = &mut sums[..elements.len()];
                sums.fill(W::zeroed());
                for &entry in &entries[begin..][..count] {
                    let terms =
                        &source.starting_at(entry as usize)[elements.start * dtype.size()..];
                    W::add_to(sums, dtype, &terms[..block.len()], &mut buffer);
                }
                W::narrow(sums, dtype, block);
            }
            begin += count;
        }
    });
    Ok(())
}
