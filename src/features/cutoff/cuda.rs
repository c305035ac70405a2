//! Launches `csrc/features/cutoff.cu`.

use std::ptr;

use super::{Column, Level, Lists};
use crate::common::divisor::Divisor;
use crate::common::scan;
use crate::cuda::{self, Indices, MutableIndices, Number, Status, Stream};
use crate::error::Result;
use crate::features::cuda::{Column as Tiled, ColumnsArgs};
use crate::list;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("features/cutoff.cu");

/// Fills the lists and returns the values, for whose sizes it waits.
pub fn cut(gpu: i32, columns: &[Column], lists: &mut [Lists]) -> Result<Vec<Tensor>> {
    let scratch = |len| Tensor::empty(&[len], DType::I64, Device::Cuda(gpu));
    let mut moves = scratch(lists.iter().map(|lists| lists.offsets.numel()).sum())?;
    let (mut next_move, mut num_tiles) = (moves.as_mut_ptr(), 0);
    let cutoffs = list::of(columns.iter().zip(lists).map(|(column, lists)| {
        let cutoff = Cutoff::new(column, lists, num_tiles, next_move);
        next_move = next_move.wrapping_add(lists.offsets.numel() * size_of::<i64>());
        let num_items = match &lists.level {
            Level::One { .. } => lists.offsets.numel(),
            Level::Two { outer } => lists.offsets.numel().max(outer.numel()),
        };
        num_tiles += num_items.div_ceil(CUTOFF_TILE_SIZE);
        (cutoff, num_items)
    }))?;
    let (cutoffs, num_items): (Vec<_>, Vec<_>) = cutoffs.into_iter().unzip();
    let table = cuda::upload_structs(&cutoffs, gpu)?;
    let rows = || num_items.iter().map(|&size| (ptr::null_mut(), size, 0));

    let mut sums = scratch(num_tiles)?;
    // SAFETY: the table describes tensors on `gpu` that outlive these launches, and each tile of
    // rows has a sum.
    unsafe { launch(gpu, serrate_measure_cutoffs, &table, &mut sums, rows()) }?;
    let mut sums = scan::offsets(&sums)?;
    let on_host = sums.to_host()?;
    // SAFETY: as above.
    unsafe { launch(gpu, serrate_place_cutoffs, &table, &mut sums, rows()) }?;

    let sums_before = on_host.elements::<i64>();
    let before =
        |index| sums_before[cutoffs.get(index).map_or(num_tiles, |it: &Cutoff| it.first_tile)];
    let allocate = |(index, column): (usize, &Column)| {
        column.allocate_values(before(index + 1).wrapping_sub(before(index)))
    };
    let mut values = list::try_collect(columns.iter().enumerate().map(allocate))?;
    let outputs = values.iter_mut().map(|it| (it.as_mut_ptr(), it.numel(), it.dtype().size()));
    // SAFETY: as above, and all values have one dtype.
    unsafe { launch(gpu, serrate_copy_cutoffs, &table, &mut sums, outputs) }?;
    Ok(values)
}

impl Cutoff {
    fn new(column: &Column, lists: &mut Lists, first_tile: usize, moves: *mut u8) -> Self {
        let [new_outer, num_dropped, num_padded] = match &mut lists.level {
            Level::One { num_dropped, num_padded } => [None, Some(num_dropped), Some(num_padded)],
            Level::Two { outer } => [Some(outer), None, None],
        }
        .map(MutableIndices::optional);
        Self {
            values: column.values.as_ptr(),
            value_stride: column.values.stride_bytes(0),
            num_values: column.values.numel(),
            offsets: Indices::of(column.offsets),
            outer: Indices::optional(column.outer),
            limit: column.limit.into(),
            drops_left: column.drops_left,
            pads_left: column.pads_left,
            first_tile,
            moves,
            new_offsets: MutableIndices::of(&mut lists.offsets),
            new_outer,
            num_dropped,
            num_padded,
        }
    }
}

/// `items` has each column's output, the number of its items, and the bytes of one.
///
/// # Safety
/// `table` has a valid [`Cutoff`] for each column, and the rest is what `launcher` asks for.
unsafe fn launch(
    gpu: i32,
    launcher: unsafe extern "C" fn(&ColumnsArgs<CutoffTask>, Stream) -> Status,
    table: &Tensor,
    tile_sums: &mut Tensor,
    items: impl ExactSizeIterator<Item = (*mut u8, usize, usize)>,
) -> Result<()> {
    let (first, tile_sums) = (table.as_ptr().cast::<Cutoff>(), tile_sums.as_mut_ptr());
    let columns = list::of(items.enumerate().map(|(index, (output, size, stride_bytes))| {
        let parameters = CutoffTask { column: first.wrapping_add(index), tile_sums };
        Tiled { input: ptr::null(), stride_bytes, output, size, parameters }
    }))?;
    let (num_columns, packing) = (columns.len(), ptr::null());
    let args =
        ColumnsArgs { columns: columns.as_ptr(), num_columns, packing, dtype: Number::Int64 };
    // SAFETY: the caller vouches for all of it.
    unsafe { cuda::launch(gpu, launcher, &args) }
}
