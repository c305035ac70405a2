//! The twins of the structs in `csrc/jagged/matmul*`.

use super::Matmul;
use super::plan::Team;
use crate::common::divisor::Divisor;
use crate::common::layout::MAX_ACCESS_BYTES;
use crate::cuda::{self, Indices, Status, Stream, VectorType};
use crate::error::Result;
use crate::jagged::rows::{DeviceMatrix, RowLayout};
use crate::torch::{DType, Tensor};

#[repr(C)]
struct MatmulArgs {
    weights: DeviceMatrix,
    values: DeviceMatrix,
    sums: DeviceMatrix,
    output: *mut u8,
    offsets: Indices,
    num_rows: usize,
    max_length: Divisor,
    num_heads: Divisor,
    units_per_head: Divisor,
    units_per_row: u32,
    vector_type: VectorType,
}

#[repr(C)]
struct WeightedSumArgs {
    matmul: MatmulArgs,
    num_column_tiles: Divisor,
    num_windows: usize,
    partial_sums: *mut u8,
    ragged_head_width: u32,
    log2_column_lanes: u8,
    log2_team_size: u8,
    log2_window_rows: u8,
}

#[repr(C)]
struct DotProductArgs {
    matmul: MatmulArgs,
    stretches_per_row: Divisor,
    stretch_length: u32,
    log2_column_lanes: u8,
    log2_team_size: u8,
}

const _: () = assert!(size_of::<DotProductArgs>() == 200);
const _: () = assert!(size_of::<MatmulArgs>() == 176);
const _: () = assert!(size_of::<WeightedSumArgs>() == 216);

unsafe extern "C" {
    fn serrate_weighted_sum(args: &WeightedSumArgs, stream: Stream) -> Status;
    fn serrate_dot_products(args: &DotProductArgs, stream: Stream) -> Status;
    fn serrate_outer_products(args: &MatmulArgs, stream: Stream) -> Status;
}

pub fn weighted_sums(
    gpu: i32,
    matmul: &Matmul,
    weights: &Tensor,
    values: &Tensor,
    sums: &mut Tensor,
) -> Result<()> {
    let inputs = [Some(weights), Some(values), None];
    let (dtype, aligned_unit) = (values.dtype(), matmul.widest_unit(inputs));
    // Single elements are too little work for a thread, so it takes several that it loads singly.
    let is_ragged = aligned_unit == 1 && matmul.head_width > 2 && RowLayout::of(values).is_dense();
    let unit = if is_ragged { MAX_ACCESS_BYTES / dtype.size() } else { aligned_unit };
    let mut args = MatmulArgs::new(matmul, inputs, unit, sums);
    args.values = DeviceMatrix::of(values, aligned_unit);

    let (units_per_row, longest) =
        (args.units_per_row as usize, matmul.max_length.min(matmul.num_rows));
    // A small batch leaves threads to spare, which may as well suit the longest segments.
    let spare_rows =
        Team::ENOUGH_THREADS / matmul.num_segments / units_per_row * Team::ROWS_IN_FLIGHT;
    let length = matmul.mean_length().max(spare_rows.min(longest));
    let team = Team::for_sums(units_per_row, unit * dtype.size(), length, longest);
    let has_windows = longest > team.most_rows;
    let num_windows = if has_windows { matmul.num_rows.div_ceil(team.most_rows) } else { 0 };
    let wide = if dtype.size() == 2 { DType::F32 } else { dtype };
    let allocate = || Tensor::empty(&[num_windows, 2, units_per_row, unit], wide, sums.device());
    let mut partial_sums = has_windows.then(allocate).transpose()?;
    let args = WeightedSumArgs {
        matmul: args,
        num_column_tiles: units_per_row.div_ceil(team.column_lanes).into(),
        num_windows,
        partial_sums: cuda::optional_output(partial_sums.as_mut()),
        ragged_head_width: if is_ragged { matmul.head_width as u32 } else { 0 },
        log2_column_lanes: team.column_lanes.ilog2() as u8,
        log2_team_size: (team.column_lanes * team.row_lanes).ilog2() as u8,
        log2_window_rows: team.most_rows.ilog2() as u8,
    };
    // SAFETY: all tensors are on `gpu`, and have one dtype and the sizes of `matmul`.
    unsafe { cuda::launch(gpu, serrate_weighted_sum, &args) }
}

pub fn dot_products(
    gpu: i32,
    matmul: &Matmul,
    sums: &Tensor,
    values: &Tensor,
    weights: &mut Tensor,
) -> Result<()> {
    let inputs = [None, Some(values), Some(sums)];
    let unit = matmul.widest_unit(inputs);
    let unit_bytes = unit * values.dtype().size();
    let team = Team::for_dot_products(matmul.head_width / unit, unit_bytes, matmul.mean_length());
    let args = DotProductArgs {
        matmul: MatmulArgs::new(matmul, inputs, unit, weights),
        stretches_per_row: matmul.max_length.div_ceil(team.most_rows).into(),
        stretch_length: team.most_rows as u32,
        log2_column_lanes: team.column_lanes.ilog2() as u8,
        log2_team_size: (team.column_lanes * team.row_lanes).ilog2() as u8,
    };
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_dot_products, &args) }
}

pub fn outer_products(
    gpu: i32,
    matmul: &Matmul,
    sums: &Tensor,
    weights: &Tensor,
    values: &mut Tensor,
) -> Result<()> {
    let inputs = [Some(weights), None, Some(sums)];
    let args = MatmulArgs::new(matmul, inputs, matmul.widest_unit(inputs), values);
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_outer_products, &args) }
}

/// Two of the weights, the values and the sums.
type Inputs<'a> = [Option<&'a Tensor>; 3];

impl Matmul<'_> {
    /// The most elements of one head that a thread can load at a time.
    fn widest_unit(&self, [_, values, sums]: Inputs) -> usize {
        let widest = values.into_iter().chain(sums).map(|input| RowLayout::of(input).widest_unit());
        widest.fold(1 << self.head_width.trailing_zeros(), usize::min)
    }
}

impl MatmulArgs {
    fn new(matmul: &Matmul, inputs: Inputs, unit: usize, output: &mut Tensor) -> Self {
        let ([weights, values, sums], units_per_head) = (inputs, matmul.head_width.div_ceil(unit));
        let matrix = |input: Option<&Tensor>, unit| {
            input.map(|input| DeviceMatrix::of(input, unit)).unwrap_or_default()
        };
        Self {
            weights: matrix(weights, 1),
            values: matrix(values, unit),
            sums: matrix(sums, unit),
            output: output.as_mut_ptr(),
            offsets: Indices::of(matmul.offsets),
            num_rows: matmul.num_rows,
            max_length: matmul.max_length.into(),
            num_heads: matmul.num_heads.into(),
            units_per_head: units_per_head.into(),
            units_per_row: (matmul.num_heads * units_per_head) as u32,
            vector_type: VectorType::new(output.dtype(), unit),
        }
    }
}
