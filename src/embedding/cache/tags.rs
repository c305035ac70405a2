//! The tags say which row each way holds. `csrc/embedding/cache/tags.cuh` searches them alike.

use crate::common::check;
use crate::common::divisor::Divisor;
use crate::common::hash::mix;
use crate::cuda;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Tensor};

cuda::declarations!("embedding/cache/tags.cuh");

/// With no more sets than this, a location fits an int32.
pub const MAX_SETS: usize = (1 << 31) / WAYS;

/// The tags as they are when an op begins.
pub struct Tags<'a>(MaybeCopied<'a>);

pub struct HostTags<'a> {
    sets: &'a [[i64; WAYS]],
    num_sets: Divisor,
}

impl<'a> Tags<'a> {
    pub const NAME: &'static str = "lxu_cache_state";

    pub fn new(state: &'a Tensor, on: Device) -> Result<Self> {
        check::device(Self::NAME, state, on)?;
        check::dtype(Self::NAME, state, &[DType::I64])?;
        ensure!(
            matches!(state.sizes(), [1..=MAX_SETS, WAYS]),
            "{} must have shape [C, 32], with C from 1 to 2^26, got {:?}",
            Self::NAME,
            state.sizes()
        );
        let is_aligned = state.as_ptr().addr().is_multiple_of(size_of::<[i64; 2]>());
        state.copy_unless(state.is_contiguous() && is_aligned).map(Self)
    }

    pub fn num_sets(&self) -> usize {
        self.0.sizes()[0]
    }

    /// They are contiguous, and so go by location.
    pub fn rows(&self) -> &Tensor {
        &self.0
    }

    pub fn on_device(&self) -> TagMatrix {
        TagMatrix { rows: self.0.as_ptr(), num_sets: self.num_sets().into() }
    }

    pub fn on_host(&self) -> HostTags<'_> {
        HostTags { sets: self.0.elements().as_chunks().0, num_sets: self.num_sets().into() }
    }
}

#[inline]
pub fn set_of(row: i64, num_sets: Divisor) -> usize {
    num_sets.remainder(mix(row as u64)) as usize
}

impl HostTags<'_> {
    /// A search for one row reads this much.
    pub const SEARCH_BYTES: usize = size_of::<[i64; WAYS]>();

    /// Returns the row's set, and a bit for each way there that holds it.
    pub fn search(&self, row: i64) -> (usize, u32) {
        let set = set_of(row, self.num_sets);
        let add_way = |ways: u32, &resident| ways << 1 | u32::from(resident == row);
        (set, self.sets[set].iter().rfold(0, add_way))
    }

    pub fn locate(&self, row: i64) -> i32 {
        match self.search(row) {
            (set, ways @ 1..) if row >= 0 => (set * WAYS) as i32 + ways.trailing_zeros() as i32,
            _ => CACHE_MISS,
        }
    }
}
