//! Pads segments that are given by their lengths: those of one tensor, or of several keys.

use std::slice;

use super::gather::{Gather, Padding};
use super::{cumsum, shape};
use crate::common::check::{self, Item};
use crate::error::{Result, ensure, invalid};
use crate::torch::{Op, Tensor, op};

/// Calls `function` with a tensor whose dims after the first `count` are joined into one.
fn with_flat_rows(
    tensor: &Tensor,
    count: usize,
    function: impl FnOnce(&Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let (outer, row) = tensor.sizes().split_at(count);
    let width = shape::row_width(
        "the input",
        row.iter().fold(1, |width, &size| size.saturating_mul(width)),
    )?;
    match row.len() {
        1 => function(tensor, width),
        _ => function(&*tensor.contiguous()?.reshaped(&[outer, &[width]].concat())?, width),
    }
}

pub const PACK: Op =
    op!("_pack_segments(Tensor t_in, Tensor lengths, SymInt max_length) -> Tensor", pack);

pub fn pack(values: &Tensor, lengths: &Tensor, max_length: i64) -> Result<Tensor> {
    let [num_rows, row @ ..] = values.sizes() else {
        return Err(invalid!("t_in must have at least one dim, got a scalar"));
    };
    let offsets = cumsum::offsets_of("lengths", lengths, *num_rows, values.device())?;
    let outer = [lengths.numel(), check::size("max_length", max_length)?];
    let pad = |values: &Tensor, width| {
        Gather::pad(values, slice::from_ref(&offsets), &[outer[0], outer[1], width], Padding::ZERO)
            .copy()
    };
    with_flat_rows(values, 1, pad)?.into_front(&[&outer, row].concat())
}

pub const UNPACK: Op = op!(
    "_pack_segments_backward(Tensor data, Tensor lengths, SymInt total_length, SymInt max_length) \
     -> Tensor",
    unpack,
);

pub fn unpack(data: &Tensor, lengths: &Tensor, num_rows: i64, max_length: i64) -> Result<Tensor> {
    let num_rows = check::size("total_length", num_rows)?;
    let offsets = cumsum::offsets_of("lengths", lengths, num_rows, data.device())?;
    let outer = [lengths.numel(), check::size("max_length", max_length)?];
    let sizes = data.sizes();
    ensure!(
        sizes.starts_with(&outer),
        "the shape of data must begin with {outer:?}, got {sizes:?}"
    );
    let take = |data: &Tensor, width| {
        Gather::take(data, slice::from_ref(&offsets), &[num_rows, width]).copy()
    };
    with_flat_rows(data, 2, take)?.into_front(&[&[num_rows], &sizes[2..]].concat())
}

pub const PAD_KEYS: Op = op!(
    "_stacked_jagged_2d_to_dense(Tensor values, Tensor lengths, SymInt[] offset_per_key, \
     SymInt[] max_lengths_per_key, int padding_value) -> Tensor[]",
    pad_keys,
);

/// Returns each key's dense tensor, and then the offsets of all as `[T, B + 1]`.
pub fn pad_keys(
    values: &Tensor,
    lengths: &Tensor,
    key_offsets: &[i64],
    max_lengths: &[i64],
    padding_value: i64,
) -> Result<Vec<Tensor>> {
    shape::values("values", values)?;
    check::flat_indices("lengths", lengths, values.device())?;
    let [num_keys, batch_size] = shape::matrix("lengths", lengths)?;
    check::count(
        "max_lengths_per_key",
        max_lengths.len(),
        num_keys,
        "one for each row of lengths",
    )?;
    check::count(
        "offset_per_key",
        key_offsets.len(),
        num_keys + 1,
        "one more than lengths has rows",
    )?;
    check::ascending("offset_per_key", key_offsets)?;
    check::below(Item("offset_per_key", num_keys), key_offsets[num_keys], values.sizes()[0] + 1)?;
    let (offsets, padding) =
        (cumsum::complete(lengths)?, Padding::integer(padding_value, values.dtype())?);
    let pad = |(key, &max_length)| {
        let rows = values.part(key_offsets[key] as usize..key_offsets[key + 1] as usize)?;
        check::lengths("lengths", &*lengths.line(0, key)?, rows.sizes()[0])?;
        let max_length = check::size(Item("max_lengths_per_key", key), max_length)?;
        let sizes = [&[batch_size, max_length], &values.sizes()[1..]].concat();
        Gather::pad(&rows, slice::from_ref(&*offsets.line(0, key)?), &sizes, padding).copy()
    };
    let mut results: Vec<_> = max_lengths.iter().enumerate().map(pad).collect::<Result<_>>()?;
    results.push(offsets);
    Ok(results)
}
