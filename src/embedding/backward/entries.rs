//! The entry of each id, as `csrc/embedding/backward/entries.cuh` describes it.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::common::check;
use crate::common::divisor::Divisor;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, MutableIndices, Status, Stream};
use crate::embedding::batch::{BadIds, Batch, Block, Field, Pooling};
use crate::embedding::faults::{PADDING, Repaired};
use crate::embedding::segments::DeviceSegments;
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Source {
    pub piece: u32,
    pub factor: f32,
}

/// How the gradient is read.
#[derive(Clone, Copy)]
pub struct Pieces {
    /// Between its rows, in elements.
    pub stride: usize,
    /// How many elements of any tensor may be loaded at once.
    pub width: usize,
}

pub struct Entries {
    pub keys: Tensor,
    /// int64 for whole [`Source`]s, and int32 for pieces alone, which sort faster.
    sources: Tensor,
}

#[repr(C)]
pub struct DeviceEntries {
    keys: Indices,
    sources: *const u8,
    has_factors: bool,
}

impl Entries {
    /// In the order of the ids. The ids of a feature that is not `wanted` get no row.
    pub fn of(
        batch: &Batch,
        pieces: Pieces,
        sample_weights: Option<&Tensor>,
        wanted: Option<&Tensor>,
    ) -> Result<Self> {
        check::countable("indices", batch.bags.ids)?;
        if let Some(wanted) = wanted {
            check::indices("feature_requires_grad", wanted, batch.device)?;
            check::sizes("feature_requires_grad", wanted, &[batch.num_features])?;
        }
        let new = |is_wide| {
            let dtype = if is_wide { DType::I64 } else { DType::I32 };
            Tensor::empty(batch.bags.ids.sizes(), dtype, batch.device)
        };
        let mut entries = Self {
            keys: new(batch.shape.num_rows > i32::MAX as usize)?,
            sources: new(sample_weights.is_some() || batch.shape.pooling == Pooling::Mean)?,
        };
        match batch.device {
            _ if entries.keys.is_empty() => {}
            Device::Cpu => entries.fill_on_cpu(batch, pieces, sample_weights, wanted)?,
            Device::Cuda(gpu) => entries.fill_on_gpu(gpu, batch, pieces, sample_weights, wanted)?,
        }
        Ok(entries)
    }

    pub fn sorted(self, num_rows: usize) -> Result<Self> {
        let (keys, sources) = Sort::up_to(&self.keys, num_rows as u64).pairs(&self.sources)?;
        Ok(Self { keys, sources })
    }

    fn has_factors(&self) -> bool {
        self.sources.dtype() == DType::I64
    }

    pub fn on_device(&self) -> DeviceEntries {
        let (keys, sources) = (Indices::of(&self.keys), self.sources.as_ptr());
        DeviceEntries { keys, sources, has_factors: self.has_factors() }
    }

    /// Of CPU tensors: the source at a position.
    pub fn sources(&self) -> impl Fn(usize) -> Source + Sync {
        let (words, has_factors) = (cast_slice::<_, u32>(self.sources.bytes()), self.has_factors());
        move |position| match has_factors {
            true => Source {
                piece: words[2 * position],
                factor: f32::from_bits(words[2 * position + 1]),
            },
            false => Source { piece: words[position], factor: 1.0 },
        }
    }

    fn fill_on_cpu(
        &mut self,
        batch: &Batch,
        pieces: Pieces,
        sample_weights: Option<&Tensor>,
        wanted: Option<&Tensor>,
    ) -> Result<()> {
        let shape = batch.shape;
        let Repaired { ids, offsets, blocks, .. } = Repaired::of(batch)?;
        let (first_rows, wanted) =
            (batch.field_on_host(Field::FirstRows)?, wanted.map(Tensor::indices).transpose()?);
        let weights = sample_weights.map(Tensor::elements::<f32>);

        let (has_wide_keys, has_factors) = (self.keys.dtype() == DType::I64, self.has_factors());
        let (keys, sources) = (self.keys.bytes_mut(), self.sources.bytes_mut());
        let mut set = |position: usize, key: i64, source: Source| {
            match has_wide_keys {
                true => cast_slice_mut(keys)[position] = key,
                false => cast_slice_mut(keys)[position] = key as i32,
            }
            match has_factors {
                true => cast_slice_mut(sources)[position] = source,
                false => cast_slice_mut(sources)[position] = source.piece,
            }
        };
        (0..ids.len()).for_each(|position| set(position, shape.num_rows as i64, Source::zeroed()));

        for Block { feature, bags, dim, start } in blocks {
            let is_wanted = wanted.as_ref().is_none_or(|wanted| wanted[feature] != 0);
            let Some(start) = start.filter(|_| is_wanted) else { continue };
            let stride = if batch.segments.is_some() { dim } else { pieces.stride };
            for (sample, bag) in bags.enumerate() {
                let positions = offsets[bag] as usize..offsets[bag + 1] as usize;
                let share =
                    if shape.pooling == Pooling::Mean { 1.0 / positions.len() as f32 } else { 1.0 };
                for position in positions.filter(|&position| ids[position] != PADDING) {
                    let element = match shape.pooling {
                        Pooling::None => position * stride,
                        _ => start + sample * stride,
                    };
                    let piece = (element >> pieces.width.ilog2()) as u32;
                    let factor = weights.map_or(1.0, |weights| weights[position]) * share;
                    set(position, first_rows[feature] + ids[position], Source { piece, factor });
                }
            }
        }
        Ok(())
    }

    fn fill_on_gpu(
        &mut self,
        gpu: i32,
        batch: &Batch,
        pieces: Pieces,
        sample_weights: Option<&Tensor>,
        wanted: Option<&Tensor>,
    ) -> Result<()> {
        let field = |field| batch.field(field).map(|row| Indices::of(&row));
        let segments = batch.segments.map(|segments| segments.on_device(batch.num_features));
        let args = EntriesArgs {
            ids: Indices::of(batch.bags.ids),
            offsets: Indices::of(batch.bags.offsets),
            dim_offsets: field(Field::DimOffsets)?,
            first_rows: field(Field::FirstRows)?,
            rows_per_table: field(Field::RowsPerTable)?,
            wanted: Indices::optional(wanted),
            segments: segments.unwrap_or_default(),
            batch_size: batch.bags.batch_size.into(),
            sample_weights: cuda::optional_input(sample_weights),
            has_factors: self.has_factors(),
            keys: MutableIndices::of(&mut self.keys),
            sources: self.sources.as_mut_ptr(),
            num_rows: batch.shape.num_rows,
            gradient_stride: pieces.stride,
            piece_shift: pieces.width.ilog2(),
            pooling: batch.shape.pooling,
            bad_ids: batch.bad_ids,
        };
        // SAFETY: all are on `gpu`, with an entry for each id or feature. The kernel checks contents.
        unsafe { cuda::launch(gpu, serrate_entries, &args) }
    }
}

#[repr(C)]
struct EntriesArgs {
    ids: Indices,
    offsets: Indices,
    dim_offsets: Indices,
    first_rows: Indices,
    rows_per_table: Indices,
    wanted: Indices,
    segments: DeviceSegments,
    batch_size: Divisor,
    sample_weights: *const u8,
    keys: MutableIndices,
    sources: *mut u8,
    num_rows: usize,
    gradient_stride: usize,
    piece_shift: u32,
    has_factors: bool,
    pooling: Pooling,
    bad_ids: BadIds,
}

const _: () = assert!(size_of::<EntriesArgs>() == 376);

unsafe extern "C" {
    fn serrate_entries(args: &EntriesArgs, stream: Stream) -> Status;
}
