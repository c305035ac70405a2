//! All threads search. Then the missed ids choose their slots one after the other.

use std::borrow::Cow;
use std::collections::HashMap;

use super::cuda::{Eviction, NARROW_MODULUS, NO_SLOT, VACANT};
use super::{Insertion, Search, hash_of};
use crate::common::hash::probes;
use crate::embedding::keyed::index::SEARCH_BYTES;
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, InPlace, Tensor, parallel};

/// The slots in which one id may be.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Window {
    id: i64,
    identity: i64,
    offset: usize,
    size: usize,
}

struct Windows<'a> {
    search: Search<'a>,
    ids: Vec<i64>,
    local_sizes: Option<Vec<i64>>,
    offsets: Option<Vec<i64>>,
}

pub(super) fn find(search: Search, slots: &mut [i64]) -> Result<()> {
    let (windows, identities) = (Windows::new(search)?, search.identities);
    parallel::fill(slots, SEARCH_BYTES, |position| {
        let window = windows.at(position);
        let found = windows.slots(window).find(|&slot| read(identities, slot) == window.identity);
        found.map_or_else(|| windows.fallback(window), |slot| slot as i64)
    });
    Ok(())
}

/// Returns the evicted slots in ascending order. Nothing changes before all memory is allocated.
pub(super) fn insert(search: Search, insertion: &Insertion, slots: &mut [i64]) -> Result<Tensor> {
    let mut table = Table::new(search, insertion)?;
    parallel::fill(slots, SEARCH_BYTES, |position| table.find(position).unwrap_or(NO_SLOT));
    let misses = list::collect((0..slots.len()).filter(|&position| slots[position] == NO_SLOT))?;
    let claims = table.choose(slots, &misses)?;
    let taken = claims.keys().filter(|&&slot| read(search.identities, slot) != VACANT);
    let mut in_order = list::collect(taken.map(|&slot| slot as i64))?;
    in_order.sort_unstable();
    let mut evicted = Tensor::empty(&[in_order.len()], DType::I64, Device::Cpu)?;
    evicted.elements_mut().copy_from_slice(&in_order);

    for (position, &slot) in slots.iter().enumerate().filter(|(_, slot)| **slot != NO_SLOT) {
        table.note_use(slot as usize, position);
    }
    claims.into_iter().for_each(|(slot, position)| table.install(slot, position));
    let mut num_collisions = 0;
    for position in misses {
        let window = table.windows.at(position);
        if let Some(slot) = table.find(position) {
            table.note_use(slot as usize, position);
            slots[position] = slot;
        } else if table.is_admitted(position) {
            slots[position] = table.windows.fallback(window);
            num_collisions += 1;
        } else {
            table.refresh(table.windows.shared_slot(window), position);
            slots[position] = table.windows.shared_slot(window) as i64;
        }
    }
    if let Some(flag) = insertion.flag.filter(|_| num_collisions > 0) {
        // SAFETY: no slice of an argument is in use.
        unsafe { flag.store_index(&[0], num_collisions) };
    }
    Ok(evicted)
}

/// Reads one entry of a `[size, 1]` tensor.
#[inline]
fn read(column: &Tensor, slot: usize) -> i64 {
    let at = slot * column.strides()[0];
    match column.dtype() {
        DType::I64 => column.elements::<i64>()[at],
        _ => column.elements::<i32>()[at].into(),
    }
}

/// The arguments that are written may share memory with these, so they are copied.
fn copied(tensor: &Tensor) -> Result<Vec<i64>> {
    let mut values: Cow<[i64]> = tensor.indices()?;
    list::to_mut(&mut values).map(std::mem::take)
}

impl<'a> Windows<'a> {
    fn new(search: Search<'a>) -> Result<Self> {
        let [local_sizes, offsets] = [search.windows.local_sizes, search.windows.offsets]
            .map(|it| it.map(copied).transpose());
        let (ids, local_sizes, offsets) = (copied(search.windows.input)?, local_sizes?, offsets?);
        let windows = Self { search, ids, local_sizes, offsets };
        let (all, num_reserved) = (search.identities.numel() as i64, search.num_reserved as i64);
        for position in 0..windows.ids.len() {
            let (offset, size) = windows.region(position);
            ensure!(
                (0..=all).contains(&offset) && (num_reserved + 1..=all - offset).contains(&size),
                "local_sizes[{position}] and offsets[{position}] must describe more than \
                 {num_reserved} of the {all} slots, got {size} from {offset} on"
            );
        }
        Ok(windows)
    }

    fn region(&self, position: usize) -> (i64, i64) {
        let or = |all: &Option<Vec<i64>>, default| all.as_ref().map_or(default, |it| it[position]);
        (or(&self.offsets, 0), or(&self.local_sizes, self.search.identities.numel() as i64))
    }

    fn at(&self, position: usize) -> Window {
        let Search { windows, identities, num_reserved } = self.search;
        let (id, (offset, size)) = (self.ids[position], self.region(position));
        let is_narrowed = windows.input.dtype() != identities.dtype();
        let identity = if is_narrowed { id % NARROW_MODULUS } else { id };
        Window { id, identity, offset: offset as usize, size: size as usize - num_reserved }
    }

    fn slots(&self, Window { id, offset, size, .. }: Window) -> impl Iterator<Item = usize> {
        let home = (hash_of(id, 0, 0) % size as u64) as usize;
        probes(home, size).take(self.search.windows.max_probe as usize).map(move |it| offset + it)
    }

    fn shared_slot(&self, Window { id, offset, size, .. }: Window) -> usize {
        let hash = hash_of(id, 0, 0) as usize;
        offset + hash.checked_rem(self.search.num_reserved).map_or(hash % size, |it| size + it)
    }

    fn fallback(&self, window: Window) -> i64 {
        if self.search.windows.disable_fallback { NO_SLOT } else { self.shared_slot(window) as i64 }
    }
}

struct Table<'a> {
    windows: Windows<'a>,
    insertion: &'a Insertion<'a>,
    input_metadata: Option<Vec<i64>>,
    opt_in_rands: Option<Vec<i64>>,
}

impl<'a> Table<'a> {
    fn new(search: Search<'a>, insertion: &'a Insertion) -> Result<Self> {
        let Insertion { identities, metadata, use_counts, policy, .. } = *insertion;
        for column in [Some(identities), metadata, use_counts].into_iter().flatten() {
            column.check_is_aligned("identities, metadata and runtime_meta")?;
        }
        Ok(Self {
            windows: Windows::new(search)?,
            insertion,
            input_metadata: policy.input_metadata.map(copied).transpose()?,
            opt_in_rands: policy.opt_in_rands.map(copied).transpose()?,
        })
    }

    /// This search ends at an empty slot.
    fn find(&self, position: usize) -> Option<i64> {
        let window = self.windows.at(position);
        let mut seen =
            self.windows.slots(window).map(|it| (it, read(self.insertion.identities, it)));
        let (slot, identity) = seen.find(|(_, it)| [window.identity, VACANT].contains(it))?;
        (identity == window.identity).then_some(slot as i64)
    }

    fn is_admitted(&self, position: usize) -> bool {
        let probability = self.windows.search.windows.opt_in_prob;
        self.opt_in_rands.as_ref().is_none_or(|all| all[position] < probability)
    }

    fn metadata_for(&self, position: usize) -> i64 {
        self.input_metadata.as_ref().map_or(self.insertion.hour.into(), |all| all[position])
    }

    /// Returns each slot that changes hands, with the position of its new id.
    fn choose(&self, found: &[i64], misses: &[usize]) -> Result<HashMap<usize, usize>> {
        let (mut claims, mut held, mut elected) = (HashMap::new(), Vec::new(), HashMap::new());
        if self.insertion.eviction != Eviction::None && !misses.is_empty() {
            held = list::collect(found.iter().filter(|&&it| it != NO_SLOT).map(|&it| it as usize))?;
            held.retain(|&slot| read(self.insertion.identities, slot) != VACANT);
            held.sort_unstable();
        }
        list::reserve_in_map(&mut claims, misses.len())?;
        list::reserve_in_map(&mut elected, misses.len())?;
        for &position in misses.iter().filter(|&&position| self.is_admitted(position)) {
            let window = self.windows.at(position);
            if window.identity == VACANT || elected.insert(window, ()).is_some() {
                continue;
            }
            let is_free =
                |slot: &usize| !claims.contains_key(slot) && held.binary_search(slot).is_err();
            let ranked =
                self.windows.slots(window).filter_map(|it| Some((self.rank(it, position)?, it)));
            let mut best: Option<(i64, usize)> = None;
            for (rank, slot) in ranked.filter(|(_, slot)| is_free(slot)) {
                best = best.filter(|&(least, _)| least <= rank).or(Some((rank, slot)));
                if rank == i64::MIN {
                    break;
                }
            }
            claims.extend(best.map(|(_, slot)| (slot, position)));
        }
        Ok(claims)
    }

    /// An id takes the first of the slots that have the least rank.
    fn rank(&self, slot: usize, position: usize) -> Option<i64> {
        let Insertion { identities, metadata, eviction, threshold, .. } = *self.insertion;
        if read(identities, slot) == VACANT {
            return Some(i64::MIN);
        }
        let age = read(metadata?, slot);
        let has_expired = age < threshold && age < self.metadata_for(position);
        has_expired.then_some(if eviction == Eviction::Expired { i64::MIN } else { age })
    }

    fn install(&mut self, slot: usize, position: usize) {
        let Insertion { identities, metadata, use_counts, .. } = *self.insertion;
        self.update(Some(identities), slot, |_| self.windows.at(position).identity);
        self.update(metadata, slot, |_| self.metadata_for(position));
        self.update(use_counts, slot, |_| 0);
    }

    fn note_use(&mut self, slot: usize, position: usize) {
        self.update(self.insertion.use_counts, slot, |count| count.wrapping_add(1));
        self.refresh(slot, position);
    }

    fn refresh(&mut self, slot: usize, position: usize) {
        self.update(self.insertion.metadata, slot, |age| age.max(self.metadata_for(position)));
    }

    fn update(&self, column: Option<&InPlace>, slot: usize, change: impl FnOnce(i64) -> i64) {
        if let Some(column) = column {
            // SAFETY: all ids have been copied, and the callers' `&mut self` ends every search.
            unsafe { column.store_index(&[slot, 0], change(read(column, slot))) }
        }
    }
}
