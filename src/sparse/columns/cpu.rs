//! Checks the bands, and divides the rows of each target among the threads.

use std::iter;

use super::{BAND_FIELDS, Bands};
use crate::common::check::{self, Item};
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::common::prefetch::prefetch_front;
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, MaybeCopied, Tensor, parallel};

const PREFETCHED_BYTES: usize = 256;

#[derive(Clone, Copy)]
struct BandStart {
    matrix: usize,
    column: usize,
}

#[derive(Clone, Copy)]
struct Band {
    source: BandStart,
    target: BandStart,
    width: usize,
}

pub fn apply(
    bands: Bands,
    is_reversed: bool,
    sources: &[MaybeCopied],
    targets: &mut [Tensor],
) -> Result<()> {
    let source_widths: Vec<_> = sources.iter().map(|source| source.sizes()[1]).collect();
    let target_widths: Vec<_> = targets.iter().map(|target| target.sizes()[1]).collect();
    let mut by_target = vec![Vec::new(); targets.len()];
    for (number, fields) in fields_of(bands)?.into_iter().enumerate() {
        let [source, target, source_column, target_column, width] = fields;
        let mut ends = [(source, source_column), (target, target_column)];
        ends.rotate_left(is_reversed.into());
        let source = band_start(number, ends[0], width, &source_widths)?;
        let target = band_start(number, ends[1], width, &target_widths)?;
        if width > 0 {
            by_target[target.matrix].push(Band { source, target, width: width as usize });
        }
    }
    for (target, bands) in targets.iter_mut().zip(&by_target) {
        if !target.is_empty() {
            with_wide!(target.dtype(), fill(target, bands, sources))?;
        }
    }
    Ok(())
}

/// The two matrices, the two columns and the width of each band.
fn fields_of(bands: Bands) -> Result<Vec<[i64; 5]>> {
    match bands {
        Bands::Listed(rows) => Ok((rows.indices()?.chunks(BAND_FIELDS))
            .map(|row| std::array::from_fn(|field| row[field]))
            .collect()),
        Bands::Permuted { offsets, permute, permuted_offsets } => {
            let (offsets, permute) = (offsets.indices()?, permute.indices()?);
            let permuted_offsets = permuted_offsets.indices()?;
            check::ascending("offset_dim_list", &offsets)?;
            let band = |(j, &pick): (usize, &i64)| {
                let pick = check::below(Item("permute_list", j), pick, permute.len())?;
                Ok([0, 0, offsets[pick], permuted_offsets[j], offsets[pick + 1] - offsets[pick]])
            };
            permute.iter().enumerate().map(band).collect()
        }
    }
}

fn band_start(
    band: usize,
    (matrix, column): (i64, i64),
    width: i64,
    widths: &[usize],
) -> Result<BandStart> {
    let matrix = check::below(format_args!("the tensor of feature {band}"), matrix, widths.len())?;
    let (end, available) = (column.saturating_add(width), widths[matrix]);
    ensure!(
        0 <= column && column <= end && end as usize <= available,
        "feature {band} must lie within the {available} columns of its tensor, \
         got {column} to {end}"
    );
    Ok(BandStart { matrix, column: column as usize })
}

fn fill<W: Wide>(target: &mut Tensor, bands: &[Band], sources: &[MaybeCopied]) -> Result<()> {
    let (dtype, &[num_rows, width]) = (target.dtype(), target.sizes()) else { unreachable!() };
    let overlaps = overlaps_of(bands, width)?;
    let covered: usize = bands.iter().map(|band| band.width).sum();
    let needs_zeros = covered != width || overlaps.contains(&true);
    let (size, row_bytes) = (dtype.size(), width * dtype.size());
    let sources: Vec<_> = sources.iter().map(|each| (each.bytes(), each.stride_bytes(0))).collect();
    let task_rows = parallel::task_len(num_rows, row_bytes);
    let tasks = target.bytes_mut().chunks_mut(task_rows * row_bytes).enumerate();
    parallel::for_each(tasks, |(task, rows)| {
        let mut buffers = [[W::zeroed(); BLOCK_LEN]; 2];
        for (number, row) in (task * task_rows..).zip(rows.chunks_mut(row_bytes)) {
            if needs_zeros {
                row.fill(0);
            }
            for (band, &overlaps) in bands.iter().zip(&overlaps) {
                let (source, stride) = sources[band.source.matrix];
                let terms = &source[number * stride + band.source.column * size..];
                let sums = &mut row[band.target.column * size..][..band.width * size];
                // The hardware prefetcher cannot foresee a jump from one narrow band to another.
                let next_row = terms.get(stride..).unwrap_or_default();
                prefetch_front(next_row, sums.len().min(PREFETCHED_BYTES));
                match overlaps {
                    true => add(sums, terms, dtype, &mut buffers),
                    false => sums.copy_from_slice(&terms[..sums.len()]),
                }
            }
        }
    });
    Ok(())
}

/// Says for each band whether it overlaps an earlier one.
fn overlaps_of(bands: &[Band], width: usize) -> Result<Vec<bool>> {
    let mut is_taken = list::of(iter::repeat_n(false, width))?;
    let take = |band: &Band| {
        let columns = &mut is_taken[band.target.column..][..band.width];
        let overlaps = columns.contains(&true);
        columns.fill(true);
        overlaps
    };
    list::of(bands.iter().map(take))
}

fn add<W: Wide>(
    target: &mut [u8],
    terms: &[u8],
    dtype: DType,
    [sums, buffer]: &mut [[W; BLOCK_LEN]; 2],
) {
    for (elements, block) in blocks(target, dtype) {
        let sums = &mut sums[..elements.len()];
        W::widen(dtype, block, sums);
        W::add_to(sums, dtype, &terms[elements.start * dtype.size()..][..block.len()], buffer);
        W::narrow(sums, dtype, block);
    }
}
