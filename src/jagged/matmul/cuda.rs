//! Launches `csrc/jagged/matmul.cu` and `matmul_backward.cu`.

use super::Matmul;
use super::plan::TeamShape;
use crate::common::divisor::Divisor;
use crate::common::layout::MAX_ACCESS_BYTES;
use crate::cuda::{self, Indices, VectorType};
use crate::error::Result;
use crate::jagged::cuda::{JaggedOutput, MatmulArgs, StridedMatrix};
use crate::jagged::rows::RowLayout;
use crate::torch::{DType, Tensor};

cuda::declarations!("jagged/matmul.cu");
cuda::declarations!("jagged/matmul_backward.cu");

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
    args.values = StridedMatrix::of(values, aligned_unit);

    let (units_per_row, longest) =
        (args.units_per_row as usize, matmul.max_length.min(matmul.num_rows));
    let length = TeamShape::length_to_suit(
        matmul.num_segments,
        units_per_row,
        matmul.mean_length(),
        longest,
    );
    let team = TeamShape::for_sums(units_per_row, unit * dtype.size(), length, longest);
    let has_windows = longest > team.max_rows;
    let num_windows = if has_windows { matmul.num_rows.div_ceil(team.max_rows) } else { 0 };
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
        log2_window_rows: team.max_rows.ilog2() as u8,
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
    let team =
        TeamShape::for_dot_products(matmul.head_width / unit, unit_bytes, matmul.mean_length());
    let args = DotProductArgs {
        matmul: MatmulArgs::new(matmul, inputs, unit, weights),
        stretches_per_row: matmul.max_length.div_ceil(team.max_rows).into(),
        stretch_length: team.max_rows as u32,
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
    let unit = matmul.widest_unit(inputs);
    let args = OuterProductArgs {
        matmul: MatmulArgs::new(matmul, inputs, unit, values),
        output: JaggedOutput::new(gpu, values, matmul.offsets, unit),
    };
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_outer_products, &args) }
}

/// The weights, the values and the sums, with `None` for the one that is being computed.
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
            input.map(|input| StridedMatrix::of(input, unit)).unwrap_or_default()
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
