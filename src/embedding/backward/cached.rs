//! The rows that the row cache holds, which the backward pass reads and changes there.

use bytemuck::cast_slice;

use super::Lookup;
use super::cuda::Layout;
use super::storage::{Extent, NUM_PARTS, Place, Storage, TableLayout};
use crate::common::check;
use crate::cuda::{self, Indices, Status, Stream};
use crate::embedding::batch::Batch;
use crate::embedding::cache::{Cells, DeviceTags, HostTags, MISS, Tags};
use crate::embedding::format::Format;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Tensor, Undeclared, parallel};

pub struct Cache<'a> {
    tags: Tags<'a>,
    /// Of each table among the cached ones, or negative.
    first_rows: &'a Tensor,
    changed: Cells<'a, i32>,
    rows: CachedRows<'a>,
}

/// The default holds no row.
#[derive(Default)]
pub struct CachedRows<'a> {
    /// One for each entry.
    pub locations: Option<Tensor>,
    /// With no extent where a part is not cached.
    pub parts: [Storage<'a>; NUM_PARTS],
    pub width: usize,
}

/// One part of a row, in its table.
pub struct Home<'a> {
    pub storage: &'a Storage<'a>,
    pub place: Place,
    pub row: usize,
    pub dim: usize,
}

impl<'a> CachedRows<'a> {
    /// A copy of the batch's rows that was made earlier, and the location of each id in it.
    pub fn of_kept([rows, locations]: &'a [Undeclared; 2], batch: &Batch) -> Result<Self> {
        let width = batch.shape.max_dim;
        check::sizes("the kept rows", rows, &[batch.bags.ids.numel(), width])?;
        check::indices("their locations", locations, batch.device)?;
        check::sizes("their locations", locations, batch.bags.ids.sizes())?;
        let rows = Storage::of_rows("the kept rows", rows, &[DType::F32], batch.device)?;
        ensure!(rows.is_aligned_for(4), "the kept rows must be aligned to 16 bytes");
        let parts = [rows, Storage::default(), Storage::default()];
        Ok(Self { locations: Some(locations.copy_as(DType::I32)?), parts, width })
    }

    /// Of CPU tensors. Without a cache there are none.
    pub fn locations_on_host(&self) -> &[i32] {
        self.locations.as_ref().map_or(&[], Tensor::elements)
    }

    /// One part of a row: from its location if the cache holds it, and else from its table.
    #[inline(always)]
    pub fn locate(
        &self,
        location: Option<&i32>,
        part: usize,
        home: Home,
    ) -> Option<(*mut [u8], Format)> {
        let cached = &self.parts[part];
        let (storage, place, row) = match location {
            Some(&location @ 0..) if cached.extent != Extent::None => {
                (cached, Place::at(location as usize * self.width), 0)
            }
            _ => (home.storage, home.place, home.row),
        };
        Some((storage.locate(place, row, home.dim)?, storage.format))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Reading,
    /// The keys are sorted, and only the first of a run gets its location.
    Updating,
}

impl<'a> Cache<'a> {
    /// From no tensors, or from the tags, the first rows, the marks of change and each part's rows,
    /// which are empty where it is not cached.
    pub fn of(
        tensors: &'a [Undeclared],
        num_tables: usize,
        device: Device,
    ) -> Result<Option<Self>> {
        let [state, first_rows, changed, weights, momentum1, momentum2] = tensors else {
            let wrong = || invalid!("cache must be six tensors or none, got {}", tensors.len());
            return tensors.is_empty().then_some(None).ok_or_else(wrong);
        };
        let tags = Tags::new(state, device)?;
        check::indices("cache", first_rows, device)?;
        check::sizes("cache", first_rows, &[num_tables])?;
        let changed = Cells::of_ways("cache", changed, tags.num_sets(), device)?;

        let mut rows = CachedRows {
            width: weights.sizes().last().copied().unwrap_or(0),
            ..CachedRows::default()
        };
        let parts =
            [(weights, Format::FLOATS), (momentum1, &[DType::F32]), (momentum2, &[DType::F32])];
        for (number, (part, allowed)) in parts.into_iter().enumerate() {
            if number == 0 || !part.is_empty() {
                check::sizes("lxu_cache_weights", part, &[changed.len(), rows.width])?;
                rows.parts[number] = Storage::of_rows("lxu_cache_weights", part, allowed, device)?;
            }
        }
        Ok(Some(Self { tags, first_rows, changed, rows }))
    }

    pub fn parts(&self) -> &[Storage<'a>] {
        &self.rows.parts
    }

    pub fn is_aligned_for(&self, width: usize) -> bool {
        self.rows.width.is_multiple_of(width)
            && self.rows.parts.iter().all(|part| part.is_aligned_for(width))
    }

    /// The rows of these keys. Those that are to be updated count as changed from now on.
    pub fn rows_of(lookup: &Lookup<'a>, keys: &Tensor, purpose: Purpose) -> Result<CachedRows<'a>> {
        let Some(cache) = &lookup.cache else { return Ok(CachedRows::default()) };
        let changed = if purpose == Purpose::Updating { cache.changed } else { Cells::default() };
        let mut locations = Tensor::empty(keys.sizes(), DType::I32, keys.device())?;
        match keys.device() {
            Device::Cpu => cache.locate_on_cpu(lookup, keys, changed, locations.elements_mut())?,
            Device::Cuda(gpu) => {
                let args = LocationsArgs {
                    keys: Indices::of(keys),
                    layout: Layout::of(lookup),
                    first_rows: Indices::of(cache.first_rows),
                    tags: cache.tags.on_device(),
                    changed,
                    locations: locations.as_mut_ptr(),
                };
                // SAFETY: there is a first row for each table, and a location for each key.
                unsafe { cuda::launch(gpu, serrate_entry_locations, &args) }?;
            }
        }
        Ok(CachedRows { locations: Some(locations), ..cache.rows })
    }

    fn locate_on_cpu(
        &self,
        lookup: &Lookup,
        keys: &Tensor,
        changed: Cells<i32>,
        locations: &mut [i32],
    ) -> Result<()> {
        let (keys, first_rows, tags) =
            (keys.indices()?, self.first_rows.indices()?, self.tags.on_host());
        let tables: &[TableLayout] = cast_slice(lookup.tables.bytes());
        let no_key = lookup.batch.shape.num_rows as i64;
        parallel::fill(locations, HostTags::SEARCH_BYTES, |position| {
            let key = keys[position];
            if key == no_key || changed.exist() && keys[..position].ends_with(&[key]) {
                return MISS;
            }
            let table = TableLayout::number_of(tables, key);
            match first_rows[table] {
                first_row @ 0.. => tags.locate(first_row + key - tables[table].first_row),
                _ => MISS,
            }
        });
        // SAFETY: the marks are a buffer of the module's own, which is no other argument.
        locations.iter().for_each(|&location| unsafe { changed.update(location as usize, |_| 1) });
        Ok(())
    }
}

#[repr(C)]
struct LocationsArgs<'a> {
    keys: Indices,
    layout: Layout,
    first_rows: Indices,
    tags: DeviceTags,
    changed: Cells<'a, i32>,
    locations: *mut u8,
}

const _: () = assert!(size_of::<LocationsArgs>() == 152);

unsafe extern "C" {
    fn serrate_entry_locations(args: &LocationsArgs, stream: Stream) -> Status;
}
