//! The index of a keyed table, as `csrc/embedding/keyed/index.cuh` describes it.

#[allow(unsafe_code)]
mod cuda;

use std::marker::PhantomData;
use std::slice;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{cast, cast_slice};

use crate::common::check;
use crate::common::hash::{mix, probes, scale_to};
use crate::embedding::batch::NO_ROW;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, InPlace, MaybeCopied, Op, Tensor, op, parallel};

crate::cuda::declarations!("embedding/keyed/index.cuh");

pub const FIND: Op = op!("_keyed_table__find(Tensor index, Tensor ids) -> Tensor", find);
pub const INSERT: Op = op!("_keyed_table__insert(Tensor(a!) index, Tensor entries) -> ()", insert);

/// Slots travel as tensors of int64, with this many in each.
pub const SLOT_WORDS: usize = size_of::<Slot>() / size_of::<i64>();
/// A search misses the CPU's caches, so it counts as moving this much.
pub const SEARCH_BYTES: usize = 256;

/// Returns the row of each id, or -1.
pub fn find(index: &Tensor, ids: &Tensor) -> Result<Tensor> {
    let (slots, flat) = (as_slots(index)?, check::flat_indices("ids", ids, index.device())?);
    let index = Index::new(&slots, slots.as_ptr().cast_mut(), ids.device())?;
    let mut rows = Tensor::empty(ids.sizes(), DType::I64, ids.device())?;
    match ids.device() {
        _ if ids.is_empty() => {}
        Device::Cpu => {
            let (index, ids) = (index.on_cpu(), flat.indices()?);
            parallel::fill(rows.elements_mut(), SEARCH_BYTES, |position| {
                index.find(ids[position]).map_or(NO_ROW, |(_, slot)| NO_ROW.max(slot.row.into()))
            });
        }
        Device::Cuda(gpu) => cuda::find(gpu, index, &flat, &mut rows)?,
    }
    Ok(rows)
}

/// Takes slots in any order, such as another index's. Their ids must be distinct, and absent.
pub fn insert(index: &InPlace, entries: &Tensor) -> Result<()> {
    let device = index.device();
    check_slots("entries", entries, device)?;
    let (index, entries) = (Index::to_write(index, device)?, as_slots(entries)?);
    match device {
        _ if entries.is_empty() => {}
        Device::Cpu => {
            let entries = cast_slice::<_, Slot>(entries.bytes()).iter();
            entries.filter(|it| it.row != EMPTY).for_each(|&it| index.on_cpu().insert(it));
        }
        Device::Cuda(gpu) => cuda::insert(gpu, index, &entries)?,
    }
    Ok(())
}

fn as_slots(tensor: &Tensor) -> Result<MaybeCopied<'_>> {
    tensor.copy_unless(tensor.is_contiguous() && tensor.as_ptr().cast::<Slot>().is_aligned())
}

fn check_slots(name: &str, tensor: &Tensor, on: Device) -> Result<()> {
    check::device(name, tensor, on)?;
    check::dtype(name, tensor, &[DType::I64])?;
    check::rank(name, tensor, 2)?;
    check::sizes(name, tensor, &[tensor.sizes()[0], SLOT_WORDS])
}

/// An index that has been checked.
#[derive(Clone, Copy)]
pub struct Index<'a> {
    pub raw: KeyIndex,
    pub device: Device,
    tensor: PhantomData<&'a Tensor>,
}

impl<'a> Index<'a> {
    pub fn to_write(tensor: &'a InPlace, on: Device) -> Result<Self> {
        tensor.check_is_plain("index")?;
        Self::new(tensor, tensor.as_target(), on)
    }

    fn new(tensor: &'a Tensor, data: *mut u8, device: Device) -> Result<Self> {
        check_slots("index", tensor, device)?;
        let raw = KeyIndex { slots: data.cast(), size: tensor.sizes()[0] };
        ensure!(
            (1..u32::MAX as usize).contains(&raw.size) && raw.slots.is_aligned(),
            "index must have from 1 to 2^32 - 2 aligned slots, got {}",
            raw.size
        );
        Ok(Self { raw, device, tensor: PhantomData })
    }

    #[allow(unsafe_code)]
    pub fn on_cpu(self) -> HostIndex<'a> {
        assert_eq!(self.device, Device::Cpu);
        // SAFETY: these are the tensor's words. No user sees it, so no other argument shares them.
        HostIndex(unsafe { slice::from_raw_parts(self.raw.slots.cast(), self.raw.size) })
    }
}

/// Many threads may search it and stamp its slots, but only one may insert.
#[derive(Clone, Copy)]
pub struct HostIndex<'a>(&'a [[AtomicI64; SLOT_WORDS]]);

impl HostIndex<'_> {
    /// Returns the id's slot, and its number.
    #[inline]
    pub fn find(self, id: i64) -> Option<(usize, Slot)> {
        self.slots_for(id).take_while(|(_, slot)| slot.row != EMPTY).find(|(_, slot)| slot.id == id)
    }

    pub fn insert(self, entry: Slot) {
        if let Some((number, _)) = self.slots_for(entry.id).find(|(_, slot)| slot.row == EMPTY) {
            self.set(number, entry);
        }
    }

    pub fn set(self, number: usize, slot: Slot) {
        let words: [i64; SLOT_WORDS] = cast(slot);
        self.0[number].iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    #[inline]
    fn slots_for(self, id: i64) -> impl Iterator<Item = (usize, Slot)> {
        let size = self.0.len();
        let slot = move |number: usize| cast(self.0[number].each_ref().map(|it| it.load(Relaxed)));
        probes(scale_to(mix(id as u64), size), size).map(move |number| (number, slot(number)))
    }
}
