//! Moves rows between the cache and their tables.

#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::Exchanges;
use super::tags::{Tags, WAYS};
use crate::common::check;
use crate::embedding::batch::count_features;
use crate::embedding::tables::{Format, MAX_DIM, Slots, Storage};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, MaybeCopied, Tensor};

/// FBGEMM's tensors that tell which table a row belongs to.
pub struct Directory<'a> {
    first_rows: &'a Tensor,
    /// Each row has a feature of its table, as int32.
    features: MaybeCopied<'a>,
    dim_offsets: &'a Tensor,
}

/// The tensors of one part of all cached tables: the weights, or one of their states.
pub struct PartTensors<'a> {
    pub tables: &'a InPlace,
    /// Each feature's table begins this many elements into `tables`.
    pub starts: &'a Tensor,
    pub cached: &'a InPlace,
}

/// The same part, once it is checked.
struct Part<'a> {
    tables: Storage<'a>,
    format: Format,
    starts: &'a Tensor,
    cache: Slots<'a>,
}

/// All that holds the cached tables' rows, in the tables and in the cache.
pub struct Store<'a> {
    directory: Directory<'a>,
    parts: Vec<Part<'a>>,
    width: usize,
    /// With a seed, rows are rounded at random on their way back.
    seed: Option<&'a Tensor>,
}

impl<'a> Directory<'a> {
    pub fn new(
        first_rows: &'a Tensor,
        features: &'a Tensor,
        dim_offsets: &'a Tensor,
        on: Device,
    ) -> Result<Self> {
        count_features("cache_hash_size_cumsum", first_rows, 1, on)?;
        check::indices("cache_index_table_map", features, on)?;
        check::indices("D_offsets", dim_offsets, on)?;
        check::sizes("D_offsets", dim_offsets, first_rows.sizes())?;
        Ok(Self { first_rows, features: features.contiguous_as(DType::I32)?, dim_offsets })
    }
}

impl<'a> Store<'a> {
    pub fn new(
        directory: Directory<'a>,
        parts: impl IntoIterator<Item = PartTensors<'a>>,
        tags: &Tags,
        seed: Option<&'a Tensor>,
    ) -> Result<Self> {
        let (device, num_locations) = (directory.first_rows.device(), tags.num_sets() * WAYS);
        let mut store = Self { directory, parts: Vec::new(), width: 0, seed };
        for PartTensors { tables, starts, cached } in parts {
            check::indices("weights_offsets", starts, device)?;
            check::sizes("weights_offsets", starts, &[store.directory.first_rows.numel() - 1])?;
            if store.parts.is_empty() {
                store.width = cached.sizes().last().copied().unwrap_or(0);
                let width = store.width;
                ensure!(
                    width <= MAX_DIM,
                    "lxu_cache_weights must have at most {MAX_DIM} columns, got {width}"
                );
            }
            check::sizes("lxu_cache_weights", cached, &[num_locations, store.width])?;
            store.parts.push(Part {
                tables: Storage::of_one("weights", tables, Format::TRAINABLE, device)?,
                format: Format::of("weights", tables, Format::TRAINABLE)?,
                starts,
                cache: Slots::to_write("lxu_cache_weights", cached, Format::FLOATS, device)?,
            });
        }
        seed.map_or(Ok(()), |seed| check::counter("seed", seed, device))?;
        Ok(store)
    }

    /// The number of rows in all cached tables.
    pub fn num_rows(&self) -> usize {
        self.directory.features.numel()
    }

    /// Every row that the tags name goes back to its table, and stays in the cache.
    pub fn write_back(&self, tags: &Tags) -> Result<()> {
        match tags.rows().device() {
            Device::Cpu => cpu::write_back(self, tags),
            Device::Cuda(gpu) => cuda::write_back(gpu, self, tags),
        }
    }

    /// Calls `commit` after the last allocation and before the first move, so that running out of
    /// memory leaves every row where the tags say.
    pub(super) fn exchange(
        &self,
        exchanges: &Exchanges,
        commit: impl Fn() -> Result<()>,
    ) -> Result<()> {
        match exchanges.rows.device() {
            Device::Cpu => cpu::exchange(self, exchanges, commit),
            Device::Cuda(gpu) => cuda::exchange(gpu, self, exchanges, commit),
        }
    }
}
