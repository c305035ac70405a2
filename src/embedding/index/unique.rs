//! Finds the distinct ids of a batch.

use super::runs::{RunOutputs, Runs};
use crate::common::check;
use crate::common::sort::Sort;
use crate::error::{Result, invalid};
use crate::torch::{Device, Op, Tensor, op};

pub const UNIQUE: Op = op!(
    "get_unique_indices(Tensor linear_indices, int max_indices, bool compute_count) \
     -> (Tensor, Tensor, Tensor?)",
    unique,
);

/// The distinct ids, their number, their counts, and the stable argsort of all ids.
type Distinct = (Tensor, Tensor, Option<Tensor>, Option<Tensor>);

fn unique(
    ids: &Tensor,
    max_id: i64,
    wants_counts: bool,
) -> Result<(Tensor, Tensor, Option<Tensor>)> {
    let (values, num_values, counts, _) = unique_with_positions(ids, max_id, wants_counts, false)?;
    Ok((values, num_values, counts))
}

pub const UNIQUE_WITH_POSITIONS: Op = op!(
    "get_unique_indices_with_inverse(Tensor linear_indices, int max_indices, bool compute_count, \
     bool compute_inverse_indices=False) -> (Tensor, Tensor, Tensor?, Tensor?)",
    unique_with_positions,
);

/// What upstream calls the inverse is the stable argsort.
pub fn unique_with_positions(
    ids: &Tensor,
    max_id: i64,
    wants_counts: bool,
    wants_positions: bool,
) -> Result<Distinct> {
    check::indices("linear_indices", ids, ids.device())?;
    if ids.device() == Device::Cpu && max_id >= 0 {
        let ids = ids.indices()?;
        if let Some(position) = ids.iter().position(|id| !(-1..=max_id).contains(id)) {
            return Err(invalid!(
                "linear_indices[{position}] must be -1 or from 0 to max_indices = {max_id}, got {}",
                ids[position]
            ));
        }
    }
    distinct(ids, max_id, wants_counts, wants_positions)
}

/// An id out of range is never counted as one in the range, but it can split the run of one.
pub fn distinct(
    ids: &Tensor,
    max_id: i64,
    wants_counts: bool,
    wants_positions: bool,
) -> Result<Distinct> {
    check::countable("linear_indices", ids)?;
    // Like FBGEMM, this sorts one value more, which keeps the padding id -1 apart from the largest.
    let sort = Sort::up_to(ids, check::size("max_indices", max_id)? as u64 + 1);
    let (sorted, positions) = match wants_positions {
        true => sort.with_positions().map(|(sorted, positions)| (sorted, Some(positions)))?,
        false => (sort.keys()?, None),
    };
    let wanted = RunOutputs { lengths: wants_counts, ..RunOutputs::default() };
    let runs = Runs::of(sorted, ids.numel(), ids.dtype(), wanted)?;
    Ok((runs.values, runs.count, runs.lengths, positions))
}
