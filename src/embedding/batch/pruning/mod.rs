//! The maps of `csrc/embedding/batch/pruning.cuh`, and FBGEMM's ops that fill and read them.

#[allow(unsafe_code)]
mod cuda;

use std::borrow::Cow;
use std::ops::Range;

use super::{Bags, NO_ROW, PADDING, count_features};
use crate::common::check;
use crate::common::hash::{mix, mix_narrow, probes};
use crate::common::offsets::{SegmentPosition, clamped};
use crate::cuda::{Indices, declarations};
use crate::error::{Result, ensure, invalid};
use crate::list;
use crate::torch::{DType, Device, InPlace, MaybeCopied, Op, Tensor, op, parallel};

declarations!("embedding/batch/pruning.cuh");

pub const LOOK_UP_IN_ARRAY: Op = op!(
    "pruned_array_lookup(Tensor indices, Tensor offsets, Tensor index_remappings, \
     Tensor index_remappings_offsets) -> Tensor",
    look_up_in_array,
);
pub const LOOK_UP_HASHED: Op = op!(
    "pruned_hashmap_lookup(Tensor indices, Tensor offsets, Tensor hash_table, \
     Tensor hash_table_offsets) -> Tensor",
    look_up_hashed,
);
pub const INSERT: Op = op!(
    "pruned_hashmap_insert(Tensor indices, Tensor dense_indices, Tensor offsets, \
     Tensor(a!) hash_table, Tensor hash_table_offsets) -> ()",
    insert,
);

/// A search misses the CPU's caches, so it counts as moving this much.
const SEARCH_BYTES: usize = 128;

/// The maps of all features, once they are checked.
pub struct Maps<'a> {
    /// They are one stride apart.
    entries: MaybeCopied<'a>,
    /// Feature `t` has the entries from `bounds[t * step]` to the next bound.
    bounds: &'a Tensor,
    step: usize,
    is_hashed: bool,
}

impl<'a> Maps<'a> {
    /// Hashed entries are `[slots, 2]`, and the others a vector. The caller has checked `bounds`.
    pub fn new(
        (name, entries): (&str, &'a Tensor),
        is_hashed: bool,
        (bounds, step): (&'a Tensor, usize),
    ) -> Result<Self> {
        check::rank(name, entries, 1 + usize::from(is_hashed))?;
        if is_hashed {
            check::sizes(name, entries, &[entries.sizes()[0], 2])?;
        }
        let entries = check::flat_indices(name, entries, bounds.device())?;
        Ok(Self { entries, bounds, step, is_hashed })
    }

    pub fn on_device(&self, num_features: usize) -> Pruning {
        let bounds = |first| Indices::of(self.bounds).skip(first).every(self.step, num_features);
        Pruning {
            entries: Indices::of(&self.entries),
            firsts: bounds(0),
            ends: bounds(1),
            is_hashed: self.is_hashed,
        }
    }

    /// Returns each id's row, in the dtype of the ids. An id outside all bags gets none.
    pub fn rows_of(&self, bags: Bags) -> Result<Tensor> {
        let mut rows = Tensor::empty(bags.ids.sizes(), bags.ids.dtype(), bags.ids.device())?;
        match rows.device() {
            _ if rows.is_empty() => {}
            Device::Cpu => {
                let (ids, starts, bounds) =
                    (bags.ids.indices()?, starts_of(bags)?, self.bounds.indices()?);
                let entries = Entries::of(&self.entries)?;
                parallel::fill_indices(&mut rows, SEARCH_BYTES, |position| {
                    let feature = SegmentPosition::of(position, &starts).segment;
                    feature.map_or(NO_ROW, |it| {
                        self.row_of(&entries, self.range(&bounds, it), ids[position])
                    })
                });
            }
            Device::Cuda(gpu) => {
                cuda::rows(gpu, self.on_device(bags.num_features), bags, &mut rows)?
            }
        }
        Ok(rows)
    }

    fn range(&self, bounds: &[i64], feature: usize) -> Range<usize> {
        let first = feature * self.step;
        clamped(bounds[first], bounds[first + 1], self.entries.numel() >> u32::from(self.is_hashed))
    }

    fn row_of(&self, entries: &Entries, map: Range<usize>, id: i64) -> i64 {
        match self.is_hashed {
            _ if map.is_empty() => id,
            true => match slot_of(id, map, |slot| entries.at(2 * slot)) {
                Some(slot) if entries.at(2 * slot) != PADDING => entries.at(2 * slot + 1),
                _ => NO_ROW,
            },
            false if (id as usize) < map.len() => entries.at(map.start + id as usize),
            false => NO_ROW,
        }
    }
}

/// A map may be far larger than a batch, so it is read where it is.
enum Entries<'a> {
    Narrow(&'a [i32]),
    Wide(Cow<'a, [i64]>),
}

impl<'a> Entries<'a> {
    fn of(tensor: &'a Tensor) -> Result<Self> {
        match tensor.dtype() == DType::I32 && tensor.is_contiguous() {
            true => Ok(Self::Narrow(tensor.elements())),
            false => tensor.indices().map(Self::Wide),
        }
    }

    fn at(&self, index: usize) -> i64 {
        match self {
            Self::Narrow(entries) => entries[index].into(),
            Self::Wide(entries) => entries[index],
        }
    }
}

/// Returns the slot that holds the id, or else the empty one where it belongs.
fn slot_of(id: i64, map: Range<usize>, held_at: impl Fn(usize) -> i64) -> Option<usize> {
    let hash = i32::try_from(id).map_or_else(|_| mix(id as u64), |id| mix_narrow(id as u32).into());
    let mut slots = probes(hash as usize % map.len(), map.len()).map(|slot| map.start + slot);
    slots.find(|&slot| [id, PADDING].contains(&held_at(slot)))
}

/// The position of each feature's first id, and then the last one's end.
fn starts_of(bags: Bags) -> Result<Vec<i64>> {
    let offsets = bags.offsets.indices()?;
    list::collect((0..=bags.num_features).map(|feature| offsets[feature * bags.batch_size]))
}

pub fn look_up_in_array(
    ids: &Tensor,
    offsets: &Tensor,
    rows: &Tensor,
    bounds: &Tensor,
) -> Result<Tensor> {
    let bags = bags_of(ids, offsets, ("index_remappings_offsets", bounds))?;
    Maps::new(("index_remappings", rows), false, (bounds, 1))?.rows_of(bags)
}

pub fn look_up_hashed(
    ids: &Tensor,
    offsets: &Tensor,
    pairs: &Tensor,
    bounds: &Tensor,
) -> Result<Tensor> {
    let bags = bags_of(ids, offsets, ("hash_table_offsets", bounds))?;
    Maps::new(("hash_table", pairs), true, (bounds, 1))?.rows_of(bags)
}

fn bags_of<'a>(
    ids: &'a Tensor,
    offsets: &'a Tensor,
    (name, bounds): (&str, &Tensor),
) -> Result<Bags<'a>> {
    Bags::new(ids, offsets, count_features(name, bounds, 1, ids.device())?, ids.device())
}

/// The order of the ids decides their slots, so it runs on the host. If it fails, it writes nothing.
#[allow(unsafe_code)]
pub fn insert(
    ids: &Tensor,
    rows: &Tensor,
    offsets: &Tensor,
    pairs: &InPlace,
    bounds: &Tensor,
) -> Result<()> {
    let bags = bags_of(ids, offsets, ("hash_table_offsets", bounds))?;
    check::indices("dense_indices", rows, ids.device())?;
    check::sizes("dense_indices", rows, ids.sizes())?;
    check::writable("hash_table", pairs)?;
    let maps = Maps::new(("hash_table", pairs), true, (bounds, 1))?;
    let (ids, rows, bounds) =
        (super::on_host(ids)?, super::on_host(rows)?, super::on_host(bounds)?);
    let starts = starts_of(Bags { offsets: &offsets.to_host()?, ..bags })?;
    let mut copy = pairs.to_host()?.copy_as(DType::I64)?;
    let (entries, is_wide) = (copy.elements_mut::<i64>(), pairs.dtype() == DType::I64);

    for (feature, ends) in starts.windows(2).enumerate() {
        let map = maps.range(&bounds, feature);
        let positions = clamped(ends[0], ends[1], ids.len()).filter(|_| !map.is_empty());
        for pair @ [id, _] in
            positions.map(|at| [ids[at], rows[at]]).filter(|pair| pair[1] != NO_ROW)
        {
            ensure!(
                id != PADDING && (is_wide || pair.iter().all(|&it| i32::try_from(it).is_ok())),
                "an id must not be -1, and it and its row must fit hash_table's dtype, got {pair:?}"
            );
            let slot = slot_of(id, map.clone(), |slot| entries[2 * slot]).ok_or_else(|| {
                invalid!("table {feature} must have a slot for each id, got only {}", map.len())
            })?;
            entries[2 * slot..][..2].copy_from_slice(&pair);
        }
    }
    // SAFETY: the slices have been read for the last time.
    unsafe { pairs.overwrite_with(&copy) }
}
