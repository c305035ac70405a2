//! Launches the kernels of `csrc/sparse/rows.cu`.

use super::{MatrixLocation, RowSelect};
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, VectorType, WithScratch};
use crate::error::Result;
use crate::sparse::cuda::InlineList;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("sparse/rows.cu");

pub fn run(
    gpu: i32,
    selects: &[RowSelect],
    sources: &[&Tensor],
    targets: &mut [Tensor],
    is_transposed: bool,
) -> Result<()> {
    let dtype = targets[0].dtype();
    let rows_at = |data: *mut u8, location: MatrixLocation| StridedRows {
        data: data.wrapping_add(location.start.wrapping_mul(dtype.size())),
        stride_bytes: location.stride.wrapping_mul(dtype.size()),
    };
    let ends = |select: &RowSelect| {
        let source = rows_at(sources[select.source.tensor].as_ptr().cast_mut(), select.source);
        [source, rows_at(targets[select.target.tensor].as_mut_ptr(), select.target)]
    };
    let ends: Vec<_> = selects.iter().map(ends).collect();
    let of_rows = ends.iter().flatten().flat_map(|rows| [rows.data.addr(), rows.stride_bytes]);
    let row_bytes = |select: &RowSelect| select.width * dtype.size();
    let vector_bytes = access_bytes(of_rows.chain(selects.iter().map(row_bytes)));

    let (mut num_tiles, mut num_rows, mut num_entries) = (0, 0_usize, 0);
    let args_of = |(select, [source, target]): (&RowSelect, [StridedRows; 2])| {
        let (vectors, num_picks) = (row_bytes(select) / vector_bytes, select.picks.numel());
        let (matrix, picked, tiles) = match is_transposed {
            true => (target, source, (select.num_rows * vectors).div_ceil(THREADS)),
            false => (source, target, (num_picks * vectors).div_ceil(THREADS * COPIES_PER_THREAD)),
        };
        let args = SelectArgs {
            picks: Indices::of(select.picks),
            matrix,
            picked,
            num_rows: select.num_rows,
            vectors_per_row: vectors.into(),
            first_tile: num_tiles,
            first_row: num_rows,
            first_entry: num_entries,
        };
        num_tiles += tiles;
        num_rows = num_rows.wrapping_add(select.num_rows);
        num_entries += num_picks;
        args
    };
    let select_args: Vec<_> = selects.iter().zip(ends).map(args_of).collect();
    let (list, _uploaded) = InlineList::of(&select_args, gpu)?;
    if !is_transposed {
        let args = PickRowsArgs { selects: list, num_tiles, vector_bytes: vector_bytes as u32 };
        // SAFETY: the selects lie inside their tensors, on `gpu`, and their rows are aligned.
        return unsafe { cuda::launch(gpu, serrate_pick_rows, &args) };
    }

    let (keys, entries) = sorted_entries(gpu, list, num_entries, num_rows)?;
    let max_vectors = selects.iter().map(row_bytes).max().unwrap_or(0) / vector_bytes;
    let args = RowSumsArgs {
        selects: list,
        keys: keys.as_ptr(),
        entries: entries.as_ptr(),
        num_entries,
        num_rows,
        num_tiles,
        max_vectors: max_vectors.into(),
        vector: VectorType::new(dtype, vector_bytes / dtype.size()),
    };
    // SAFETY: the same holds as for picking, and the entries are those of these selects.
    unsafe { cuda::launch_with_scratch(gpu, serrate_row_sums, args) }
}

/// Sorts all picks by their row, and returns the rows and the picks' positions.
fn sorted_entries(
    gpu: i32,
    selects: InlineList<SelectArgs>,
    num_entries: usize,
    num_rows: usize,
) -> Result<(Tensor, Tensor)> {
    let mut keys = Tensor::empty(&[num_entries], DType::I32, Device::Cuda(gpu))?;
    if num_entries > 0 {
        let args = RowKeysArgs { selects, keys: keys.as_mut_ptr(), num_entries, num_rows };
        // SAFETY: there is a key for each pick of the selects, on `gpu`.
        unsafe { cuda::launch(gpu, serrate_row_keys, &args) }?;
    }
    Sort::up_to(&keys, num_rows as u64).with_positions()
}
