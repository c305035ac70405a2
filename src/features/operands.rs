//! The integers that the ops on ids take for each column, wherever the caller has put them.

use std::iter;

use crate::common::check::{self, Item};
use crate::cuda::upload;
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, MaybeCopied, Tensor};

/// The limit for one input. Each hash gets a tensor, so far more would exhaust the host's memory.
const MAX_HASHES: usize = 1 << 20;

/// A modulus or a table id for each column.
#[derive(Clone, Copy)]
pub enum IdOperands<'a> {
    Host(&'a [i64]),
    Gpu(&'a Tensor),
}

impl<'a> IdOperands<'a> {
    /// The tensor must be contiguous int64.
    pub fn of(tensor: &'a Tensor) -> Self {
        match tensor.device() {
            Device::Cpu => Self::Host(tensor.elements()),
            Device::Cuda(_) => Self::Gpu(tensor),
        }
    }

    pub fn check(self, name: &str, columns_name: &str, columns: &[Tensor]) -> Result<()> {
        let count = match self {
            Self::Host(operands) => operands.len(),
            Self::Gpu(operands) => operands.numel(),
        };
        ensure!(
            count == columns.len(),
            "{name} must have one entry for each of the {} {columns_name}, got {count}",
            columns.len()
        );
        match (self, columns.first()) {
            (Self::Gpu(operands), Some(first)) => check::device(name, operands, first.device()),
            _ => Ok(()),
        }
    }

    pub fn device(self) -> Device {
        match self {
            Self::Host(_) => Device::Cpu,
            Self::Gpu(operands) => operands.device(),
        }
    }

    /// Returns an empty slice if the operands are on a GPU.
    pub fn on_host(self) -> &'a [i64] {
        match self {
            Self::Host(operands) => operands,
            Self::Gpu(_) => &[],
        }
    }
}

/// The muls, primes or bucket counts of all inputs, as contiguous int64 on the inputs' device.
pub enum HashParameter<'a> {
    AsGiven(&'a [Tensor]),
    Converted(Vec<MaybeCopied<'a>>),
    /// Host values that were uploaded into one tensor, and the offset of each input's values in it.
    Uploaded(Tensor, Vec<usize>),
}

impl<'a> HashParameter<'a> {
    pub fn new(name: &str, list: &'a [Tensor], muls: &[Tensor], device: Device) -> Result<Self> {
        let first = &list[0];
        if first.device() != Device::Cpu {
            check::device(Item(name, 0), first, device)?;
        }
        check::all_like(name, list, first)?;
        let mut is_usable = first.dtype() == DType::I64 && first.device() == device;
        for (input, (tensor, muls)) in iter::zip(list, muls).enumerate() {
            let (count, expected) = (tensor.numel(), muls.numel());
            ensure!(
                count == expected,
                "{name}[{input}] must have the {expected} entries of muls[{input}], got {count}"
            );
            ensure!(
                count <= MAX_HASHES,
                "{name}[{input}] must have at most 2^20 entries, got {count}"
            );
            is_usable &= tensor.is_contiguous();
        }
        if is_usable {
            return Ok(Self::AsGiven(list));
        }
        let converted = list.iter().map(|tensor| check::int64s(Item(name, 0), tensor));
        let converted = converted.collect::<Result<Vec<_>>>()?;
        if first.device() == device {
            return Ok(Self::Converted(converted));
        }
        let (mut words, mut offsets) = (Vec::<i64>::new(), Vec::new());
        for tensor in &converted {
            offsets.push(words.len());
            list::reserve(&mut words, tensor.numel())?;
            words.extend_from_slice(tensor.elements());
        }
        Ok(Self::Uploaded(upload(&words, device)?, offsets))
    }

    /// The tensor that holds an input's values, and the index at which they begin.
    pub fn of(&self, input: usize) -> (&Tensor, usize) {
        match self {
            Self::AsGiven(tensors) => (&tensors[input], 0),
            Self::Converted(tensors) => (&tensors[input], 0),
            Self::Uploaded(tensor, offsets) => (tensor, offsets[input]),
        }
    }

    pub fn on_host(&self, input: usize) -> &[i64] {
        let (tensor, start) = self.of(input);
        &tensor.elements()[start..]
    }
}
