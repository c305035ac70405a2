//! Builds the table of bands that regroups features, from the names of their keys.

use std::collections::HashMap;

use super::columns::BAND_FIELDS;
use crate::common::check::{self, Item};
use crate::cuda::upload_all;
use crate::error::{Result, invalid};
use crate::torch::{Op, Str, Tensor, op};

/// A row of `permutes`, which describes one band.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
struct BandRow {
    source: i32,
    target: i32,
    source_column: i32,
    target_column: i32,
    width: i32,
    /// Links the rows that have the same key, which only FBGEMM's kernels need. A key's first row
    /// has the index of its second, or 0. A later row has minus the next one's index, and the last
    /// has minus the number of rows.
    next: i32,
}

const _: () = assert!(size_of::<BandRow>() == size_of::<[i32; BAND_FIELDS]>());

pub const REGROUP_ARGUMENTS: Op = op!(
    "kt_regroup_arguments(Tensor embs, str[][] keys, int[][] lengths, str[][] groups) \
     -> (Tensor, Tensor, Tensor, int[])",
    regroup_arguments,
);

/// `model` only gives the device. If two tensors have the same key, the first one's is used.
pub fn regroup_arguments(
    model: &Tensor,
    keys: &[Vec<Str>],
    widths: &[Vec<i64>],
    groups: &[Vec<Str>],
) -> Result<(Tensor, Tensor, Tensor, Vec<i64>)> {
    check::same_length(("keys", keys.len()), ("lengths", widths.len()))?;
    // Each key has its band, and the index of the last row that used it.
    let mut sources: HashMap<&[u8], (BandRow, Option<usize>)> = HashMap::new();
    let mut source_widths = vec![0; keys.len()];
    for (source, column) in source_widths.iter_mut().enumerate() {
        let (name, keys) = (Item("lengths", source), &keys[source]);
        check::count(name, widths[source].len(), keys.len(), "one for each key")?;
        for (key, &width) in keys.iter().zip(&widths[source]) {
            let source_column = append_columns(name, column, width)?;
            let (source, width) = (source as i32, width as i32);
            let row = BandRow { source, source_column, width, ..BandRow::default() };
            sources.entry(key.as_bytes()).or_insert((row, None));
        }
    }

    let num_rows: usize = groups.iter().map(Vec::len).sum();
    let (mut rows, mut target_widths) =
        (Vec::<BandRow>::with_capacity(num_rows), vec![0; groups.len()]);
    for (target, column) in target_widths.iter_mut().enumerate() {
        let name = Item("groups", target);
        for key in groups[target].iter().map(Str::as_bytes) {
            let (row, last_use) = sources.get_mut(key).ok_or_else(|| {
                invalid!("{name} must name only keys, got {:?}", String::from_utf8_lossy(key))
            })?;
            let target_column = append_columns(name, column, row.width.into())?;
            let mut row = BandRow { target: target as i32, target_column, ..*row };
            let number = rows.len() as i32;
            if let Some(earlier) = last_use.replace(rows.len()) {
                rows[earlier].next = if rows[earlier].next == 0 { number } else { -number };
                row.next = -(num_rows as i32);
            }
            rows.push(row);
        }
    }

    let [rows, sources, targets] = upload_all(
        [
            (bytemuck::cast_slice(&rows), &[num_rows, BAND_FIELDS]),
            (&source_widths, &[keys.len()]),
            (&target_widths, &[groups.len()]),
        ],
        model.device(),
    )?;
    Ok((rows, sources, targets, target_widths.into_iter().map(i64::from).collect()))
}

/// Adds `width` columns to a matrix, and returns the first of them.
fn append_columns(name: Item, next_column: &mut i32, width: i64) -> Result<i32> {
    let total = (check::size(name, width)? as u64) + *next_column as u64;
    let end = i32::try_from(total)
        .map_err(|_| invalid!("{name} must have fewer than 2^31 columns, got {total} or more"))?;
    Ok(std::mem::replace(next_column, end))
}
