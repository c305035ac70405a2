//! Finds each id's row as `csrc/embedding/lookup/sources.cuh` does, and reads any format.

use std::borrow::Cow;

use multiversion::multiversion;

use crate::common::number::Wide;
use crate::common::prefetch::prefetch_front;
use crate::embedding::cache::tags::CACHE_MISS;
use crate::embedding::lookup::Lookup;
use crate::embedding::tables::{AnyFormat, CpuWeights, StoredRows};
use crate::error::Result;
use crate::torch::{DType, Tensor};

/// How many ids ahead rows are requested from memory.
pub const PREFETCH_DISTANCE: usize = 12;
/// How many columns are decoded at a time, on the stack.
pub const BLOCK: usize = 256;

/// What the sources of all features read.
pub struct CpuSources<'a> {
    lookup: &'a Lookup<'a>,
    weights: CpuWeights<'a>,
    pub ids: Cow<'a, [i64]>,
    locations: Option<Cow<'a, [i64]>>,
}

impl<'a> CpuSources<'a> {
    pub(super) fn of(lookup: &'a Lookup) -> Result<Self> {
        Ok(Self {
            lookup,
            weights: lookup.weights.on_cpu()?,
            ids: lookup.bags.ids.indices()?,
            locations: lookup.cache.as_ref().map(|cache| cache.locations.indices()).transpose()?,
        })
    }

    pub fn of_feature(&self, feature: usize, dim: usize) -> Source<'_> {
        let (table, is_cached) = self.weights.of(feature, dim);
        let cache = self.lookup.cache.as_ref().filter(|_| is_cached).and_then(|cache| {
            let (bytes, width) = (cache.rows.bytes(), cache.rows.sizes()[1]);
            match table.format {
                AnyFormat::Served(format, _) => (format.row_bytes(dim) <= width)
                    .then_some(StoredRows { bytes, stride: width, ..table }),
                AnyFormat::Plain(_) => Some(StoredRows {
                    bytes: if dim <= width { bytes } else { &[] },
                    format: AnyFormat::Plain(cache.format),
                    stride: cache.format.row_bytes(width),
                }),
            }
        });
        let (cache, sample_weights) =
            (cache.zip(self.locations.as_deref()), self.lookup.sample_weights.as_deref());
        Source { dim, ids: &self.ids, table, cache, sample_weights }
    }
}

/// Finds the rows of one feature's ids.
pub struct Source<'a> {
    pub dim: usize,
    pub ids: &'a [i64],
    pub table: StoredRows<'a>,
    /// The cache's rows come with the location of each id.
    pub cache: Option<(StoredRows<'a>, &'a [i64])>,
    pub sample_weights: Option<&'a Tensor>,
}

/// The `len` items of row `index`, if it is inside.
#[inline(always)]
pub fn row_of<T>(items: &[T], len: usize, index: i64) -> Option<&[T]> {
    items.get(usize::try_from(index).ok()?.checked_mul(len)?..)?.get(..len)
}

impl Source<'_> {
    #[inline(always)]
    fn row(&self, position: usize) -> Option<FoundRow<'_>> {
        let id = *self.ids.get(position)?;
        let stored = || Some((row_of(self.table.bytes, self.table.stride, id)?, self.table.format));
        let (bytes, format) = match &self.cache {
            Some((rows, locations)) if locations[position] != i64::from(CACHE_MISS) => {
                let cached = row_of(rows.bytes, rows.stride, locations[position]);
                match rows.format {
                    // The cache of a served table only has copies, so the table decides what exists.
                    AnyFormat::Served(..) => {
                        stored().map(|(own, format)| (cached.unwrap_or(own), format))?
                    }
                    AnyFormat::Plain(_) => (cached?, rows.format),
                }
            }
            _ => stored()?,
        };
        Some(FoundRow { bytes, format, dim: self.dim })
    }

    #[inline(always)]
    pub fn row_with_prefetch(&self, position: usize) -> Option<FoundRow<'_>> {
        if let Some(upcoming) = self.row(position + PREFETCH_DISTANCE) {
            prefetch_front(upcoming.bytes, 4 * BLOCK);
        }
        self.row(position)
    }
}

#[derive(Clone, Copy)]
pub struct FoundRow<'a> {
    bytes: &'a [u8],
    format: AnyFormat,
    dim: usize,
}

impl FoundRow<'_> {
    /// Decodes the values from `column` on.
    #[inline(always)]
    pub fn decode<S: Wide>(self, column: usize, values: &mut [S]) {
        self.format.decode(self.bytes, self.dim, column, values);
    }

    pub fn copy_to(self, dtype: DType, target: &mut [u8]) {
        match self.format.as_dtype() == Some(dtype) {
            true => target.copy_from_slice(&self.bytes[..target.len()]),
            false => convert(self, dtype, target),
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn convert(row: FoundRow, dtype: DType, target: &mut [u8]) {
    let mut buffer = [0.0; BLOCK];
    for (column, target) in (0..).step_by(BLOCK).zip(target.chunks_mut(BLOCK * dtype.size())) {
        let values = &mut buffer[..target.len() / dtype.size()];
        row.decode(column, values);
        f32::narrow(values, dtype, target);
    }
}
