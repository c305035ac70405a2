//! Threads take whole segments. Floats are reduced in float64, and rounded once.

use std::ops::Range;

use super::Mode;
use crate::common::by_position::fill_by_position;
use crate::common::number::{BLOCK_LEN, Wide, blocks};
use crate::common::offsets::SegmentPosition;
use crate::error::Result;
use crate::jagged::matmul::Matmul;
use crate::torch::{DType, Device, Tensor, parallel};

/// A part of a contiguous matrix, with at most [`BLOCK_LEN`] columns.
#[derive(Clone)]
struct Patch {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Patch {
    /// Cuts it into patches that are contiguous, and have at most [`BLOCK_LEN`] elements.
    fn pieces(&self, width: usize) -> impl Iterator<Item = Self> {
        let step = if self.columns.len() == width { BLOCK_LEN / width } else { 1 };
        let piece =
            move |row: usize| Self { rows: row..self.rows.end.min(row + step), ..self.clone() };
        self.rows.clone().step_by(step).map(piece)
    }

    /// Returns the elements of a piece.
    fn of<'a, W: Wide>(&self, matrix: &'a Tensor, buffer: &'a mut [W; BLOCK_LEN]) -> &'a [W] {
        let size = matrix.dtype().size();
        let first = self.rows.start * matrix.sizes()[1] + self.columns.start;
        let bytes = &matrix.bytes()[first * size..][..self.rows.len() * self.columns.len() * size];
        W::widened(matrix.dtype(), bytes, buffer)
    }

    /// Passes each element to `take`, with the state of its column.
    fn fold<W: Wide, State>(
        &self,
        matrix: &Tensor,
        states: &mut [State],
        buffer: &mut [W; BLOCK_LEN],
        take: impl Fn(&mut State, W),
    ) {
        for piece in self.pieces(matrix.sizes()[1]) {
            for row in piece.of(matrix, buffer).chunks(states.len()) {
                states.iter_mut().zip(row).for_each(|(state, &value)| take(state, value));
            }
        }
    }
}

/// Calls `fill` for each block of columns of each segment, with its part of the `results`.
fn for_each_patch<W: Wide>(
    segments: &Matmul,
    results: &mut Tensor,
    fill: impl Fn(Patch, &mut [u8], &mut [[W; BLOCK_LEN]; 2]) + Sync,
) -> Result<()> {
    let (offsets, width) = (segments.offsets.indices()?, segments.head_width);
    let results = results.bytes_mut();
    let result_bytes = results.len() / segments.num_segments / width;
    let task_len =
        parallel::task_len(segments.num_segments, (segments.mean_length() + 1) * width * 8);
    let tasks = results.chunks_mut(task_len * width * result_bytes).enumerate();
    parallel::for_each(tasks, |(task, results)| {
        let mut buffers = [[W::zeroed(); BLOCK_LEN]; 2];
        for (segment, row) in (task * task_len..).zip(results.chunks_mut(width * result_bytes)) {
            let (start, end) = (offsets[segment] as usize, offsets[segment + 1] as usize);
            let rows = start..start + segments.max_length.min(end - start);
            for (first, block) in
                (0..).step_by(BLOCK_LEN).zip(row.chunks_mut(BLOCK_LEN * result_bytes))
            {
                let columns = first..first + block.len() / result_bytes;
                fill(Patch { rows: rows.clone(), columns }, block, &mut buffers);
            }
        }
    });
    Ok(())
}

pub fn reduce(segments: &Matmul, values: &Tensor, mode: Mode, results: &mut Tensor) -> Result<()> {
    let values = &*values.contiguous()?;
    let larger = |most: f64, value: f64| if value > most || value.is_nan() { value } else { most };
    match (mode, DType::INDICES.contains(&values.dtype())) {
        (Mode::Max, true) => fold(segments, values, results, i64::MIN, i64::max, |most, _| most),
        (_, true) => fold(segments, values, results, 0, i64::wrapping_add, |sum, _| sum),
        // Adding zero makes one of the two zeros, whichever came first.
        (Mode::Max, _) => {
            fold(segments, values, results, f64::NEG_INFINITY, larger, |most, _| most + 0.0)
        }
        (Mode::Mean, _) => {
            fold(segments, values, results, 0.0, f64::plus, |sum, count| sum / count as f64)
        }
        (Mode::Sum, _) => fold(segments, values, results, 0.0, f64::plus, |sum, _| sum),
    }
}

fn fold<W: Wide>(
    segments: &Matmul,
    values: &Tensor,
    results: &mut Tensor,
    initial: W,
    merge: impl Fn(W, W) -> W + Sync,
    finish: impl Fn(W, usize) -> W + Sync,
) -> Result<()> {
    for_each_patch(segments, results, |patch, block, [states, buffer]| {
        if patch.rows.is_empty() {
            return block.fill(0);
        }
        let states = &mut states[..patch.columns.len()];
        states.fill(initial);
        patch.fold(values, states, buffer, |state, value| *state = merge(*state, value));
        states.iter_mut().for_each(|state| *state = finish(*state, patch.rows.len()));
        W::narrow(states, values.dtype(), block);
    })
}

/// With a `grad`, the values are the softmax's output, and the result is the gradient.
pub fn softmax(
    segments: &Matmul,
    values: &Tensor,
    grad: Option<&Tensor>,
    output: &mut Tensor,
) -> Result<()> {
    let (values, grad) = (&*values.contiguous()?, grad.map(Tensor::contiguous).transpose()?);
    let (width, dtype) = (segments.head_width, values.dtype());
    // It is several times faster in float32.
    let exp =
        |power: f64| if dtype == DType::F64 { power.exp() } else { (power as f32).exp().into() };

    // Each column gets its maximum and its sum of exponentials, or else its dot product.
    let mut summaries = Tensor::zeros(&[segments.num_segments, width, 2], DType::F64, Device::Cpu)?;
    for_each_patch::<f64>(segments, &mut summaries, |patch, block, [buffer, other]| {
        let summaries: &mut [[f64; 2]] = bytemuck::cast_slice_mut(block);
        let Some(grad) = &grad else {
            summaries.fill([f64::MIN, 0.0]);
            patch.fold(values, summaries, buffer, |[most, _], value| *most = most.max(value));
            return patch
                .fold(values, summaries, buffer, |[most, sum], value| *sum += exp(value - *most));
        };
        for piece in patch.pieces(width) {
            let terms = piece.of(values, buffer).iter().zip(piece.of(grad, other));
            for (column, (value, grad)) in (0..summaries.len()).cycle().zip(terms) {
                summaries[column][0] += value * grad;
            }
        }
    })?;

    let summaries: &[[f64; 2]] = bytemuck::cast_slice(summaries.bytes());
    let offsets = segments.offsets.indices()?;
    let row_bytes = width * dtype.size();
    let fill = |buffers: &mut [[f64; BLOCK_LEN]; 3], found: SegmentPosition, run: &mut [u8]| {
        let Some((segment, position)) = found.inside() else { return run.fill(0) };
        let num_kept = segments.max_length.saturating_sub(position).min(run.len() / row_bytes);
        let (kept, dropped) = run.split_at_mut(num_kept * row_bytes);
        dropped.fill(0);
        let first = (offsets[segment] as usize + position) * width;
        let mut summaries = summaries[segment * width..][..width].iter().cycle();
        let [results, buffer, other] = buffers;
        for (elements, block) in blocks(kept, dtype) {
            let piece = Patch { rows: 0..1, columns: first + elements.start..first + elements.end };
            let results = &mut results[..elements.len()];
            let grads = grad.as_ref().map(|grad| piece.of(grad, other));
            let inputs = piece.of(values, buffer).iter().zip(&mut summaries).enumerate();
            for (result, (index, (value, [first, sum]))) in results.iter_mut().zip(inputs) {
                *result = grads.map_or_else(
                    || exp(value - first) / sum,
                    |grads| (grads[index] - first) * value,
                );
            }
            f64::narrow(results, dtype, block);
        }
    };
    fill_by_position(output, &offsets, || [[0.0; BLOCK_LEN]; 3], fill);
    Ok(())
}
