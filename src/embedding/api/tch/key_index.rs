//! The index of one keyed table, as a Rust program owns it.

use bytemuck::{Zeroable, cast, cast_slice};
use tch::{Device, Kind, Tensor};

use crate::embedding::keyed::index::{self, EMPTY, SLOT_WORDS, Slot};
use crate::embedding::keyed::tables::{Counters, Report};
use crate::error::Result;
use crate::list;
use crate::torch::tch::{Input, Output};

#[derive(Debug)]
pub struct KeyIndex {
    pub slots: Tensor,
    pub counters: Tensor,
    /// Only Python reads its reports.
    pub report: Tensor,
}

impl KeyIndex {
    /// Makes an empty index with room for this many ids.
    pub fn new(room: usize, seed: i64, device: Device) -> Result<Self> {
        let nothing = Tensor::f_empty([0, SLOT_WORDS as i64], (Kind::Int64, device))?;
        Self::of(room, &nothing, Counters { seed, ..Counters::zeroed() })
    }

    pub fn with_entries(&self, entries: &[Slot]) -> Result<Self> {
        let num_rows = entries.iter().filter(|entry| entry.row >= 0).count() as i64;
        let num_candidates = entries.len() as i64 - num_rows;
        let words = Tensor::f_from_slice(cast_slice::<_, i64>(entries))?;
        let slots = words.f_view([-1, SLOT_WORDS as i64])?.f_to(self.slots.device())?;
        Self::of(self.room(), &slots, Counters { num_rows, num_candidates, ..self.counters()? })
    }

    pub fn with_room(&self, room: usize) -> Result<Self> {
        Self::of(room, &self.slots, self.counters()?)
    }

    fn of(room: usize, entries: &Tensor, counters: Counters) -> Result<Self> {
        let (index_size, options) = (2 * room as i64, (Kind::Int64, entries.device()));
        let mut slots = Tensor::f_full([index_size, SLOT_WORDS as i64], i64::from(EMPTY), options)?;
        index::insert(&(&mut slots).own("index")?, &entries.own("entries")?)?;
        let counters = [Counters { index_size, ..counters }];
        Ok(Self {
            slots,
            counters: Tensor::f_from_slice(cast_slice::<_, i64>(&counters))?.f_to(options.1)?,
            report: Tensor::f_zeros([(size_of::<Report>() / size_of::<i64>()) as i64], options)?,
        })
    }

    pub fn room(&self) -> usize {
        self.slots.size()[0] as usize / 2
    }

    /// This waits for the GPU.
    pub fn counters(&self) -> Result<Counters> {
        Ok(cast_slice::<i64, _>(&Vec::try_from(&self.counters)?)[0])
    }

    /// Returns those with rows in the order of the rows, and then the candidates by id.
    pub fn entries(&self) -> Result<Vec<Slot>> {
        let on_host = self.slots.own("index")?.to_host()?;
        let slots =
            on_host.elements::<i64>().as_chunks::<SLOT_WORDS>().0.iter().map(|&it| cast(it));
        let mut entries = list::collect(slots.filter(|slot: &Slot| slot.row != EMPTY))?;
        entries.sort_unstable_by_key(|slot| (slot.row < 0, slot.row.max(EMPTY), slot.id));
        Ok(entries)
    }

    pub fn find(&self, ids: &Tensor) -> Result<Tensor> {
        index::find(&self.slots.own("index")?, &ids.own("ids")?).map(Output::into_tch)
    }
}
