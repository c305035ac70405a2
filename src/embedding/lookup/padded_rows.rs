//! Refuses INT8 tables whose codes are padded to a multiple of four, as FBGEMM's CUDA op pads them.
//!
//! With the width that they had before, such rows would be read at the wrong stride. A lookup is not
//! told how many rows a table has. So the padding shows only in the table's size and, where the host
//! can read them, in its scales.

use std::iter;

use super::tables::Tables;
use crate::common::list;
use crate::embedding::buffer::PLACED_ON_DEVICE;
use crate::embedding::columns::FeatureColumns;
use crate::embedding::format::{Format, ScaleAndBias};
use crate::error::{Error, Result, invalid};
use crate::torch::{Device, Tensor};

/// Bytes that are read at the wrong stride pass for a scale about half of the time.
const ROWS_EXAMINED: usize = 32;

/// For tables that all have this width.
pub fn refuse(tables: &Tables, dim: usize) -> Result<()> {
    match tables.device.device() {
        _ if tables.format != Format::Int8 || dim.is_multiple_of(4) => Ok(()),
        Device::Cpu => refuse_on_host(tables, iter::repeat_n(dim, tables.weights_offsets.numel())),
        Device::Cuda(_) => {
            let is_padded = |buffer: &Tensor| {
                holds_rows(buffer.numel(), padded(dim)) && !holds_rows(buffer.numel(), dim)
            };
            if buffers(tables).any(is_padded) { Err(refusal(dim)) } else { Ok(()) }
        }
    }
}

pub fn refuse_in_pooled(tables: &Tables, columns: FeatureColumns) -> Result<()> {
    match tables.device.device() {
        _ if tables.format != Format::Int8 => Ok(()),
        _ if columns.num_features() == 1 => refuse(tables, columns.total_dim),
        Device::Cpu => refuse_on_host(tables, columns.on_host()?.iter().map(|each| each.len())),
        // Only the GPU knows the widths.
        Device::Cuda(_) => Ok(()),
    }
}

fn refuse_on_host(tables: &Tables, dims: impl Iterator<Item = usize>) -> Result<()> {
    let starts = tables.weights_offsets.indices()?;
    let placements = tables.placements.map(Tensor::indices).transpose()?;
    let place_of = |feature: usize| {
        let is_on_host = placements.as_ref().is_some_and(|all| all[feature] != PLACED_ON_DEVICE);
        (usize::from(is_on_host), starts[feature] as usize)
    };
    let mut places = list::of((0..starts.len()).map(place_of))?;
    places.sort_unstable();
    for (feature, dim) in dims.enumerate().filter(|(_, dim)| !dim.is_multiple_of(4)) {
        // A table ends where the next one begins, or with its buffer.
        let (buffer, start) = place_of(feature);
        let bytes = buffers(tables).nth(buffer).map_or(&[][..], Tensor::bytes);
        let next = places.get(places.partition_point(|&place| place <= (buffer, start)));
        let end = next.filter(|next| next.0 == buffer).map_or(bytes.len(), |next| next.1);
        let table = bytes.get(start..end).unwrap_or_default();
        if reads_as_rows(table, padded(dim)) && !reads_as_rows(table, dim) {
            return Err(refusal(dim));
        }
    }
    Ok(())
}

fn buffers<'a>(tables: &'a Tables) -> impl Iterator<Item = &'a Tensor> {
    iter::once(&*tables.device).chain(tables.host.as_deref())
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
    let mut scales = rows.map(|row| ScaleAndBias::read(&row[dim..]).0[0]);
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
