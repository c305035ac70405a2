//! Refuses INT8 tables whose codes are padded to a multiple of four, as FBGEMM's CUDA op pads them.
//!
//! With the width that they had before, such rows would be read at the wrong stride. A lookup is not
//! told how many rows a table has. So the padding shows only in the table's size and, where the host
//! can read them, in its scales.

use std::iter;

use crate::embedding::batch::PooledColumns;
use crate::embedding::tables::{Format, ScaleAndBias, Weights};
use crate::error::{Error, Result, invalid};
use crate::list;
use crate::torch::Device;

/// Bytes that are read at the wrong stride pass for a scale about half of the time.
const ROWS_EXAMINED: usize = 32;

/// Examines the tables of features that all have this width.
pub fn refuse(weights: &Weights, num_features: usize, dim: usize, on: Device) -> Result<()> {
    match on {
        _ if weights.format != Format::Int8 || dim.is_multiple_of(4) => Ok(()),
        Device::Cpu => refuse_on_cpu(weights, iter::repeat_n(dim, num_features)),
        Device::Cuda(_) => {
            let is_padded = |len| holds_rows(len, padded(dim)) && !holds_rows(len, dim);
            let has_padding = weights.storage().spans().any(|span| is_padded(span.len()));
            if has_padding { Err(refusal(dim)) } else { Ok(()) }
        }
    }
}

pub fn refuse_in_pooled(weights: &Weights, columns: PooledColumns, on: Device) -> Result<()> {
    match on {
        _ if weights.format != Format::Int8 => Ok(()),
        _ if columns.num_features() == 1 => refuse(weights, 1, columns.total_dim, on),
        Device::Cpu => refuse_on_cpu(weights, columns.on_host()?.iter().map(|each| each.len())),
        // Only the GPU knows the widths.
        Device::Cuda(_) => Ok(()),
    }
}

fn refuse_on_cpu(weights: &Weights, dims: impl ExactSizeIterator<Item = usize>) -> Result<()> {
    let weights = weights.on_cpu()?;
    let tables =
        list::of(dims.enumerate().map(|(feature, dim)| (weights.of(feature, dim).0.bytes, dim)))?;
    // Each slice reaches to the end of its buffer, so that end tells the two buffers apart.
    let position = |bytes: &[u8]| (bytes.as_ptr_range().end.addr(), bytes.as_ptr().addr());
    let mut positions = list::of(tables.iter().map(|(bytes, _)| position(bytes)))?;
    positions.sort_unstable();
    for &(bytes, dim) in tables.iter().filter(|(_, dim)| !dim.is_multiple_of(4)) {
        // A table ends where the next one begins, or with its buffer.
        let (end, start) = position(bytes);
        let next = positions.get(positions.partition_point(|&other| other <= (end, start)));
        let table = &bytes[..next.filter(|next| next.0 == end).map_or(end, |next| next.1) - start];
        if reads_as_rows(table, padded(dim)) && !reads_as_rows(table, dim) {
            return Err(refusal(dim));
        }
    }
    Ok(())
}

fn padded(dim: usize) -> usize {
    dim.next_multiple_of(4)
}

fn holds_rows(bytes: usize, dim: usize) -> bool {
    bytes.is_multiple_of(Format::Int8.row_bytes(dim))
}

/// Quantising gives no negative scale.
fn reads_as_rows(table: &[u8], dim: usize) -> bool {
    let rows = table.chunks(Format::Int8.row_bytes(dim)).take(ROWS_EXAMINED);
    let mut scales = rows.map(|row| ScaleAndBias::read(&row[dim..]).scale);
    holds_rows(table.len(), dim) && !scales.any(|scale| scale < 0.0)
}

fn refusal(dim: usize) -> Error {
    let [expected, actual] = [dim, padded(dim)].map(|dim| Format::Int8.row_bytes(dim));
    invalid!(
        "an INT8 table of width {dim} must have rows of {expected} bytes, got rows of {actual}, as \
         FBGEMM's CUDA op pads them. Look it up with a width of {}, and keep the first {dim} columns",
        padded(dim)
    )
}
