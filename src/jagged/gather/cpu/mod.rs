//! Threads take equal chunks of the output. A combination works through its chunk in blocks
//! that stay in the L1 cache.

mod locate;
mod read;

use bytemuck::cast_slice_mut;
use multiversion::multiversion;

use self::read::Reader;
use super::{Arithmetic, Combination, Gather, Operation};
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::common::offsets::Walk;
use crate::error::Result;
use crate::torch::{DType, Tensor, parallel};

pub fn copy(gather: &Gather, output: &mut Tensor) -> Result<()> {
    let reader = Reader::of(gather)?;
    for_each_chunk(output, |first, chunk| reader.read(first, &mut Walk::default(), chunk));
    Ok(())
}

pub fn combine(combination: &Combination, output: &mut Tensor) -> Result<()> {
    let inputs: Vec<_> = combination.inputs().map(Reader::of).collect::<Result<_>>()?;
    let arithmetic = combination.arithmetic;
    for_each_chunk(output, |first, chunk| {
        with_wide!(arithmetic.precision, combine_chunk(&inputs, arithmetic, first, chunk));
    });
    Ok(())
}

/// Divides the output among threads. `work` gets the index of a chunk's first element.
fn for_each_chunk(output: &mut Tensor, work: impl Fn(usize, &mut [u8]) + Sync) {
    let element_bytes = output.dtype().size();
    let task_len = parallel::task_len(output.numel(), element_bytes);
    let tasks = output.bytes_mut().chunks_mut(task_len * element_bytes).enumerate();
    parallel::for_each(tasks, |(task, chunk)| work(task * task_len, chunk));
}

#[multiversion(targets("x86_64+avx2"))]
fn combine_chunk<W: Wide>(
    inputs: &[Reader<'_>],
    arithmetic: Arithmetic,
    first: usize,
    chunk: &mut [u8],
) {
    let Arithmetic { operation, precision, output_dtype } = arithmetic;
    let [mut results, mut operands] = [[W::zeroed(); BLOCK_LEN]; 2];
    let mut stored = [0_u64; BLOCK_LEN];
    let stored: &mut [u8] = cast_slice_mut(&mut stored);
    let mut walks = vec![Walk::default(); inputs.len()];

    for (columns, block) in blocks(chunk, output_dtype) {
        let (results, operands) = (&mut results[..columns.len()], &mut operands[..columns.len()]);
        for (index, (input, walk)) in inputs.iter().zip(&mut walks).enumerate() {
            let values = if index == 0 { &mut *results } else { &mut *operands };
            let buffer = &mut stored[..columns.len() * input.dtype.size()];
            W::widen(input.dtype, input.view(first + columns.start, walk, buffer), values);
            if input.dtype != precision {
                round(values, precision, stored);
            }
            if index == 0 {
                continue;
            }
            let pairs = results.iter_mut().zip(&*operands);
            match operation {
                Operation::Add => pairs.for_each(|(left, &right)| *left = left.plus(right)),
                Operation::Multiply => pairs.for_each(|(left, &right)| *left = left.times(right)),
            }
            // The store below rounds the last result, if it has that dtype.
            if index + 1 < inputs.len() || output_dtype != precision {
                round(results, precision, stored);
            }
        }
        W::narrow(results, output_dtype, block);
    }
}

#[inline(always)]
fn round<W: Wide>(values: &mut [W], precision: DType, scratch: &mut [u8]) {
    if precision != W::DTYPE {
        let rounded = &mut scratch[..values.len() * precision.size()];
        W::narrow(values, precision, rounded);
        W::widen(precision, rounded, values);
    }
}
