//! FBGEMM's schemas, and the checks of their arguments.

use super::moves::{SegmentMoves, SegmentStarts, SourceRows};
use super::{FeaturePermutation, Moved, Payload};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::sparse::offsets::{LengthPicks, Lengths};
use crate::torch::{DType, Op, Tensor, op};

pub const PERMUTE_1D: Op = op!(
    "_permute_1D_sparse_data(Tensor values, Tensor? weights, Tensor permute, Tensor lengths, \
     SymInt? permuted_lengths_sum) -> (Tensor, Tensor, Tensor?, Tensor, Tensor, Tensor?)",
    permute_segments,
);

pub fn permute_segments(
    values: &Tensor,
    weights: Option<&Tensor>,
    permute: &Tensor,
    lengths: &Tensor,
    total: Option<i64>,
) -> Result<Moved> {
    let (payload, device) = (Payload::new(values, weights)?, values.device());
    check::indices("permute", permute, device)?;
    let lengths = check::flat_indices("lengths", lengths, device)?;
    check::countable("lengths", &lengths)?;
    let mut permuted_lengths = Tensor::empty(permute.sizes(), lengths.dtype(), device)?;
    let selection = payload.select("lengths", &lengths, permute, Some(&mut permuted_lengths))?;
    payload.permute(permuted_lengths, selection, total)
}

pub const PERMUTE_2D: Op = op!(
    "_permute_2D_sparse_data(Tensor values, Tensor? weights, Tensor permute, Tensor lengths, \
     SymInt? permuted_lengths_sum) -> (Tensor, Tensor, Tensor?, Tensor, Tensor, Tensor?)",
    permute_features,
);

pub fn permute_features(
    values: &Tensor,
    weights: Option<&Tensor>,
    permute: &Tensor,
    lengths: &Tensor,
    total: Option<i64>,
) -> Result<Moved> {
    let &[num_features, batch_size] = lengths.sizes() else {
        return Err(invalid!("lengths must be 2-D, got shape {:?}", lengths.sizes()));
    };
    let features = FeaturePermutation { lengths, permute, num_features, batch_size };
    features.permute(&Payload::new(values, weights)?, &[permute.numel(), batch_size], total)
}

pub const PERMUTE_2D_FLAT: Op = op!(
    "_permute_2D_sparse_data_input1D(Tensor values, Tensor? weights, Tensor permute, \
     Tensor lengths, SymInt stride, SymInt? permuted_lengths_sum) \
     -> (Tensor, Tensor, Tensor?, Tensor, Tensor, Tensor?)",
    permute_flat_features,
);

pub fn permute_flat_features(
    values: &Tensor,
    weights: Option<&Tensor>,
    permute: &Tensor,
    lengths: &Tensor,
    stride: i64,
    total: Option<i64>,
) -> Result<Moved> {
    let (num_features, batch_size) = keys_of(lengths, "stride", stride)?;
    let features = FeaturePermutation { lengths, permute, num_features, batch_size };
    let sizes = [permute.numel().saturating_mul(batch_size)];
    features.permute(&Payload::new(values, weights)?, &sizes, total)
}

pub const SELECT_BY_KEY: Op = op!(
    "_keyed_jagged_index_select_dim1(Tensor values, Tensor? weights, Tensor lengths, \
     Tensor offsets, Tensor indices, SymInt batch_size, SymInt? selected_lengths_sum) \
     -> (Tensor, Tensor, Tensor?, Tensor, Tensor, Tensor?)",
    select_by_key,
);

pub fn select_by_key(
    values: &Tensor,
    weights: Option<&Tensor>,
    lengths: &Tensor,
    offsets: &Tensor,
    picks: &Tensor,
    batch_size: i64,
    total: Option<i64>,
) -> Result<Moved> {
    let (payload, device) = (Payload::new(values, weights)?, values.device());
    for (name, tensor) in [("lengths", lengths), ("offsets", offsets), ("indices", picks)] {
        check::indices(name, tensor, device)?;
    }
    check::countable("lengths", lengths)?;
    check::count("offsets", offsets.numel(), lengths.numel() + 1, "one more than lengths")?;
    check::offsets("offsets", offsets, Some((values.numel(), "values")))?;
    let (num_keys, batch_size) = keys_of(lengths, "batch_size", batch_size)?;

    let sizes = [num_keys.saturating_mul(picks.numel())];
    let mut picked_lengths = Tensor::empty(&sizes, lengths.dtype(), device)?;
    let mut segments = Tensor::empty(&sizes, DType::I32, device)?;
    let picking = LengthPicks {
        name: "indices",
        picks,
        batch_size,
        segments: &mut segments,
        lengths: Some(&mut picked_lengths),
    };
    let output_offsets =
        Lengths::new("lengths", lengths, values.numel()).picked(picking).offsets()?;
    let moves = SegmentMoves::new("indices", &segments, offsets, &output_offsets);
    let (values, weights) = payload.moved(&moves, "selected_lengths_sum", total)?;
    Ok((picked_lengths, values, weights, segments, output_offsets, None))
}

pub const SELECT_BY_OFFSETS: Op = op!(
    "_jagged_index_select_2d_forward_v2(Tensor values, Tensor indices, Tensor input_offsets, \
     Tensor output_offsets, SymInt? num_dense_output_rows) -> Tensor",
    select_by_offsets,
);

/// Both lists of offsets are the ends of their segments.
pub fn select_by_offsets(
    values: &Tensor,
    picks: &Tensor,
    source_ends: &Tensor,
    output_ends: &Tensor,
    total: Option<i64>,
) -> Result<Tensor> {
    check::rank("values", values, 2)?;
    check::indices("indices", picks, values.device())?;
    check::indices("input_offsets", source_ends, values.device())?;
    check::indices("output_offsets", output_ends, values.device())?;
    check::count("output_offsets", output_ends.numel(), picks.numel(), "as many as indices")?;
    check::offsets("input_offsets", source_ends, Some((values.sizes()[0], "values")))?;
    check::offsets("output_offsets", output_ends, None)?;
    let [source, output] = [source_ends, output_ends].map(SegmentStarts::of_ends);
    let moves = SegmentMoves { name: "indices", picks, source, output, is_from_lengths: false };
    let rows = SourceRows::of_matrix(values)?;
    moves.apply(&rows, moves.output_size("num_dense_output_rows", total, Some(rows.count))?)
}

pub const EXPAND: Op = op!(
    "expand_into_jagged_permute(Tensor permute, Tensor input_offset, Tensor output_offset, \
     SymInt output_size) -> Tensor",
    expand,
);

/// Expands a permutation of segments into one of their elements.
pub fn expand(permute: &Tensor, source: &Tensor, output: &Tensor, size: i64) -> Result<Tensor> {
    let device = permute.device();
    check::indices("permute", permute, device)?;
    for (name, offsets) in [("input_offset", source), ("output_offset", output)] {
        check::indices(name, offsets, device)?;
        check::count(name, offsets.numel(), permute.numel() + 1, "one more than permute")?;
        check::offsets(name, offsets, None)?;
    }
    let moves = SegmentMoves::new("permute", permute, source, output);
    moves.origins(moves.output_size("output_size", Some(size), None)?)
}

/// Returns the number of keys, and the number of lengths that each has.
fn keys_of(lengths: &Tensor, name: &str, batch_size: i64) -> Result<(usize, usize)> {
    let (count, batch_size) = (lengths.numel(), check::size(name, batch_size)?);
    ensure!(
        count.is_multiple_of(batch_size),
        "{name} must divide the {count} entries of lengths, got {batch_size}"
    );
    Ok((count.checked_div(batch_size).unwrap_or(0), batch_size))
}
