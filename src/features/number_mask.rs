//! Gives 0.0 where a value equals one of its column's masks, and 1.0 elsewhere.
//!
//! A mask is a double, converted to the values' dtype as `as` does: integers truncate and saturate.

use super::columns::{InputColumns, check_vectors};
use super::cuda::{self, MAX_COMPARED_MASKS};
use super::sorted::{SortedLists, upper_bound};
use crate::common::check;
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Element, Op, Tensor, op};

const DTYPES: &[DType] = &[DType::F32, DType::F64, DType::I32, DType::I64];

pub const MASK: Op =
    op!("fused_number_mask(Tensor[] inputs, float[][] masks) -> Tensor[]", mask_vectors);
pub const MASK_TRACED: Op =
    op!("_fused_number_mask(Tensor[] inputs, float[][] masks) -> Tensor[]", mask_vectors);

fn mask_vectors(inputs: &[Tensor], masks: &[Vec<f64>]) -> Result<Vec<Tensor>> {
    check_vectors(inputs, DTYPES, "float32, float64, int32, or int64")?;
    mask(inputs, masks)
}

pub const MASK_ANY_RANK: Op =
    op!("_fused_number_mask__any_rank(Tensor[] inputs, float[][] masks) -> Tensor[]", mask);
pub const MASK_ANY_RANK_TRACED: Op =
    op!("_fused_number_mask__any_rank_traced(Tensor[] inputs, float[][] masks) -> Tensor[]", mask);

/// Each output has its input's shape, which saves the Python wrapper two views of each column.
pub fn mask(inputs: &[Tensor], masks: &[Vec<f64>]) -> Result<Vec<Tensor>> {
    check::same_length(("inputs", inputs.len()), ("masks", masks.len()))?;
    let Some(columns) = InputColumns::listed("inputs", inputs, DTYPES)? else {
        return Ok(Vec::new());
    };
    let (mut sorted, mut offsets) = (Vec::new(), vec![0]);
    for list in masks {
        let start = sorted.len();
        sorted.extend(list.iter().filter(|mask| !mask.is_nan()));
        sorted[start..].sort_unstable_by(f64::total_cmp);
        offsets.push(sorted.len());
    }
    let lists = SortedLists::listed(bytemuck::cast_slice(&sorted), offsets, columns.device)?;
    let mut kept = columns.allocate(inputs.iter().map(Tensor::sizes), DType::F32)?;
    fill(&columns, &lists, &mut kept)?;
    Ok(kept)
}

pub const PACKED: Op = op!(
    "_packed_number_mask(Tensor values, Tensor? offsets, Tensor mask_bits, Tensor mask_offsets) \
     -> Tensor",
    packed,
);

fn packed(
    values: &Tensor,
    offsets: Option<&Tensor>,
    mask_bits: &Tensor,
    mask_offsets: &Tensor,
) -> Result<Tensor> {
    let buffers = [("mask_bits", mask_bits), ("mask_offsets", mask_offsets)];
    let lists = SortedLists::packed(buffers, 0, values.device())?;
    let columns = InputColumns::packed(values, offsets, lists.num_columns(), DTYPES)?;
    columns.with_output(values.sizes(), DType::F32, |kept| fill(&columns, &lists, kept))
}

fn fill(columns: &InputColumns, masks: &SortedLists, kept: &mut [Tensor]) -> Result<()> {
    match (columns.device, columns.dtype) {
        (Device::Cpu, DType::F32) => on_cpu(columns, masks, kept, |mask| mask as f32),
        (Device::Cpu, DType::F64) => on_cpu(columns, masks, kept, |mask| mask),
        (Device::Cpu, DType::I32) => on_cpu(columns, masks, kept, |mask| mask as i32),
        (Device::Cpu, _) => on_cpu(columns, masks, kept, |mask| mask as i64),
        (Device::Cuda(gpu), _) => cuda::number_mask(gpu, columns, masks, kept),
    }
}

fn on_cpu<T: Element + PartialOrd>(
    columns: &InputColumns,
    masks: &SortedLists,
    kept: &mut [Tensor],
    convert: impl Fn(f64) -> T,
) -> Result<()> {
    let converted = list::of(masks.doubles().iter().copied().map(convert))?;
    columns.map(kept, |column| {
        let masks = &converted[masks.range(column.index)];
        let value_at = column.values::<T>();
        move |position| {
            let value = value_at(position);
            let candidates = match masks.len() {
                ..=MAX_COMPARED_MASKS => masks,
                _ => &masks[upper_bound(masks, |mask| value < mask).saturating_sub(1)..][..1],
            };
            f32::from(candidates.iter().fold(true, |is_kept, &mask| is_kept & (mask != value)))
        }
    })
}
