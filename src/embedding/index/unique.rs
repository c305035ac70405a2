//! The distinct ids of a batch.

use super::runs::{Runs, Wanted};
use crate::check;
use crate::error::Result;
use crate::sort::Sort;
use crate::torch::{Op, Tensor, op};

pub const UNIQUE: Op = op!(
    "get_unique_indices(Tensor linear_indices, int max_indices, bool compute_count) \
     -> (Tensor, Tensor, Tensor?)",
    unique,
);

pub fn unique(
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
) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>)> {
    check::indices("linear_indices", ids, ids.device())?;
    check::countable("linear_indices", ids)?;
    // As upstream, one value more, which keeps the padding id -1 apart from the largest.
    let sort = Sort::up_to(ids, check::size("max_indices", max_id)? as u64 + 1);
    let (sorted, positions) = match wants_positions {
        true => sort.with_positions().map(|(sorted, positions)| (sorted, Some(positions)))?,
        false => (sort.keys()?, None),
    };
    let wanted = Wanted { lengths: wants_counts, ..Wanted::default() };
    let runs = Runs::of(sorted, ids.numel(), ids.dtype(), wanted)?;
    Ok((runs.values, runs.count, runs.lengths, positions))
}
