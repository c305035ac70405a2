//! Finds a batch's rows in the cache, where a lookup reads them and an update changes them.

use super::cells::Cells;
use super::tags::Tags;
use super::{cpu, cuda};
use crate::common::check;
use crate::cuda::{declarations, optional_input};
use crate::embedding::batch::Batch;
use crate::embedding::tables::{
    Buffers, Format, NUM_PARTS, Region, RowSlots, Slots, Storage, TableList, TableSet,
};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Tensor, Undeclared, structure};

declarations!("embedding/cache/rows.cuh");

structure! {
    /// Copies of some rows that override their tables', and each id's slot among them or -1.
    #[derive(Default)]
    pub struct LocatedArgs<'a> {
        pub located_rows: Option<&'a Tensor>,
        pub locations: Option<&'a Tensor>,
    }
}

structure! {
    /// A module's cache, as the backward pass searches it. Without a cache, all are `None`.
    #[derive(Default)]
    pub struct CacheArgs<'a> {
        pub tags: Option<&'a Tensor>,
        /// Each table's first row among the cached ones, or -1.
        pub first_rows: Option<&'a Tensor>,
        pub changed: Option<&'a Undeclared>,
        pub cached_weights: Option<&'a Undeclared>,
        /// A state is cached only if it has a value for each column.
        pub cached_momentum1: Option<&'a Undeclared>,
        pub cached_momentum2: Option<&'a Undeclared>,
    }
}

/// A module's cache, once it is checked.
pub struct RowCache<'a> {
    tags: Tags<'a>,
    first_rows: &'a Tensor,
    changed: Cells<'a, i32>,
    pub parts: [Slots<'a>; NUM_PARTS],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Reading,
    /// The keys are sorted, and only the first of a run is located. Its row counts as changed.
    Updating,
}

impl<'a> RowCache<'a> {
    pub fn of(args: CacheArgs<'a>, tables: &TableSet) -> Result<Option<Self>> {
        let Some(tags) = args.tags else { return Ok(None) };
        let (Some(first_rows), Some(changed), Some(weights)) =
            (args.first_rows, args.changed, args.cached_weights)
        else {
            return Err(invalid!("a cache needs its first_rows, changed and cached_weights"));
        };
        let device = tables.device();
        let tags = Tags::new(tags, device)?;
        check::indices("first_rows", first_rows, device)?;
        check::sizes("first_rows", first_rows, &[tables.num_tables])?;
        let changed = Cells::of_ways("changed", changed, tags.num_sets(), device)?;

        let sizes = [changed.len(), weights.sizes().last().copied().unwrap_or(0)];
        let part = |rows: Option<&'a Undeclared>, allowed| match rows {
            Some(rows) => check::sizes("lxu_cache_weights", rows, &sizes)
                .and_then(|()| Slots::to_write("lxu_cache_weights", rows, allowed, device)),
            None => Ok(Slots::default()),
        };
        let parts = [
            part(Some(weights), Format::FLOATS)?,
            part(args.cached_momentum1, &[DType::F32])?,
            part(args.cached_momentum2, &[DType::F32])?,
        ];
        Ok(Some(Self { tags, first_rows, changed, parts }))
    }

    pub fn rows_of(
        &self,
        keys: &Tensor,
        tables: &TableSet,
        purpose: Purpose,
    ) -> Result<CachedRows<'a>> {
        let Self { tags, first_rows, parts, .. } = self;
        let changed = if purpose == Purpose::Updating { self.changed } else { Cells::default() };
        let mut locations = Tensor::empty(keys.sizes(), DType::I32, keys.device())?;
        let tables = (tables, *first_rows);
        match keys.device() {
            Device::Cpu => cpu::locate_keys(keys, tables, tags, changed, locations.elements_mut())?,
            Device::Cuda(gpu) => {
                cuda::locate_keys(gpu, keys, tables, tags, changed, &mut locations)?
            }
        }
        Ok(CachedRows { locations: Some(locations), parts: *parts })
    }
}

/// The entries' rows that are not to be found in their tables. The default holds none.
#[derive(Default)]
pub struct CachedRows<'a> {
    /// Each entry has one.
    locations: Option<Tensor>,
    parts: [Slots<'a>; NUM_PARTS],
}

impl<'a> CachedRows<'a> {
    /// Takes a float32 copy of the batch's rows, which was made before an update.
    pub fn of_kept(kept: LocatedArgs<'a>, batch: &Batch) -> Result<Option<Self>> {
        let Some((rows, locations)) = kept.located_rows.zip(kept.locations) else {
            return Ok(None);
        };
        check::device("the kept rows", rows, batch.device)?;
        check::dtype("the kept rows", rows, &[DType::F32])?;
        check::sizes("the kept rows", rows, &[batch.bags.ids.numel(), batch.tables.max_dim])?;
        check::contiguous("the kept rows", rows)?;
        ensure!(
            rows.as_ptr().addr().is_multiple_of(16),
            "the kept rows must be aligned to 16 bytes"
        );
        check::indices("locations", locations, batch.device)?;
        check::sizes("locations", locations, batch.bags.ids.sizes())?;
        let parts = [Slots::to_read(rows, Format::F32), Slots::default(), Slots::default()];
        Ok(Some(Self { locations: Some(locations.copy_as(DType::I32)?), parts }))
    }

    pub fn on_device(&self) -> CachedEntries {
        let locations = optional_input(self.locations.as_ref());
        CachedEntries { locations, parts: self.parts.map(|part| part.matrix) }
    }

    /// Returns the entries' locations, which must be on the CPU. Without a cache there are none.
    pub fn locations_on_cpu(&self) -> &[i32] {
        self.locations.as_ref().map_or(&[], Tensor::elements)
    }

    /// Finds one part of a row: at its location if that part is cached, and else in its table.
    #[inline(always)]
    pub fn locate(
        &self,
        part: usize,
        location: Option<&i32>,
        (storage, region, row): (&Storage, &Region, usize),
    ) -> Option<(*mut [u8], Format)> {
        let slots = &self.parts[part];
        match location {
            Some(&slot @ 0..) if !slots.is_empty() => {
                Some((slots.locate(slot as usize, region.dim.into())?, slots.matrix.format))
            }
            _ => Some((storage.locate(region, row)?, region.format())),
        }
    }
}
