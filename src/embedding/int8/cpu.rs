//! The arithmetic of `csrc/embedding/int8.cu`, a block of columns at a time.

use std::ops::Range;

use bytemuck::{bytes_of, pod_read_unaligned};
use half::f16;
use multiversion::multiversion;

use super::{Formula, Layout, RangePlace};
use crate::embedding::format::{RANGE_BYTES, ScaleAndBias};
use crate::error::Result;
use crate::number::Wide;
use crate::torch::{DType, Tensor, parallel};

const BLOCK: usize = 256;
const LANES: usize = 16;

pub fn encode(floats: &Tensor, layout: Layout, formula: Formula, bytes: &mut Tensor) -> Result<()> {
    let (dtype, cells) = (floats.dtype(), cells(floats, layout)?);
    for_each_row(floats, bytes, |floats, bytes, buffer| {
        for cell in &cells {
            let (floats, bytes) = (&floats[cell.floats.clone()], &mut bytes[cell.bytes.clone()]);
            encode_cell(floats, dtype, formula, bytes, buffer);
        }
    });
    Ok(())
}

pub fn decode(bytes: &Tensor, layout: Layout, floats: &mut Tensor) -> Result<()> {
    let (dtype, cells) = (floats.dtype(), cells(floats, layout)?);
    for_each_row(bytes, floats, |bytes, floats, buffer| {
        for cell in &cells {
            let (bytes, floats) = (&bytes[cell.bytes.clone()], &mut floats[cell.floats.clone()]);
            decode_cell(bytes, layout.place, dtype, floats, buffer);
        }
    });
    Ok(())
}

/// A feature's bytes in a row of each tensor.
struct Cell {
    floats: Range<usize>,
    bytes: Range<usize>,
}

fn cells(floats: &Tensor, layout: Layout) -> Result<Vec<Cell>> {
    let whole_row = || Ok(Vec::from_iter(Some(0..floats.sizes()[floats.rank() - 1])));
    let columns = layout.columns.map_or_else(whole_row, |columns| columns.on_host())?;
    let (size, range_bytes) = (floats.dtype().size(), layout.place.bytes());
    let cell = |(feature, Range { start, end })| Cell {
        floats: start * size..end * size,
        bytes: start + feature * range_bytes..end + (feature + 1) * range_bytes,
    };
    Ok(columns.into_iter().enumerate().map(cell).collect())
}

fn for_each_row(
    source: &Tensor,
    target: &mut Tensor,
    convert: impl Fn(&[u8], &mut [u8], &mut [f32]) + Sync,
) {
    let row_bytes = |rows: &Tensor| rows.sizes()[rows.rank() - 1] * rows.dtype().size();
    let (source_bytes, target_bytes) = (row_bytes(source), row_bytes(target));
    let (source, target) = (source.bytes(), target.bytes_mut());
    let task_len = parallel::task_len(target.len() / target_bytes, source_bytes + target_bytes);
    parallel::for_each(target.chunks_mut(task_len * target_bytes).enumerate(), |(task, rows)| {
        let mut buffer = [0.0; BLOCK];
        for (row, target) in (task * task_len..).zip(rows.chunks_mut(target_bytes)) {
            convert(&source[row * source_bytes..][..source_bytes], target, &mut buffer);
        }
    });
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn encode_cell(
    floats: &[u8],
    dtype: DType,
    formula: Formula,
    bytes: &mut [u8],
    buffer: &mut [f32],
) {
    let blocks = floats.chunks(BLOCK * dtype.size());
    let mut extremes = Extremes::NONE;
    blocks.clone().for_each(|block| extremes.include(f32::widened(dtype, block, buffer)));
    let (low, high) = if floats.is_empty() { (0.0, 0.0) } else { extremes.of_all_lanes() };

    // Adding zero makes one of the two zeros, whichever the minimum has met first.
    let bias = low + 0.0;
    let extent = high + 0.0 - bias;
    let scale = extent / 255.0;
    let inverse = match formula {
        Formula::OfTables => 255.0 / (extent + 1e-20),
        Formula::OfLookups => 255.0 / (scale * 255.0 + 1e-8),
    };
    let (codes, range) = bytes.split_at_mut(bytes.len() - RANGE_BYTES);
    range.copy_from_slice(bytes_of(&[scale, bias]));
    for (block, codes) in blocks.zip(codes.chunks_mut(BLOCK)) {
        for (code, value) in codes.iter_mut().zip(f32::widened(dtype, block, buffer)) {
            // The addition rounds to the nearest integer, and leaves it in the low bits.
            let clamped = smaller(255.0, larger(0.0, (value - bias) * inverse));
            *code = (clamped + (1 << 23) as f32).to_bits() as u8;
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn decode_cell(
    bytes: &[u8],
    place: RangePlace,
    dtype: DType,
    floats: &mut [u8],
    buffer: &mut [f32],
) {
    let (range, codes) = match place {
        RangePlace::Last => {
            let (codes, range) = bytes.split_at(bytes.len() - RANGE_BYTES);
            (range, codes)
        }
        _ => bytes.split_at(place.bytes()),
    };
    let range = match place {
        RangePlace::FirstAsHalves => {
            ScaleAndBias(pod_read_unaligned::<[f16; 2]>(range).map(f16::to_f32))
        }
        _ => ScaleAndBias::read(range),
    };
    for (codes, floats) in codes.chunks(BLOCK).zip(floats.chunks_mut(BLOCK * dtype.size())) {
        range.decode(codes, buffer);
        f32::narrow(&buffer[..codes.len()], dtype, floats);
    }
}

/// These two ignore a `value` that is NaN, and are one vector instruction each.
#[inline(always)]
fn smaller(so_far: f32, value: f32) -> f32 {
    if value < so_far { value } else { so_far }
}

#[inline(always)]
fn larger(so_far: f32, value: f32) -> f32 {
    if value > so_far { value } else { so_far }
}

/// The lowest and the highest value in each lane of a vector.
struct Extremes([f32; LANES], [f32; LANES]);

impl Extremes {
    const NONE: Self = Self([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);

    #[inline(always)]
    fn include(&mut self, values: &[f32]) {
        let mut include = |vector: &[f32]| {
            for ((low, high), &value) in self.0.iter_mut().zip(&mut self.1).zip(vector) {
                (*low, *high) = (smaller(*low, value), larger(*high, value));
            }
        };
        let (vectors, rest) = values.as_chunks::<LANES>();
        vectors.iter().for_each(|vector| include(vector));
        include(rest);
    }

    #[inline(always)]
    fn of_all_lanes(self) -> (f32, f32) {
        let Self(lows, highs) = self;
        (lows.into_iter().fold(lows[0], smaller), highs.into_iter().fold(highs[0], larger))
    }
}
