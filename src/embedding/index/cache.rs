//! Finds the rows that the row cache lacks. `csrc/embedding/cache.cuh` describes its layout.

use crate::check;
use crate::cuda::{self, Indices, Status, Stream};
use crate::divisor::Divisor;
use crate::error::{Result, ensure};
use crate::sort::Sort;
use crate::torch::{DType, Device, InPlace, Op, Tensor, op, parallel};

const WAYS: usize = 32;
/// So that a location fits an int32.
const MAX_SETS: usize = (1 << 31) / WAYS;

fn set_of(row: i64, num_sets: Divisor) -> usize {
    let mix = |bits: u64| bits ^ bits >> 33;
    let bits = mix(row as u64).wrapping_mul(0xff51afd7ed558ccd);
    num_sets.remainder(mix(mix(bits).wrapping_mul(0xc4ceb9fe1a85ec53))) as usize
}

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
    for (name, tensor) in [("lxu_cache_state", state), ("lru_state", stamps)] {
        check::device(name, tensor, device)?;
        check::dtype(name, tensor, &[DType::I64])?;
    }
    ensure!(
        matches!(state.sizes(), [1..=MAX_SETS, WAYS]),
        "lxu_cache_state must have shape [C, 32], with C from 1 to 2^26, got {:?}",
        state.sizes()
    );
    check::sizes("lru_state", stamps, state.sizes())?;
    check::writable("lru_state", stamps)?;

    let probe = Probe { rows, num_rows, invalid_row, state: &*state.contiguous()?, stamp, stamps };
    let mut sets = Tensor::empty(rows.sizes(), DType::I32, device)?;
    match device {
        _ if sets.is_empty() => {}
        Device::Cpu => probe.run_on_cpu(sets.elements_mut())?,
        Device::Cuda(gpu) => probe.run_on_gpu(gpu, &mut sets)?,
    }
    Sort::up_to(&sets, state.sizes()[0] as u64).pairs(rows)
}

struct Probe<'a> {
    rows: &'a Tensor,
    num_rows: &'a Tensor,
    invalid_row: i64,
    state: &'a Tensor,
    stamp: i64,
    stamps: &'a InPlace,
}

impl Probe<'_> {
    fn run_on_cpu(&self, sets: &mut [i32]) -> Result<()> {
        let num_sets = self.state.sizes()[0];
        // A row's set, and a bit for each way that holds it.
        let mut findings = Tensor::empty(&[sets.len(), 2], DType::I32, Device::Cpu)?;
        let findings: &mut [[u32; 2]] = bytemuck::cast_slice_mut(findings.bytes_mut());
        {
            let (rows, num_rows) = (self.rows.indices()?, self.num_rows.indices()?[0]);
            let (state, divisor) =
                (self.state.elements::<i64>().as_chunks::<WAYS>().0, num_sets.into());
            parallel::fill(findings, size_of::<[i64; WAYS]>(), |index| match rows[index] {
                row if index as i64 >= num_rows || row < 0 || row == self.invalid_row => {
                    [num_sets as u32, 0]
                }
                row => {
                    let set = set_of(row, divisor);
                    let add_way = |ways: u32, &resident| ways << 1 | u32::from(resident == row);
                    [set as u32, state[set].iter().rfold(0, add_way)]
                }
            });
        }
        for (result, &mut [set, mut ways]) in sets.iter_mut().zip(findings) {
            *result = if ways == 0 { set as i32 } else { num_sets as i32 };
            while ways != 0 {
                // SAFETY: the arguments' slices have ended with the block above.
                unsafe {
                    self.stamps
                        .store_index(&[set as usize, ways.trailing_zeros() as usize], self.stamp)
                };
                ways &= ways - 1;
            }
        }
        Ok(())
    }

    fn run_on_gpu(&self, gpu: i32, sets: &mut Tensor) -> Result<()> {
        let args = FindUncachedArgs {
            rows: Indices::of(self.rows),
            num_rows: Indices::of(self.num_rows),
            invalid_row: self.invalid_row,
            state: self.state.as_ptr(),
            num_sets: self.state.sizes()[0].into(),
            stamps: self.stamps.as_target(),
            stamp_strides: [0, 1].map(|dim| self.stamps.strides()[dim]),
            stamp: self.stamp,
            sets: sets.as_mut_ptr(),
        };
        // SAFETY: shapes, dtypes and devices have been checked, and any row hashes to a set.
        unsafe { cuda::launch(gpu, serrate_find_uncached, &args) }
    }
}

#[repr(C)]
struct FindUncachedArgs {
    rows: Indices,
    num_rows: Indices,
    invalid_row: i64,
    state: *const u8,
    num_sets: Divisor,
    stamps: *mut u8,
    stamp_strides: [usize; 2],
    stamp: i64,
    sets: *mut u8,
}

const _: () = assert!(size_of::<FindUncachedArgs>() == 136);

unsafe extern "C" {
    fn serrate_find_uncached(args: &FindUncachedArgs, stream: Stream) -> Status;
}
