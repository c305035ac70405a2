//! Between jagged `values [R, D]` and dense `[B, L1, .., Ln, D]`.
//!
//! These are the gradient-free kernels behind the public ops of `python/serrate/_ops/jagged.py`.

mod cpu;
mod cuda;
mod padding;

use padding::Padding;

use crate::check::{self, Item};
use crate::error::{Result, ensure, invalid};
use crate::torch::{Device, Op, Tensor, op};

const MAX_LEVELS: usize = 8;
const MAX_ROW_WIDTH: usize = 1 << 31;

pub const TO_DENSE: Op = op!(
    "_jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, \
     float padding_value=0) -> Tensor",
    to_dense,
);

/// 1-D values are rows of one element, and the result then has no dim for the row.
fn to_dense(
    values: &Tensor,
    offsets: &[Tensor],
    max_lengths: &[i64],
    padding_value: f64,
) -> Result<Tensor> {
    let device = values.device();
    let (num_lengths, num_levels) = (max_lengths.len(), offsets.len());
    ensure!(
        num_lengths == num_levels,
        "max_lengths.size(), {num_lengths} != num_jagged_dim, {num_levels}"
    );
    let batch_size = check_offsets("offsets", offsets, device)?;
    ensure!(
        matches!(values.rank(), 1 | 2),
        "values must be 1-D or 2-D, got shape {:?}",
        values.sizes()
    );
    let row_shape = &values.sizes()[1..];
    check_row_width("values", row_shape.iter().product())?;
    let padding = Padding::new(padding_value, values.dtype())?;

    let mut sizes = Vec::with_capacity(num_levels + 2);
    sizes.push(batch_size);
    for (level, &max_length) in max_lengths.iter().enumerate() {
        sizes.push(check::size(Item("max_lengths", level), max_length)?);
    }
    sizes.extend(row_shape);
    let mut dense = Tensor::empty(&sizes, values.dtype(), device)?;
    match device {
        _ if dense.is_empty() => {}
        Device::Cpu => cpu::to_dense(values, offsets, padding, &mut dense)?,
        Device::Cuda(gpu) => cuda::to_dense(gpu, values, offsets, padding, &mut dense)?,
    }
    Ok(dense)
}

pub const TO_JAGGED: Op =
    op!("_dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L) -> Tensor", to_jagged);

fn to_jagged(dense: &Tensor, offsets: &[Tensor], num_rows: Option<i64>) -> Result<Tensor> {
    let device = dense.device();
    let batch_size = check_offsets("x_offsets", offsets, device)?;
    let &[dense_batch_size, ref max_lengths @ .., width] = dense.sizes() else {
        return Err(invalid!("dense must be [B, L1, .., Ln, D], got shape {:?}", dense.sizes()));
    };
    let (num_levels, num_lengths) = (offsets.len(), max_lengths.len());
    ensure!(
        num_levels == num_lengths,
        "x_offsets.size(), {num_levels} != num_jagged_dim, {num_lengths}"
    );
    ensure!(
        dense_batch_size == batch_size,
        "outer_dense_size, {dense_batch_size} != offsets[0].numel() - 1, {batch_size}"
    );
    check_row_width("dense", width)?;
    let num_rows = match num_rows {
        Some(num_rows) => check::size("total_L", num_rows)?,
        None => check::size("the last offset", offsets[num_levels - 1].last_index()?)?,
    };

    let has_no_segments = |level: &Tensor| level.numel() == 1;
    if dense.is_empty() || offsets.iter().any(has_no_segments) {
        return Tensor::zeros(&[num_rows, width], dense.dtype(), device);
    }
    let mut values = Tensor::empty(&[num_rows, width], dense.dtype(), device)?;
    match device {
        _ if values.is_empty() => {}
        Device::Cpu => cpu::to_jagged(dense, offsets, &mut values)?,
        Device::Cuda(gpu) => cuda::to_jagged(gpu, dense, offsets, &mut values)?,
    }
    Ok(values)
}

/// Returns the batch size.
fn check_offsets(name: &str, offsets: &[Tensor], device: Device) -> Result<usize> {
    ensure!(
        (1..=MAX_LEVELS).contains(&offsets.len()),
        "unsupported number of jagged dim {}: {name} must have 1 to {MAX_LEVELS} levels",
        offsets.len()
    );
    for (depth, level) in offsets.iter().enumerate() {
        check::indices(Item(name, depth), level, device)?;
        ensure!(!level.is_empty(), "{} must have at least one entry, got none", Item(name, depth));
    }
    Ok(offsets[0].numel() - 1)
}

fn check_row_width(name: &str, width: usize) -> Result<()> {
    ensure!(width <= MAX_ROW_WIDTH, "a row of {name} may have up to 2^31 elements, got {width}");
    Ok(())
}

/// The rows of a tensor: its last dim, or single elements if it has only one dim.
struct RowLayout {
    bytes: usize,
    /// The bytes between a row's elements, if they do not follow each other.
    scattered_stride: Option<usize>,
}

impl RowLayout {
    fn of(tensor: &Tensor) -> Self {
        let (last, element_bytes) = (tensor.rank() - 1, tensor.dtype().size());
        let width = if last == 0 { 1 } else { tensor.sizes()[last] };
        let is_scattered = width > 1 && tensor.strides()[last] != 1;
        Self {
            bytes: width * element_bytes,
            scattered_stride: is_scattered.then(|| tensor.stride_bytes(last)),
        }
    }
}

/// How many items the segments of each level divide: those of the next level, or `num_rows`.
fn child_counts(offsets: &[Tensor], num_rows: usize) -> impl Iterator<Item = usize> {
    offsets[1..].iter().map(|level| level.numel() - 1).chain([num_rows])
}
