//! Makes the entry of each id, as `csrc/embedding/batch/entries.cuh` describes it.

#[allow(unsafe_code)]
mod cuda;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::{Batch, Block, NO_ROW, PoolingMode, Repaired};
use crate::common::check;
use crate::common::sort::{ByTable, Sort};
use crate::cuda::{Indices, declarations};
use crate::embedding::tables::TableSet;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Tensor};

declarations!("embedding/batch/entries.cuh");

/// How the gradient of the output is read.
#[derive(Clone, Copy)]
pub struct GradientLayout {
    /// Its rows are this many elements apart.
    pub stride: usize,
    /// This many elements of any tensor may be loaded at once.
    pub vector_width: usize,
}

pub struct Entries<T = Tensor> {
    pub keys: T,
    /// An int64 is a whole [`GradientSource`]. An int32 is only its vector, and sorts faster.
    pub sources: T,
}

impl<'a> Entries<&'a Tensor> {
    /// Takes entries that an earlier op has made. Their contents are trusted.
    pub fn given(keys: &'a Tensor, sources: &'a Tensor, on: Device) -> Result<Self> {
        for (name, tensor) in [("keys", keys), ("sources", sources)] {
            check::indices(name, tensor, on)?;
            check::contiguous(name, tensor)?;
        }
        check::sizes("sources", sources, keys.sizes())?;
        check::countable("keys", keys)?;
        Ok(Self { keys, sources })
    }

    /// Sorts them by key.
    pub fn sorted(&self, tables: &TableSet) -> Result<Entries> {
        self.sorted_with(tables, None)
    }

    fn sorted_with(&self, tables: &TableSet, by_table: Option<ByTable>) -> Result<Entries> {
        let sort = Sort::up_to(self.keys, tables.no_key as u64).by_table(by_table);
        let (keys, sources) = sort.pairs(self.sources)?;
        Ok(Entries { keys, sources })
    }

    fn has_factors(&self) -> bool {
        self.sources.dtype() == DType::I64
    }

    pub fn on_device(&self) -> EntryList {
        let (keys, sources) = (Indices::of(self.keys), self.sources.as_ptr());
        EntryList { keys, sources, has_factors: self.has_factors() }
    }

    /// Returns the function from a position to its source, for entries on the CPU.
    pub fn source_at(&self) -> impl Fn(usize) -> GradientSource + Sync {
        let (words, has_factors) = (cast_slice::<_, u32>(self.sources.bytes()), self.has_factors());
        move |position| match has_factors {
            true => GradientSource {
                vector: words[2 * position],
                factor: f32::from_bits(words[2 * position + 1]),
            },
            false => GradientSource { vector: words[position], factor: 1.0 },
        }
    }
}

impl Entries {
    /// The key of each id. It is the tables' `no_key` if the id has no row or is not `wanted`.
    pub fn keys_of(batch: &Batch, wanted: Option<&Tensor>) -> Result<Tensor> {
        Ok(Self::of(batch, GradientLayout { stride: 0, vector_width: 1 }, None, wanted)?.keys)
    }

    /// Makes them in the order of the ids. A feature with a zero in `wanted` gets no rows.
    pub fn of(
        batch: &Batch,
        gradient: GradientLayout,
        sample_weights: Option<&Tensor>,
        wanted: Option<&Tensor>,
    ) -> Result<Self> {
        check::countable("indices", batch.bags.ids)?;
        let num_bags = batch.bags.count();
        ensure!(
            num_bags < u32::MAX as usize,
            "there must be fewer than 2^32 - 1 bags, got {num_bags}"
        );
        if let Some(wanted) = wanted {
            check::indices("feature_requires_grad", wanted, batch.device)?;
            check::sizes("feature_requires_grad", wanted, &[batch.tables.num_features])?;
        }
        let new = |is_wide| {
            let dtype = if is_wide { DType::I64 } else { DType::I32 };
            Tensor::empty(batch.bags.ids.sizes(), dtype, batch.device)
        };
        let mut entries = Self {
            keys: new(batch.tables.no_key > i32::MAX as usize)?,
            sources: new(sample_weights.is_some() || batch.pooling == PoolingMode::Mean)?,
        };
        match batch.device {
            _ if entries.keys.is_empty() => {}
            Device::Cpu => entries.fill_on_cpu(batch, gradient, sample_weights, wanted)?,
            Device::Cuda(gpu) => {
                cuda::entries(gpu, batch, gradient, sample_weights, wanted, &mut entries)?
            }
        }
        Ok(entries)
    }

    pub fn borrowed(&self) -> Entries<&Tensor> {
        Entries { keys: &self.keys, sources: &self.sources }
    }

    /// Brings those of each row together. Entries without a row may stay between the tables.
    pub fn in_runs(self, batch: &Batch) -> Result<Self> {
        let Batch { tables, bags, .. } = batch;
        // Only the device knows where the features of a variable batch begin.
        let by_table = batch.segments.is_none().then(|| ByTable {
            starts: Indices::of(bags.offsets).every(bags.batch_size, tables.num_features),
            first_keys: tables.first_keys(),
            max_rows: tables.max_rows_in_turn,
            no_key: tables.no_key,
        });
        self.borrowed().sorted_with(tables, by_table)
    }

    fn fill_on_cpu(
        &mut self,
        batch: &Batch,
        gradient: GradientLayout,
        sample_weights: Option<&Tensor>,
        wanted: Option<&Tensor>,
    ) -> Result<()> {
        let Repaired { ids: rows, offsets, features, blocks, .. } = Repaired::of(batch)?;
        let wanted = wanted.map(Tensor::indices).transpose()?;
        let weights = sample_weights.map(Tensor::elements::<f32>);

        let (has_wide_keys, has_factors) =
            (self.keys.dtype() == DType::I64, self.borrowed().has_factors());
        let (keys, sources) = (self.keys.bytes_mut(), self.sources.bytes_mut());
        let mut set = |position: usize, key: i64, source: GradientSource| {
            match has_wide_keys {
                true => cast_slice_mut(keys)[position] = key,
                false => cast_slice_mut(keys)[position] = key as i32,
            }
            match has_factors {
                true => cast_slice_mut(sources)[position] = source,
                false => cast_slice_mut(sources)[position] = source.vector,
            }
        };
        (0..rows.len()).for_each(|position| {
            set(position, batch.tables.no_key as i64, GradientSource::zeroed())
        });

        for Block { feature, bags, dim, start } in blocks {
            let is_wanted = wanted.as_ref().is_none_or(|wanted| wanted[feature] != 0);
            let Some(start) = start.filter(|_| is_wanted) else { continue };
            let stride = if batch.segments.is_some() { dim } else { gradient.stride };
            for (sample, bag) in bags.enumerate() {
                let positions = offsets[bag] as usize..offsets[bag + 1] as usize;
                let of_mean = if batch.pooling == PoolingMode::Mean {
                    1.0 / positions.len() as f32
                } else {
                    1.0
                };
                for position in positions.filter(|&position| rows[position] != NO_ROW) {
                    let element = match batch.pooling {
                        PoolingMode::None => position * stride,
                        _ => start + sample * stride,
                    };
                    let vector = (element >> gradient.vector_width.ilog2()) as u32;
                    let factor = weights.map_or(1.0, |weights| weights[position]) * of_mean;
                    set(
                        position,
                        features[feature].first_key + rows[position],
                        GradientSource { vector, factor },
                    );
                }
            }
        }
        Ok(())
    }
}
