//! The twins of the structs in `csrc/sparse/rows.cu`.

use super::{Lookup, Place};
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, Status, Stream, VectorType, WithScratch};
use crate::error::Result;
use crate::sparse::table::Table;
use crate::torch::{DType, Device, Tensor};

/// The units that a block writes.
const PICK_TILE: usize = 1024;
const SUM_TILE: usize = 256;

#[repr(C)]
#[derive(Clone, Copy)]
struct Rows {
    data: *const u8,
    stride_bytes: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Counts {
    tiles: usize,
    rows: usize,
    entries: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct DeviceLookup {
    picks: Indices,
    matrix: Rows,
    picked: Rows,
    num_rows: usize,
    units_per_row: Divisor,
    earlier: Counts,
}

#[repr(C)]
struct RowsArgs {
    lookups: Table,
    num_tiles: usize,
    unit_bytes: u32,
}

#[repr(C)]
struct KeysArgs {
    lookups: Table,
    keys: *mut u8,
    num_entries: usize,
    num_rows: usize,
}

#[repr(C)]
struct RowSumsArgs {
    lookups: Table,
    keys: *const u8,
    entries: *const u8,
    num_entries: usize,
    num_rows: usize,
    num_tiles: usize,
    most_units: Divisor,
    unit: VectorType,
}

const _: () = assert!(size_of::<DeviceLookup>() == 112 && size_of::<RowsArgs>() == 3616);
const _: () = assert!(size_of::<KeysArgs>() == 3624);
const _: () = assert!(size_of::<WithScratch<RowSumsArgs>>() == 3680);

unsafe extern "C" {
    fn serrate_pick_rows(args: &RowsArgs, stream: Stream) -> Status;
    fn serrate_row_keys(args: &KeysArgs, stream: Stream) -> Status;
    fn serrate_row_sums(call: &WithScratch<RowSumsArgs>, stream: Stream) -> Status;
}

pub fn run(
    gpu: i32,
    lookups: &[Lookup],
    sources: &[&Tensor],
    targets: &mut [Tensor],
    is_transposed: bool,
) -> Result<()> {
    let dtype = targets[0].dtype();
    let rows = |data: *const u8, place: Place| Rows {
        data: data.wrapping_add(place.start.wrapping_mul(dtype.size())),
        stride_bytes: place.stride.wrapping_mul(dtype.size()),
    };
    let ends = |lookup: &Lookup| {
        let source = rows(sources[lookup.source.tensor].as_ptr(), lookup.source);
        [source, rows(targets[lookup.target.tensor].as_mut_ptr(), lookup.target)]
    };
    let ends: Vec<_> = lookups.iter().map(ends).collect();
    let of_rows = ends.iter().flatten().flat_map(|rows| [rows.data.addr(), rows.stride_bytes]);
    let row_bytes = |lookup: &Lookup| lookup.width * dtype.size();
    let unit_bytes = access_bytes(of_rows.chain(lookups.iter().map(row_bytes)));

    let mut all = Counts::default();
    let twin = |(lookup, [source, target]): (&Lookup, [Rows; 2])| {
        let (num_rows, num_picks) = (lookup.num_rows, lookup.picks.numel());
        let (units, earlier) = (row_bytes(lookup) / unit_bytes, all);
        let (matrix, picked, num_tiles) = match is_transposed {
            true => (target, source, (num_rows * units).div_ceil(SUM_TILE)),
            false => (source, target, (num_picks * units).div_ceil(PICK_TILE)),
        };
        all.tiles += num_tiles;
        all.rows = all.rows.wrapping_add(num_rows);
        all.entries += num_picks;
        let picks = Indices::of(lookup.picks);
        DeviceLookup { picks, matrix, picked, num_rows, units_per_row: units.into(), earlier }
    };
    let twins: Vec<_> = lookups.iter().zip(ends).map(twin).collect();
    let (table, _uploaded) = Table::of(&twins, gpu)?;
    if !is_transposed {
        let args = RowsArgs { lookups: table, num_tiles: all.tiles, unit_bytes: unit_bytes as u32 };
        // SAFETY: the lookups lie inside their tensors, on `gpu`, and their rows are aligned.
        return unsafe { cuda::launch(gpu, serrate_pick_rows, &args) };
    }

    let (keys, entries) = sorted_entries(gpu, table, all)?;
    let most_units = lookups.iter().map(row_bytes).max().unwrap_or(0) / unit_bytes;
    let args = RowSumsArgs {
        lookups: table,
        keys: keys.as_ptr(),
        entries: entries.as_ptr(),
        num_entries: all.entries,
        num_rows: all.rows,
        num_tiles: all.tiles,
        most_units: most_units.into(),
        unit: VectorType::new(dtype, unit_bytes / dtype.size()),
    };
    // SAFETY: as above, and the entries are those of these lookups.
    unsafe { cuda::launch_with_scratch(gpu, serrate_row_sums, args) }
}

fn sorted_entries(gpu: i32, lookups: Table, all: Counts) -> Result<(Tensor, Tensor)> {
    let mut keys = Tensor::empty(&[all.entries], DType::I32, Device::Cuda(gpu))?;
    let (num_entries, num_rows) = (all.entries, all.rows);
    if num_entries > 0 {
        let args = KeysArgs { lookups, keys: keys.as_mut_ptr(), num_entries, num_rows };
        // SAFETY: there is a key for each of the lookups' picks, on `gpu`.
        unsafe { cuda::launch(gpu, serrate_row_keys, &args) }?;
    }
    Sort::up_to(&keys, num_rows as u64).with_positions()
}
