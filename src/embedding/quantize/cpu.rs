//! Does the arithmetic of `csrc/embedding/quantize/int8.cu`, a row at a time.

use std::iter;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice_mut};
use multiversion::multiversion;

use super::{Coding, Formula, RangePosition};
use crate::common::number::{BLOCK_LEN, Wide};
use crate::embedding::tables::{RANGE_BYTES, ScaleAndBias};
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Tensor, parallel};

const LANES: usize = 8;

pub fn encode(floats: &Tensor, coding: Coding, formula: Formula, bytes: &mut Tensor) -> Result<()> {
    let rows = RowShape::new(floats, coding)?;
    for_each_task(floats, bytes, rows.buffer_len(1), |floats, buffer, bytes| {
        encode_rows(&rows, floats, formula, buffer, bytes);
    })
}

pub fn decode(bytes: &Tensor, coding: Coding, floats: &mut Tensor) -> Result<()> {
    let rows = RowShape::new(floats, coding)?;
    for_each_task(bytes, floats, rows.buffer_len(rows.per_block()), |bytes, buffer, floats| {
        decode_rows(&rows, bytes, coding.position, buffer, floats);
    })
}

/// The shape that every row has in the two tensors.
struct RowShape {
    dtype: DType,
    num_floats: usize,
    num_bytes: usize,
    features: Vec<CodedFeature>,
}

/// A feature's elements in a row of each tensor.
struct CodedFeature {
    floats: Range<usize>,
    bytes: Range<usize>,
}

impl RowShape {
    fn new(floats: &Tensor, coding: Coding) -> Result<Self> {
        let (num_floats, range_bytes) =
            (floats.sizes()[floats.rank() - 1], coding.position.bytes());
        let whole_row = || Ok(Vec::from_iter(Some(0..num_floats)));
        let columns = coding.columns.map_or_else(whole_row, |columns| columns.on_host())?;
        let coded = |(feature, Range { start, end })| CodedFeature {
            floats: start..end,
            bytes: start + feature * range_bytes..end + (feature + 1) * range_bytes,
        };
        Ok(Self {
            dtype: floats.dtype(),
            num_floats,
            num_bytes: num_floats + columns.len() * range_bytes,
            features: list::of(columns.into_iter().enumerate().map(coded))?,
        })
    }

    /// Only rows of 16-bit floats need a buffer, on their way to or from float32.
    fn buffer_len(&self, num_rows: usize) -> usize {
        if self.dtype == DType::F32 { 0 } else { num_rows * self.num_floats }
    }

    /// Narrow rows are decoded in blocks, so that a feature's checks are made once for many.
    fn per_block(&self) -> usize {
        BLOCK_LEN.div_ceil(self.num_floats)
    }
}

/// Gives `convert` the same whole rows of both tensors, and a buffer of its own between them.
fn for_each_task(
    source: &Tensor,
    target: &mut Tensor,
    buffer_len: usize,
    convert: impl Fn(&[u8], &mut [f32], &mut [u8]) + Sync,
) -> Result<()> {
    let row_bytes = |rows: &Tensor| rows.sizes()[rows.rank() - 1] * rows.dtype().size();
    let (source_bytes, target_bytes) = (row_bytes(source), row_bytes(target));
    let (source, target) = (source.bytes(), target.bytes_mut());
    let task_len = parallel::task_len(target.len() / target_bytes, source_bytes + target_bytes);
    let tasks = target.chunks_mut(task_len * target_bytes).enumerate();
    let new_buffer = |_| list::of(iter::repeat_n(0.0, buffer_len));
    let buffers: Vec<_> = (0..tasks.len()).map(new_buffer).collect::<Result<_>>()?;
    parallel::for_each(tasks.zip(buffers), |((task, rows), mut buffer)| {
        convert(&source[task * task_len * source_bytes..], &mut buffer, rows);
    });
    Ok(())
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn encode_rows(
    rows: &RowShape,
    floats: &[u8],
    formula: Formula,
    buffer: &mut [f32],
    bytes: &mut [u8],
) {
    let float_bytes = rows.num_floats * rows.dtype.size();
    for (row, bytes) in bytes.chunks_exact_mut(rows.num_bytes).enumerate() {
        let floats = &floats[row * float_bytes..][..float_bytes];
        let values = f32::widened(rows.dtype, floats, buffer);
        for feature in &rows.features {
            encode_feature(
                &values[feature.floats.clone()],
                formula,
                &mut bytes[feature.bytes.clone()],
            );
        }
    }
}

#[inline(always)]
fn encode_feature(values: &[f32], formula: Formula, bytes: &mut [u8]) {
    let (low, high) = if values.is_empty() { (0.0, 0.0) } else { extremes(values) };
    // Adding zero makes one of the two zeros, whichever the minimum has met first.
    let bias = low + 0.0;
    let extent = high + 0.0 - bias;
    let scale = extent / 255.0;
    let inverse = match formula {
        Formula::OfTables => 255.0 / (extent + 1e-20),
        Formula::OfLookups => 255.0 / (scale * 255.0 + 1e-8),
    };
    let (codes, range) = bytes.split_at_mut(bytes.len() - RANGE_BYTES);
    range.copy_from_slice(bytes_of(&ScaleAndBias { scale, bias }));
    for (code, value) in codes.iter_mut().zip(values) {
        // The addition rounds to the nearest integer, and leaves it in the low bits.
        let clamped = smaller(255.0, larger(0.0, (value - bias) * inverse));
        *code = (clamped + (1 << 23) as f32).to_bits() as u8;
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn decode_rows(
    rows: &RowShape,
    bytes: &[u8],
    position: RangePosition,
    buffer: &mut [f32],
    floats: &mut [u8],
) {
    let (block_rows, is_wide) = (rows.per_block(), rows.dtype == DType::F32);
    let float_blocks = floats.chunks_mut(block_rows * rows.num_floats * rows.dtype.size());
    for (floats, bytes) in float_blocks.zip(bytes.chunks(block_rows * rows.num_bytes)) {
        let len = floats.len() / rows.dtype.size();
        let values = if is_wide { cast_slice_mut(floats) } else { &mut buffer[..len] };
        for feature in &rows.features {
            let value_rows = values.chunks_exact_mut(rows.num_floats);
            for (values, bytes) in value_rows.zip(bytes.chunks_exact(rows.num_bytes)) {
                let (range, codes) = split_feature(&bytes[feature.bytes.clone()], position);
                range.decode(codes, &mut values[feature.floats.clone()]);
            }
        }
        if !is_wide {
            f32::narrow(&buffer[..len], rows.dtype, floats);
        }
    }
}

#[inline(always)]
fn split_feature(bytes: &[u8], position: RangePosition) -> (ScaleAndBias, &[u8]) {
    match position {
        RangePosition::Last => {
            let (codes, range) = bytes.split_at(bytes.len() - RANGE_BYTES);
            (ScaleAndBias::read(range), codes)
        }
        RangePosition::First => (ScaleAndBias::read(&bytes[..RANGE_BYTES]), &bytes[RANGE_BYTES..]),
        RangePosition::FirstAsHalves => {
            let (range, codes) = bytes.split_at(position.bytes());
            (ScaleAndBias::of_halves(range), codes)
        }
    }
}

/// These two ignore a `value` that is NaN, and are one vector instruction each.
#[inline(always)]
pub fn smaller(so_far: f32, value: f32) -> f32 {
    if value < so_far { value } else { so_far }
}

#[inline(always)]
pub fn larger(so_far: f32, value: f32) -> f32 {
    if value > so_far { value } else { so_far }
}

#[inline(always)]
pub fn extremes(values: &[f32]) -> (f32, f32) {
    (reduce(values, f32::INFINITY, smaller), reduce(values, f32::NEG_INFINITY, larger))
}

/// Folds each lane of a vector on its own, since the compiler may not reorder one of floats.
#[inline(always)]
fn reduce(values: &[f32], identity: f32, pick: impl Fn(f32, f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut lanes = [identity; LANES];
    for vector in vectors {
        lanes = std::array::from_fn(|lane| pick(lanes[lane], vector[lane]));
    }
    let half: [f32; 4] = std::array::from_fn(|lane| pick(lanes[lane], lanes[lane + 4]));
    let of_vectors = pick(pick(half[0], half[2]), pick(half[1], half[3]));
    rest.iter().copied().fold(of_vectors, pick)
}
