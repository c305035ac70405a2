//! The lookups on the CPU, which add in the order of `csrc/embedding/lookup/add.cuh`.

mod pool;
mod readers;
mod rows;

use self::rows::CpuSources;
use super::Lookup;
use crate::common::offsets::SegmentPosition;
use crate::common::prefetch::prefetch_line;
use crate::embedding::batch::{Block, PooledColumns, PoolingMode};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{Tensor, parallel};

/// A feature's results are too far apart in the output for the CPU to foresee them.
const SAMPLES_AHEAD: usize = 4;
/// A task visits every table, and finds each cold. So many samples repay that.
const SAMPLES_PER_VISIT: usize = 256;

pub(super) fn pool(
    lookup: &Lookup,
    columns: PooledColumns,
    pooling: PoolingMode,
    output: &mut Tensor,
) -> Result<()> {
    let (sources, columns) = (CpuSources::of(lookup)?, columns.on_host()?);
    let (offsets, batch_size) = (lookup.bags.offsets.indices()?, lookup.bags.batch_size);
    let dtype = output.dtype();
    let sample_bytes = output.sizes()[1] * dtype.size();
    let mean_length = sources.ids.len().div_ceil(offsets.len());
    let task_len = parallel::task_len(batch_size, sample_bytes * (1 + mean_length))
        .max(parallel::share_len(batch_size).min(SAMPLES_PER_VISIT));
    let tasks = output.bytes_mut().chunks_mut(task_len * sample_bytes).enumerate();
    parallel::for_each(tasks, |(task, samples)| {
        // A task takes one table at a time, so that its hot rows stay in the cache.
        for (feature, columns) in columns.iter().enumerate().filter(|(_, range)| !range.is_empty())
        {
            let offsets = &offsets[feature * batch_size + task * task_len..];
            let bytes = columns.start * dtype.size()..columns.end * dtype.size();
            let targets = samples.chunks_mut(sample_bytes).map(|sample| {
                let target = &mut sample[bytes.clone()];
                prefetch_line(target.as_ptr().wrapping_add(SAMPLES_AHEAD * sample_bytes));
                target
            });
            let source = sources.of_feature(feature, columns.len());
            pool::Feature { source, offsets, pooling, dtype }.pool(targets);
        }
    });
    Ok(())
}

/// Pools a variable batch. Only the blocks' parts of `output` are written.
pub(super) fn pool_blocks(
    lookup: &Lookup,
    blocks: &[Block],
    pooling: PoolingMode,
    output: &mut Tensor,
) -> Result<()> {
    let (sources, offsets, dtype) =
        (CpuSources::of(lookup)?, lookup.bags.offsets.indices()?, output.dtype());
    let mut placed =
        list::collect(blocks.iter().filter_map(|block| Some((block.bytes(dtype)?, block))))?;
    placed.sort_unstable_by_key(|(bytes, block)| (bytes.start, block.feature));

    let mean_length = sources.ids.len().div_ceil(offsets.len());
    let (mut rest, mut end, mut tasks) = (output.bytes_mut(), 0, Vec::new());
    for (bytes, block) in placed {
        ensure!(
            bytes.start >= end,
            "vbe_output_offsets makes feature {} overlap another",
            block.feature
        );
        let targets;
        (targets, rest) = rest[bytes.start - end..].split_at_mut(bytes.len());
        end = bytes.end;
        let row_bytes = block.dim * dtype.size();
        let task_len = parallel::task_len(offsets.len(), row_bytes * (1 + mean_length));
        let parts =
            targets.chunks_mut(task_len * row_bytes).zip(block.bags.clone().step_by(task_len));
        list::reserve(&mut tasks, parts.len())?;
        tasks.extend(
            parts.map(|(targets, first_bag)| (block, first_bag, targets.chunks_mut(row_bytes))),
        );
    }
    parallel::for_each(tasks.into_iter(), |(block, first_bag, targets)| {
        let source = sources.of_feature(block.feature, block.dim);
        pool::Feature { source, offsets: &offsets[first_bag..], pooling, dtype }.pool(targets);
    });
    Ok(())
}

pub(super) fn gather(lookup: &Lookup, output: &mut Tensor) -> Result<()> {
    let (sources, bags) = (CpuSources::of(lookup)?, &lookup.bags);
    let offsets = bags.offsets.indices()?;
    let starts = list::collect((0..=bags.num_features).map(|t| offsets[t * bags.batch_size]))?;
    let (dim, dtype) = (output.sizes()[1], output.dtype());
    let tables = list::of((0..bags.num_features).map(|feature| sources.of_feature(feature, dim)))?;

    let row_bytes = dim * dtype.size();
    let task_len = parallel::task_len(sources.ids.len(), 2 * row_bytes);
    let tasks = output.bytes_mut().chunks_mut(task_len * row_bytes).enumerate();
    parallel::for_each(tasks, |(task, rows)| {
        for (position, target) in (task * task_len..).zip(rows.chunks_mut(row_bytes)) {
            let table =
                SegmentPosition::of(position, &starts).segment.map(|feature| &tables[feature]);
            match table.and_then(|table| table.row_with_prefetch(position)) {
                Some(row) => row.copy_to(dtype, target),
                None => target.fill(0),
            }
        }
    });
    Ok(())
}
