//! RecIS's ops on a table of embeddings, in which each *entry* of a batch *picks* a row.
//!
//! Pooling sums the picked rows of each segment. Its gradient is the same sum, once the entries are
//! sorted by the row that they picked, so no op here needs an atomic. A pick of -1 is no row.

mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod pool;
mod tile;

pub use pool::*;
pub use tile::*;

use super::gather::Gather;
use super::matmul::Matmul;
use super::shape;
use crate::common::check::{self, Item};
use crate::common::sort::{self, Sort};
use crate::cuda::upload;
use crate::error::Result;
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

/// Each feature has its next segments, and one length for all of them.
struct Tiles<'a> {
    /// Three zeros, and for each feature the segments and rows up to its end, and its length.
    features: &'a Tensor,
    pads_left: Option<MaybeCopied<'a>>,
    indices: &'a Tensor,
    offsets: &'a Tensor,
}

/// The rows that a list of entries stands for.
#[derive(Clone, Copy)]
struct Entries<'a> {
    table: &'a Tensor,
    count: usize,
    /// Without these, each entry picks the row of its own number.
    picks: Option<&'a Tensor>,
    weights: Option<&'a Tensor>,
    /// If there are these, row `b` of the table is divided by the length of segment `b`.
    mean_offsets: Option<&'a Tensor>,
}

impl<'a> Entries<'a> {
    fn new(
        (name, table): (&str, &'a Tensor),
        count: usize,
        picks: Option<&'a Tensor>,
        weights: Option<&'a Tensor>,
    ) -> Result<Self> {
        check::dtype(name, table, DType::FLOATS)?;
        shape::matrix(name, table)?;
        if let Some(weights) = weights {
            check::operands([(name, table), ("weight", weights)])?;
            check::sizes("weight", weights, &[count])?;
        }
        Ok(Self { table, count, picks, weights, mean_offsets: None })
    }

    /// Sums the segments of the entries, or of their `order`.
    fn sum(&self, order: Option<&Tensor>, offsets: &Tensor, take_mean: bool) -> Result<Tensor> {
        let segments = Matmul::of_entries(offsets, self.count, self.table.sizes()[1]);
        let (dtype, device) = (self.table.dtype(), self.table.device());
        let mut sums = Tensor::empty(&segments.sums_sizes(), dtype, device)?;
        match device {
            _ if sums.is_empty() => {}
            Device::Cpu => cpu::sum(self, order, offsets, take_mean, &mut sums)?,
            Device::Cuda(gpu) => cuda::sum(gpu, self, order, &segments, take_mean, &mut sums)?,
        }
        Ok(sums)
    }

    /// Adds each entry to the row `targets[entry]` of a new table, in the order of the entries.
    fn scatter(&self, targets: &Tensor, num_rows: usize) -> Result<Tensor> {
        check::countable("the indices", targets)?;
        let dtype = if i32::try_from(num_rows).is_ok() { DType::I32 } else { DType::I64 };
        let mut keys = Tensor::empty(&[self.count], dtype, targets.device())?;
        match keys.device() {
            _ if keys.is_empty() => {}
            Device::Cpu => cpu::target_keys(&targets.indices()?, num_rows, &mut keys),
            Device::Cuda(gpu) => cuda::target_keys(gpu, targets, num_rows, &mut keys)?,
        }
        let by_target = Sort::up_to(&keys, num_rows as u64);
        // Without weights the sort can carry the picks, which spares the sum a load for each.
        let carried = self.picks.filter(|_| self.weights.is_none());
        let (keys, order) =
            carried.map_or_else(|| by_target.with_positions(), |it| by_target.pairs(it))?;
        let picks = self.picks.filter(|_| carried.is_none());
        Self { picks, ..*self }.sum(Some(&order), &sort::starts(&keys, num_rows)?, false)
    }
}

/// Checks 1-D picks, and on the CPU that each is -1 or one of `num_rows` rows.
fn check_picks(name: &str, picks: &Tensor, num_rows: usize, on: Device) -> Result<()> {
    check::indices(name, picks, on)?;
    if on == Device::Cpu {
        for (entry, &pick) in picks.indices()?.iter().enumerate().filter(|&(_, &pick)| pick != -1) {
            check::below(Item(name, entry), pick, num_rows)?;
        }
    }
    Ok(())
}

pub const GATHER: Op = op!("_gather(Tensor emb, Tensor ids) -> Tensor", gather);

pub fn gather(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    let [num_rows, width] = shape::matrix("emb", table)?;
    let (ids, count) = (ids.contiguous()?, ids.numel());
    let ids = ids.reshaped(&[count])?;
    check_picks("ids", &ids, num_rows, table.device())?;
    Gather::pick(table, &ids, &[count, width]).copy()
}

pub const SEGMENT_IDS: Op =
    op!("_gen_segment_indices_by_offset(Tensor offset, SymInt? num_rows) -> Tensor", segment_ids,);

/// Returns each row's segment, or -1. Without `num_rows`, it waits for the last offset.
pub fn segment_ids(offsets: &Tensor, num_rows: Option<i64>) -> Result<Tensor> {
    shape::count_segments("offset", offsets, offsets.device())?;
    check::offsets("offset", offsets, None)?;
    let num_rows = match num_rows {
        Some(num_rows) => check::size("num_rows", num_rows)?,
        None => check::size("the last offset", offsets.last_index()?)?,
    };
    let mut ids = Tensor::empty(&[num_rows], offsets.dtype(), offsets.device())?;
    match ids.device() {
        _ if ids.is_empty() => {}
        Device::Cpu => cpu::segment_ids(&offsets.indices()?, &mut ids),
        Device::Cuda(gpu) => cuda::segment_ids(gpu, offsets, &mut ids)?,
    }
    Ok(ids)
}

pub const SEGMENT_SUM: Op = op!(
    "_segment_sum(Tensor data, Tensor? weight, Tensor? indices, Tensor segment_ids, \
     SymInt num_segments) -> Tensor",
    segment_sum,
);

pub fn segment_sum(
    data: &Tensor,
    weights: Option<&Tensor>,
    picks: Option<&Tensor>,
    targets: &Tensor,
    num_segments: i64,
) -> Result<Tensor> {
    let (num_segments, count) = (check::size("num_segments", num_segments)?, targets.numel());
    check_picks("segment_ids", targets, num_segments, data.device())?;
    let entries = Entries::new(("data", data), count, picks, weights)?;
    let num_rows = data.sizes()[0];
    picks.map(|picks| check_picks("indices", picks, num_rows, data.device())).transpose()?;
    check::count(
        "segment_ids",
        count,
        picks.map_or(num_rows, Tensor::numel),
        "one for each entry",
    )?;
    entries.scatter(targets, num_segments)
}

pub const SEGMENT_MEAN: Op = op!(
    "_segment_mean(Tensor data, Tensor? weight, Tensor segment_ids, SymInt num_segments) -> Tensor",
    segment_mean,
);

/// Divides each weight by the sum of its segment's. Without weights, all are ones like `data`.
pub fn segment_mean(
    data: &Tensor,
    weights: Option<&Tensor>,
    targets: &Tensor,
    num_segments: i64,
) -> Result<Tensor> {
    let (count, device) = (targets.numel(), data.device());
    let num_segments = check::size("num_segments", num_segments)?;
    check_picks("segment_ids", targets, num_segments, device)?;
    Entries::new(("data", data), count, None, weights)?;
    let wide = if data.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let weights = match weights {
        Some(weights) => weights.contiguous_as(wide)?,
        None => MaybeCopied::Copy(upload(&[1.0_f32], device)?.expanded(&[count])?.copy_as(wide)?),
    };
    let column = weights.reshaped(&[count, 1])?;
    let sums =
        Entries::new(("weight", &column), count, None, None)?.scatter(targets, num_segments)?;
    let mut shares = Tensor::empty(&[count], wide, device)?;
    match device {
        _ if count == 0 => {}
        Device::Cpu if wide == DType::F64 => {
            cpu::shares::<f64>(&weights, &sums, targets, &mut shares)?
        }
        Device::Cpu => cpu::shares::<f32>(&weights, &sums, targets, &mut shares)?,
        Device::Cuda(gpu) => cuda::shares(gpu, &weights, &sums, targets, &mut shares)?,
    }
    if wide == data.dtype() { Ok(shares) } else { shares.copy_as(data.dtype()) }
}
