//! Gives 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.

use super::columns::check_vectors;
use super::cuda;
use super::sorted::SortedLists;
use super::strings::{BYTES, StringColumns};
use crate::common::check;
use crate::common::offsets::clamped;
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Op, Str, Tensor, op};

pub const MASK: Op =
    op!("fused_string_mask(Tensor[] inputs, Tensor[] offsets, str[][] masks) -> Tensor[]", mask);
pub const MASK_TRACED: Op =
    op!("_fused_string_mask(Tensor[] inputs, Tensor[] offsets, str[][] masks) -> Tensor[]", mask);

pub fn mask(inputs: &[Tensor], offsets: &[Tensor], masks: &[Vec<Str>]) -> Result<Vec<Tensor>> {
    check_vectors(inputs, BYTES, "int8 or uint8")?;
    check::same_length(("inputs", inputs.len()), ("masks", masks.len()))?;
    let strings = StringColumns::listed("inputs", inputs, offsets)?.expect("there is an input");
    let lists = upload_masks(masks, strings.columns.device)?;
    let mut kept = strings.columns.allocate_flat(DType::F32)?;
    fill(&strings, &lists, &lists.items, &mut kept)?;
    Ok(kept)
}

/// Sorts each column's masks, and puts their offsets and then their bytes in one tensor, so that
/// one upload serves both.
fn upload_masks(masks: &[Vec<Str>], device: Device) -> Result<SortedLists<'static>> {
    let (mut sorted, mut column_offsets) = (Vec::<&[u8]>::new(), vec![0]);
    for list in masks {
        let start = sorted.len();
        sorted.extend(list.iter().map(Str::as_bytes));
        sorted[start..].sort_unstable_by_key(|mask| sort_key(mask));
        column_offsets.push(sorted.len());
    }
    let first_byte = (sorted.len() + 1) * size_of::<i64>();
    let num_bytes: usize = sorted.iter().map(|mask| mask.len()).sum();
    // Four words of padding keep the GPU from reading the last masks byte by byte.
    let mut words = vec![0_i64; (first_byte + num_bytes).div_ceil(size_of::<i64>()) + 4];
    words[0] = first_byte as i64;
    for (index, mask) in sorted.iter().enumerate() {
        let start = words[index] as usize;
        bytemuck::cast_slice_mut(&mut words)[start..][..mask.len()].copy_from_slice(mask);
        words[index + 1] = (start + mask.len()) as i64;
    }
    SortedLists::listed(&words, column_offsets, device)
}

/// Masks are sorted by length first, because lengths are cheaper to compare.
fn sort_key(string: &[u8]) -> (usize, &[u8]) {
    (string.len(), string)
}

pub const PACKED: Op = op!(
    "_packed_string_mask(Tensor bytes, Tensor offsets, Tensor? column_offsets, Tensor mask_bytes, \
     Tensor mask_byte_offsets, Tensor mask_offsets) -> Tensor",
    packed,
);

/// The result is 1-D with `column_offsets`, and `[columns, n]` without.
fn packed(
    bytes: &Tensor,
    offsets: &Tensor,
    column_offsets: Option<&Tensor>,
    mask_bytes: &Tensor,
    mask_byte_offsets: &Tensor,
    mask_offsets: &Tensor,
) -> Result<Tensor> {
    let buffers = [("mask_byte_offsets", mask_byte_offsets), ("mask_offsets", mask_offsets)];
    let lists = SortedLists::packed(buffers, 1, bytes.device())?;
    check::device("mask_bytes", mask_bytes, bytes.device())?;
    check::dtype("mask_bytes", mask_bytes, &[DType::U8])?;
    let strings = StringColumns::packed(bytes, offsets, column_offsets, lists.num_columns())?;
    let sizes = [lists.num_columns(), strings.columns.inputs[0].1.size];
    let sizes = if column_offsets.is_some() { &sizes[1..] } else { &sizes };
    strings.columns.with_output(sizes, DType::F32, |kept| {
        fill(&strings, &lists, &*mask_bytes.contiguous()?, kept)
    })
}

/// The items of `masks` are offsets into the bytes of `text`, which is contiguous.
fn fill(
    strings: &StringColumns,
    masks: &SortedLists,
    text: &Tensor,
    kept: &mut [Tensor],
) -> Result<()> {
    if let Device::Cuda(gpu) = strings.columns.device {
        return cuda::string_mask(gpu, strings, masks, text, kept);
    }
    let (offsets, text) = (masks.items.elements::<i64>(), text.bytes());
    let mask_at = |index: usize| &text[clamped(offsets[index], offsets[index + 1], text.len())];
    let ordered = list::of((0..masks.num_items).map(mask_at).map(sort_key))?;
    strings.columns.map(kept, |column| {
        let masks = &ordered[masks.range(column.index)];
        let string_at = strings.on_host(column);
        move |position| f32::from(masks.binary_search(&sort_key(string_at(position))).is_err())
    })
}
