//! Finds the rows that the cache lacks, and puts each row's use on record.

use bytemuck::cast_slice_mut;

use super::cells::Cells;
use super::tags::{DeviceTags, HostTags, NO_ROW, Tags, WAYS};
use super::usage::{Stat, Usage};
use crate::common::check;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, InPlace, Op, Tensor, op, parallel};

pub const FIND_UNCACHED: Op = op!(
    "lru_cache_find_uncached(Tensor unique_indices, Tensor unique_indices_length, int max_indices, \
     Tensor lxu_cache_state, int time_stamp, Tensor(a!) lru_state) -> (Tensor, Tensor)",
    find_uncached,
);

/// Returns sets and rows: first the misses by set, and then all else with the number of sets.
pub fn find_uncached(
    rows: &Tensor,
    num_rows: &Tensor,
    invalid_row: i64,
    state: &Tensor,
    stamp: i64,
    stamps: &InPlace,
) -> Result<(Tensor, Tensor)> {
    let device = rows.device();
    check::indices("unique_indices", rows, device)?;
    check::indices("unique_indices_length", num_rows, device)?;
    check::sizes("unique_indices_length", num_rows, &[1])?;
    let tags = &Tags::new(state, device)?;
    let stamps = Cells::of_ways("lru_state", stamps, tags.num_sets(), device)?;
    let usage = &Usage { stamps, stamp, ..Usage::default() };
    let sets = Survey { rows, num_rows, multiplicities: None, invalid_row, tags, usage }.sets()?;
    Sort::up_to(&sets, tags.num_sets() as u64).pairs(rows)
}

pub struct Survey<'a> {
    pub rows: &'a Tensor,
    /// One entry: how many of the rows count.
    pub num_rows: &'a Tensor,
    /// Only beside `usage.counts`. With these, the rows are no argument of the op.
    pub multiplicities: Option<&'a Tensor>,
    pub invalid_row: i64,
    pub tags: &'a Tags<'a>,
    pub usage: &'a Usage<'a>,
}

impl Survey<'_> {
    /// Each row's set if it is a miss, and else the number of sets.
    pub fn sets(&self) -> Result<Tensor> {
        let mut sets = Tensor::empty(self.rows.sizes(), DType::I32, self.rows.device())?;
        match sets.device() {
            _ if sets.is_empty() => {}
            Device::Cpu => self.run_on_cpu(sets.elements_mut())?,
            Device::Cuda(gpu) => self.run_on_gpu(gpu, &mut sets)?,
        }
        Ok(sets)
    }

    fn run_on_cpu(&self, sets: &mut [i32]) -> Result<()> {
        let Self { usage, invalid_row, .. } = *self;
        let no_set = self.tags.num_sets() as u32;
        let num_rows = self.num_rows.indices()?[0].clamp(0, sets.len() as i64) as usize;
        // A row's set, and a bit for each way that holds it.
        let mut findings = Tensor::empty(&[sets.len(), 2], DType::I32, Device::Cpu)?;
        let findings: &mut [[u32; 2]] = cast_slice_mut(findings.bytes_mut());
        {
            let (rows, tags) = (self.rows.indices()?, self.tags.on_host());
            parallel::fill(findings, HostTags::SEARCH_BYTES, |index| {
                match *rows[..num_rows].get(index).unwrap_or(&NO_ROW) {
                    row if row < 0 || row == invalid_row => [no_set, 0],
                    row => {
                        let (set, ways) = tags.search(row);
                        [set as u32, ways]
                    }
                }
            });
        }

        // SAFETY: the arguments' slices have ended with the block above.
        unsafe {
            if let Some(multiplicities) = self.multiplicities {
                for (&row, &more) in
                    self.rows.indices()?[..num_rows].iter().zip(multiplicities.elements::<i32>())
                {
                    usage.counts.update(row as usize, |count| count.wrapping_add(more.into()));
                }
            }
            for (result, &mut [set, mut ways]) in sets.iter_mut().zip(findings) {
                *result = if ways == 0 { set } else { no_set } as i32;
                while ways != 0 {
                    usage.touch(set as usize * WAYS + ways.trailing_zeros() as usize);
                    ways &= ways - 1;
                }
            }
            let num_misses = sets.iter().filter(|&&set| set != no_set as i32).count() as i32;
            usage.stats.add(Stat::Calls, 1);
            usage.stats.add(Stat::Requested, sets.len() as i32);
            usage.stats.add(Stat::Distinct, num_rows as i32);
            usage.stats.add(Stat::Misses, num_misses);
            usage.stats.add(Stat::LeftOut, num_misses); // Until they get a way.
        }
        Ok(())
    }

    fn run_on_gpu(&self, gpu: i32, sets: &mut Tensor) -> Result<()> {
        let args = SurveyArgs {
            rows: Indices::of(self.rows),
            num_rows: Indices::of(self.num_rows),
            multiplicities: Indices::optional(self.multiplicities),
            invalid_row: self.invalid_row,
            tags: self.tags.on_device(),
            usage: *self.usage,
            sets: sets.as_mut_ptr(),
        };
        // SAFETY: shapes, dtypes and devices have been checked, and any row hashes to a set.
        unsafe { cuda::launch(gpu, serrate_cache_survey, &args) }
    }
}

#[repr(C)]
struct SurveyArgs<'a> {
    rows: Indices,
    num_rows: Indices,
    multiplicities: Indices,
    invalid_row: i64,
    tags: DeviceTags,
    usage: Usage<'a>,
    sets: *mut u8,
}

const _: () = assert!(size_of::<SurveyArgs>() == 312);

unsafe extern "C" {
    fn serrate_cache_survey(args: &SurveyArgs, stream: Stream) -> Status;
}
