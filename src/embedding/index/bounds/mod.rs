//! Finds offsets that are out of order and ids that are out of range, and repairs them or raises.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use self::cpu::BoundsFaults;
use self::cuda::FaultCount;
use crate::common::check;
use crate::embedding::batch::{Bags, count_features};
use crate::error::{Result, invalid};
use crate::torch::{DType, Device, InPlace, Op, Tensor, op};

pub const CHECK: Op = op!(
    "bounds_check_indices(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, \
     int bounds_check_mode, Tensor(c!) warning, Tensor(d!)? weights=None, Tensor? B_offsets=None, \
     SymInt max_B=-1, Tensor? b_t_map=None, int info_B_num_bits=-1, int info_B_mask=-1, \
     int bounds_check_version=1, bool prefetch_pipeline=False) -> ()",
    check_for_fbgemm,
);

/// The last six only choose among FBGEMM's kernels, and divide their work.
#[expect(clippy::too_many_arguments, reason = "FBGEMM's schema")]
fn check_for_fbgemm(
    rows_per_table: &Tensor,
    ids: &InPlace,
    offsets: &InPlace,
    mode: i64,
    warning: &InPlace,
    weights: Option<&InPlace>,
    first_bags: Option<&Tensor>,
    _max_batch_size: i64,
    _bag_infos: Option<&Tensor>,
    _sample_bits: i64,
    _sample_mask: i64,
    _version: i64,
    _is_pipelined: bool,
) -> Result<()> {
    if let Some(weights) = weights.filter(|weights| !weights.is_empty()) {
        check::same_length(("indices", ids.numel()), ("weights", weights.numel()))?;
    }
    check_bounds(rows_per_table, ids, offsets, mode, warning, first_bags)
}

pub fn check_bounds(
    rows_per_table: &Tensor,
    ids: &InPlace,
    offsets: &InPlace,
    mode: i64,
    warning: &InPlace,
    first_bags: Option<&Tensor>,
) -> Result<()> {
    let device = rows_per_table.device();
    let num_features = count_features("rows_per_table", rows_per_table, 0, device)?;
    let bags = Bags::with_first_bags(ids, offsets, first_bags, num_features, device)?;
    // The last offset becomes the number of ids.
    if offsets.dtype() == DType::I32 {
        check::countable("with int32 offsets, indices", ids)?;
    }
    check::counter("warning", warning, device)?;

    let input =
        BoundsInput { rows_per_table, ids, offsets, first_bags, batch_size: bags.batch_size };
    let warning = match mode {
        0 => return refuse_faults(input, ids, offsets),
        1 => Some(warning),
        2 => None,
        _ => {
            let modes = "0 (FATAL), 1 (WARNING) or 2 (IGNORE)";
            return Err(invalid!("bounds_check_mode must be {modes}, got {mode}"));
        }
    };
    check::writable("indices", ids)?;
    check::writable("offsets", offsets)?;
    match device {
        Device::Cpu => BoundsFaults::find(input)?.repair(ids, offsets, warning),
        Device::Cuda(gpu) => {
            cuda::check_bounds(gpu, input, [ids, offsets], FaultCount::Callers(warning))?
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct BoundsInput<'a> {
    rows_per_table: &'a Tensor,
    ids: &'a Tensor,
    offsets: &'a Tensor,
    /// Without each feature's first bag, all have `batch_size` bags.
    first_bags: Option<&'a Tensor>,
    batch_size: usize,
}

/// On a GPU, this waits for the stream. If there is a fault, the CPU describes it.
fn refuse_faults(input: BoundsInput, ids: &InPlace, offsets: &InPlace) -> Result<()> {
    let Device::Cuda(gpu) = ids.device() else {
        return BoundsFaults::find(input)?.refuse();
    };
    let mut count = Tensor::empty(&[1], DType::I64, ids.device())?;
    cuda::check_bounds(gpu, input, [ids, offsets], FaultCount::Own(&mut count))?;
    if count.last_index()? == 0 {
        return Ok(());
    }
    let first_bags = input.first_bags.map(Tensor::to_host).transpose()?;
    let on_host = BoundsInput {
        rows_per_table: &input.rows_per_table.to_host()?,
        ids: &ids.to_host()?,
        offsets: &offsets.to_host()?,
        first_bags: first_bags.as_ref(),
        ..input
    };
    BoundsFaults::find(on_host)?.refuse()
}
