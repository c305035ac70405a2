//! Moves rows between the cache and their tables.

mod cpu;
mod cuda;

use super::assign::Exchanges;
use super::tags::{Tags, WAYS};
use crate::common::check;
use crate::embedding::backward::{MAX_DIM, Storage};
use crate::embedding::bags;
use crate::embedding::format::Format;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, MaybeCopied, Tensor};

/// FBGEMM's tensors that tell whose a row is.
pub struct Directory<'a> {
    first_rows: &'a Tensor,
    /// Of each row, as int32.
    features: MaybeCopied<'a>,
    dim_offsets: &'a Tensor,
}

/// The weights of all cached tables, or one of their states.
struct Part<'a> {
    tables: Storage<'a>,
    /// Per feature, in elements of `tables`.
    starts: &'a Tensor,
    cache: Storage<'a>,
}

/// Where the rows are, in their tables and in the cache.
pub struct Store<'a> {
    directory: Directory<'a>,
    parts: Vec<Part<'a>>,
    width: usize,
    /// With one, rows are rounded at random on their way back.
    seed: Option<&'a Tensor>,
}

impl<'a> Directory<'a> {
    pub fn new([first_rows, features, dim_offsets]: [&'a Tensor; 3], on: Device) -> Result<Self> {
        bags::count_features("cache_hash_size_cumsum", first_rows, 1, on)?;
        check::indices("cache_index_table_map", features, on)?;
        check::indices("D_offsets", dim_offsets, on)?;
        check::sizes("D_offsets", dim_offsets, first_rows.sizes())?;
        Ok(Self { first_rows, features: features.contiguous_as(DType::I32)?, dim_offsets })
    }
}

impl<'a> Store<'a> {
    /// Each part is its tables, where each feature's begins, and its rows in the cache.
    pub fn new(
        directory: Directory<'a>,
        parts: impl IntoIterator<Item = (&'a InPlace, &'a Tensor, &'a InPlace)>,
        tags: &Tags,
        seed: Option<&'a Tensor>,
    ) -> Result<Self> {
        let (device, num_locations) = (directory.first_rows.device(), tags.num_sets() * WAYS);
        let mut store = Self { directory, parts: Vec::new(), width: 0, seed };
        for (tables, starts, cache) in parts {
            check::indices("weights_offsets", starts, device)?;
            check::sizes("weights_offsets", starts, &[store.directory.first_rows.numel() - 1])?;
            if store.parts.is_empty() {
                store.width = cache.sizes().last().copied().unwrap_or(0);
                let width = store.width;
                ensure!(
                    width <= MAX_DIM,
                    "lxu_cache_weights must have at most {MAX_DIM} columns, got {width}"
                );
            }
            check::sizes("lxu_cache_weights", cache, &[num_locations, store.width])?;
            store.parts.push(Part {
                tables: Storage::of_rows("weights", tables, Format::TRAINABLE, device)?,
                starts,
                cache: Storage::of_rows("lxu_cache_weights", cache, Format::FLOATS, device)?,
            });
        }
        seed.map_or(Ok(()), |seed| check::counter("seed", seed, device))?;
        Ok(store)
    }

    /// Of all cached tables.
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
    pub fn exchange(&self, exchanges: &Exchanges, commit: impl Fn() -> Result<()>) -> Result<()> {
        match exchanges.rows.device() {
            Device::Cpu => cpu::exchange(self, exchanges, commit),
            Device::Cuda(gpu) => cuda::exchange(gpu, self, exchanges, commit),
        }
    }
}
