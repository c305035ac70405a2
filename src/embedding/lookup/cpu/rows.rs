//! Finds rows as `csrc/embedding/tables.cuh` does, and reads any format.

use std::borrow::Cow;

use half::f16;
use multiversion::multiversion;

use crate::common::number::Wide;
use crate::common::prefetch::prefetch_front;
use crate::embedding::buffer::{PLACED_BEHIND_CACHE, PLACED_ON_DEVICE};
use crate::embedding::cache::MISS;
use crate::embedding::format::{Format, ScaleAndBias};
use crate::embedding::lookup::Lookup;
use crate::embedding::lookup::tables::Tables;
use crate::error::Result;
use crate::torch::{DType, Tensor};

/// How many ids ahead rows are requested from memory.
pub const PREFETCH_DISTANCE: usize = 12;
/// How many columns are decoded at a time, on the stack.
pub const BLOCK: usize = 256;

pub struct Source<'a> {
    tables: &'a Tables<'a>,
    pub ids: Cow<'a, [i64]>,
    starts: Cow<'a, [i64]>,
    placements: Option<Cow<'a, [i64]>>,
    locations: Option<Cow<'a, [i64]>>,
}

impl<'a> Source<'a> {
    pub fn of(Lookup { tables, bags, .. }: &'a Lookup) -> Result<Self> {
        Ok(Self {
            tables,
            ids: bags.ids.indices()?,
            starts: tables.weights_offsets.indices()?,
            placements: tables.placements.map(Tensor::indices).transpose()?,
            locations: tables.cache.as_ref().map(|cache| cache.locations.indices()).transpose()?,
        })
    }

    pub fn table(&self, feature: usize, dim: usize) -> Table<'_> {
        let Tables { format, device, host, cache, sample_weights, .. } = self.tables;
        let placement = self.placements.as_ref().map_or(PLACED_ON_DEVICE, |all| all[feature]);
        let buffer = if placement == PLACED_ON_DEVICE { Some(&**device) } else { host.as_deref() };
        let start = (self.starts[feature] as usize).saturating_mul(format.dtype().size());
        let bytes = buffer.and_then(|buffer| buffer.bytes().get(start..)).unwrap_or_default();

        let cache = cache.as_ref().filter(|_| placement == PLACED_BEHIND_CACHE).map(|cache| {
            let width = cache.rows.sizes()[1];
            let bytes = if dim <= width { cache.rows.bytes() } else { &[] };
            Rows { bytes, format: cache.format, stride: cache.format.row_bytes(width) }
        });
        Table {
            dim,
            ids: &self.ids,
            backing: Rows { bytes, format: *format, stride: format.row_bytes(dim) },
            cache: cache.zip(self.locations.as_deref()),
            sample_weights: sample_weights.as_deref(),
        }
    }
}

/// Up to the end of a buffer, since we are not told where a table ends.
pub struct Rows<'a> {
    pub bytes: &'a [u8],
    pub format: Format,
    stride: usize,
}

pub struct Table<'a> {
    pub dim: usize,
    pub ids: &'a [i64],
    pub backing: Rows<'a>,
    /// With the location of each id.
    pub cache: Option<(Rows<'a>, &'a [i64])>,
    pub sample_weights: Option<&'a Tensor>,
}

/// The `len` items of row `index`, if it is inside.
#[inline(always)]
pub fn row_of<T>(items: &[T], len: usize, index: i64) -> Option<&[T]> {
    items.get(usize::try_from(index).ok()?.checked_mul(len)?..)?.get(..len)
}

impl Table<'_> {
    #[inline(always)]
    fn row(&self, position: usize) -> Option<Row<'_>> {
        let id = *self.ids.get(position)?;
        let (rows, index) = match &self.cache {
            Some((rows, locations)) if locations[position] != i64::from(MISS) => {
                (rows, locations[position])
            }
            _ => (&self.backing, id),
        };
        let bytes = row_of(rows.bytes, rows.stride, index)?;
        Some(Row { bytes, format: rows.format, dim: self.dim })
    }

    #[inline(always)]
    pub fn row_with_prefetch(&self, position: usize) -> Option<Row<'_>> {
        if let Some(upcoming) = self.row(position + PREFETCH_DISTANCE) {
            prefetch_front(upcoming.bytes, 4 * BLOCK);
        }
        self.row(position)
    }
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    bytes: &'a [u8],
    format: Format,
    dim: usize,
}

impl Row<'_> {
    /// The values from `column` on.
    #[inline(always)]
    pub fn decode<S: Wide>(self, column: usize, values: &mut [S]) {
        let dtype = self.format.dtype();
        let bytes = &self.bytes[column * dtype.size()..][..values.len() * dtype.size()];
        // Only float64 rows are added in float64.
        match self.format {
            Format::Int8 => {
                let range = ScaleAndBias::read(&self.bytes[self.dim..]);
                range.decode(bytes, bytemuck::cast_slice_mut(values));
            }
            Format::F8 => {
                let values = bytemuck::cast_slice_mut(values).iter_mut();
                values.zip(bytes).for_each(|(value, &byte)| *value = widen_e4m3(byte));
            }
            _ => S::widen(dtype, bytes, values),
        }
    }

    pub fn copy_to(self, dtype: DType, target: &mut [u8]) {
        match dtype == self.format.dtype() {
            true => target.copy_from_slice(&self.bytes[..target.len()]),
            false => convert(self, dtype, target),
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn convert(row: Row, dtype: DType, target: &mut [u8]) {
    let mut buffer = [0.0; BLOCK];
    for (column, target) in (0..).step_by(BLOCK).zip(target.chunks_mut(BLOCK * dtype.size())) {
        let values = &mut buffer[..target.len() / dtype.size()];
        row.decode(column, values);
        f32::narrow(values, dtype, target);
    }
}

/// Its bits fit those of a float16, whose exponent has a bias that is larger by 8.
#[inline(always)]
fn widen_e4m3(byte: u8) -> f32 {
    let (sign, magnitude) = (u16::from(byte & 0x80), u16::from(byte & 0x7f));
    let scaled = f16::from_bits(sign << 8 | magnitude << 7).to_f32_const();
    if magnitude == 0x7f { f32::NAN } else { scaled * 256.0 }
}
