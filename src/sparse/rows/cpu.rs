//! One lookup after the other, whose target's rows the threads share out.

use super::Lookup;
use crate::common::check;
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::common::sort::Sort;
use crate::error::Result;
use crate::torch::{DType, Tensor, parallel};

/// The rows of a lookup's source.
struct Source<'a> {
    bytes: &'a [u8],
    start: usize,
    stride: usize,
    dtype: DType,
}

impl Source<'_> {
    fn starting_at(&self, row: usize) -> &[u8] {
        &self.bytes[(self.start + row * self.stride) * self.dtype.size()..]
    }
}

pub fn run(
    name: &str,
    lookups: &[Lookup],
    sources: &[&Tensor],
    targets: &mut [Tensor],
    is_transposed: bool,
) -> Result<()> {
    for (number, lookup) in lookups.iter().enumerate() {
        let picks = lookup.picks.indices()?;
        for &pick in &*picks {
            check::below(format_args!("{name} of input {number}"), pick, lookup.num_rows)?;
        }
        let (place, target) = (lookup.source, &mut targets[lookup.target.tensor]);
        let (bytes, dtype) = (sources[place.tensor].bytes(), target.dtype());
        let source = Source { bytes, start: place.start, stride: place.stride, dtype };
        if is_transposed {
            with_wide!(dtype, add_up(lookup, &source, target))?;
        } else {
            fill_rows(lookup, picks.len(), target, |first, rows| {
                for (row, &pick) in rows.zip(&picks[first..]) {
                    row.copy_from_slice(&source.starting_at(pick as usize)[..row.len()]);
                }
            });
        }
    }
    Ok(())
}

/// Has threads fill some of the target's rows each, given the number of the first.
fn fill_rows(
    lookup: &Lookup,
    num_rows: usize,
    target: &mut Tensor,
    fill: impl Fn(usize, &mut dyn Iterator<Item = &mut [u8]>) + Sync,
) {
    let size = target.dtype().size();
    let (row_bytes, stride) = (lookup.width * size, lookup.target.stride * size);
    if num_rows == 0 || row_bytes == 0 {
        return;
    }
    let span = (num_rows - 1) * stride + row_bytes;
    let bytes = &mut target.bytes_mut()[lookup.target.start * size..][..span];
    let task_rows = parallel::task_len(num_rows, row_bytes);
    parallel::for_each(bytes.chunks_mut(task_rows * stride).enumerate(), |(task, rows)| {
        fill(task * task_rows, &mut rows.chunks_mut(stride).map(|row| &mut row[..row_bytes]));
    });
}

fn add_up<W: Wide>(lookup: &Lookup, source: &Source, target: &mut Tensor) -> Result<()> {
    let (keys, entries) = Sort::up_to(lookup.picks, lookup.num_rows as u64).with_positions()?;
    let (keys, entries, dtype) = (keys.elements::<i32>(), entries.elements::<i32>(), source.dtype);
    fill_rows(lookup, lookup.num_rows, target, |first, rows| {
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
