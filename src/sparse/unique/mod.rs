//! Finds each table's distinct ids, and returns them as a batch of the same shape.
//!
//! Ids are sorted by their value and then, stably, by their table. A single sort on ids numbered
//! through all tables would take as many passes, and would confuse an id that is out of range with
//! one of the next table.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::offsets::Lengths;
use crate::common::check;
use crate::common::sort::Sort;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const UNIQUE: Op = op!(
    "_jagged_unique_indices(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, \
     Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)",
    unique,
);

struct UniqueInputs<'a> {
    /// Each feature's first row, which is added to its ids.
    first_ids: &'a Tensor,
    /// Each table's first feature, followed by the last table's end.
    first_features: &'a Tensor,
    offsets: &'a Tensor,
    ids: &'a Tensor,
    batch_size: usize,
}

/// What the two sorts order, with one element for each id.
struct SortKeys {
    /// The id's row, counted from the first row of its table.
    values: Tensor,
    /// The id's position and table, as a `SortEntry` in an int64.
    entries: Tensor,
}

struct UniqueOutputs {
    lengths: Tensor,
    offsets: Tensor,
    ids: Tensor,
    inverse: Tensor,
}

/// Waits for a GPU twice: for the number of bits to sort, and for the size of the result.
pub fn unique(
    first_ids: &Tensor,
    first_features: &Tensor,
    offsets: &Tensor,
    ids: &Tensor,
) -> Result<(Tensor, Tensor, Tensor, Tensor)> {
    let (batch, device) =
        (UniqueInputs::new(first_ids, first_features, offsets, ids)?, ids.device());
    let per_id = |dtype| Tensor::empty(ids.sizes(), dtype, device);
    let mut keys = SortKeys { values: per_id(DType::I64)?, entries: per_id(DType::I64)? };
    let used_bits = match device {
        Device::Cpu => cpu::keys(&batch, &mut keys)?,
        Device::Cuda(gpu) => cuda::keys(gpu, &batch, &mut keys)?,
    };
    let num_bits = |value: u64| u64::BITS - value.leading_zeros();
    let (_, by_value) =
        Sort::on_low_bits(&keys.values, num_bits(used_bits)).pairs(&keys.entries)?;
    let table_bits = 32..32 + num_bits(first_features.numel() as u64 - 1);
    keys.entries = Sort::new(&by_value, table_bits).keys()?;

    // A head is the first of a run of equal ids, so there is one for each distinct id.
    let mut is_head = per_id(DType::I32)?;
    match device {
        Device::Cpu => cpu::heads(&keys, &mut is_head),
        Device::Cuda(gpu) => cuda::heads(gpu, &keys, &mut is_head)?,
    }
    let heads_before = Lengths::new("heads", &is_head, 1).offsets()?;
    let mut distinct = UniqueOutputs {
        lengths: Tensor::empty(&[offsets.numel() - 1], offsets.dtype(), device)?,
        offsets: Tensor::empty(offsets.sizes(), offsets.dtype(), device)?,
        inverse: per_id(DType::I64)?,
        ids: Tensor::empty(&[heads_before.last_index()? as usize], ids.dtype(), device)?,
    };
    let sorted = &keys.entries;
    match device {
        Device::Cpu => cpu::distinct(&batch, sorted, &heads_before, &mut distinct)?,
        Device::Cuda(gpu) => cuda::distinct(gpu, &batch, sorted, &heads_before, &mut distinct)?,
    }
    Ok((distinct.lengths, distinct.offsets, distinct.ids, distinct.inverse))
}

impl<'a> UniqueInputs<'a> {
    fn new(
        first_ids: &'a Tensor,
        first_features: &'a Tensor,
        offsets: &'a Tensor,
        ids: &'a Tensor,
    ) -> Result<Self> {
        for (name, tensor) in [
            ("hash_size_cumsum", first_ids),
            ("hash_size_offsets", first_features),
            ("offsets", offsets),
            ("indices", ids),
        ] {
            check::indices(name, tensor, ids.device())?;
            check::countable(name, tensor)?;
            ensure!(name == "indices" || !tensor.is_empty(), "{name} must not be empty");
        }
        let (num_features, num_bags) = (first_ids.numel() - 1, offsets.numel() - 1);
        ensure!(
            num_bags.is_multiple_of(num_features),
            "offsets must have as many bags for each of the {num_features} features, got {num_bags}"
        );
        let batch_size = num_bags.checked_div(num_features).unwrap_or(0);
        Ok(Self { first_ids, first_features, offsets, ids, batch_size })
    }
}
