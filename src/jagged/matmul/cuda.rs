//! Launches `csrc/jagged/reduce.cuh` and `matmul_backward.cu`.

use super::Matmul;
use super::plan::TeamShape;
use crate::common::divisor::Divisor;
use crate::common::layout::MAX_ACCESS_BYTES;
use crate::cuda::{self, Indices, Status, Stream, VectorType};
use crate::error::Result;
use crate::jagged::cuda::{JaggedOutput, MatmulArgs, StridedMatrix};
use crate::jagged::rows::RowLayout;
use crate::torch::{DType, Tensor};

cuda::declarations!("jagged/matmul_backward.cu");
cuda::declarations!("jagged/reduce.cu");
cuda::declarations!("jagged/reduce.cuh");

/// One of the reductions of `reduce.cuh`, with the inputs that it has besides the values.
pub struct Reduction<'a> {
    pub launcher: unsafe extern "C" fn(&ReduceArgs, Stream) -> Status,
    /// The numbers that each column keeps.
    pub state_len: usize,
    pub weights: Option<&'a Tensor>,
    pub factors: Option<&'a Tensor>,
    pub picks: Option<Picks>,
    /// The rows to expect in the longest segment, if that may be far above the mean.
    pub longest: Option<usize>,
    pub take_mean: bool,
}

pub const WEIGHTED_SUM: Reduction = Reduction {
    launcher: serrate_weighted_sum,
    state_len: 1,
    weights: None,
    factors: None,
    picks: None,
    longest: None,
    take_mean: false,
};
pub const PICKED_SUM: Reduction = Reduction { launcher: serrate_picked_sum, ..WEIGHTED_SUM };
pub const MAXIMUM: Reduction = Reduction { launcher: serrate_maximum, ..WEIGHTED_SUM };

impl Reduction<'_> {
    pub fn launch(
        &self,
        gpu: i32,
        matmul: &Matmul,
        values: &Tensor,
        results: &mut Tensor,
    ) -> Result<()> {
        let dtype = values.dtype();
        let aligned_unit = matmul.widest_unit([None, Some(values), self.factors]);
        let are_dense = self.factors.iter().chain([&values]).all(|it| RowLayout::of(it).is_dense());
        // Single elements are too little work for a thread, so it takes several that it loads singly.
        let is_ragged = aligned_unit == 1 && matmul.head_width > 2 && are_dense;
        let unit = if is_ragged { MAX_ACCESS_BYTES / dtype.size() } else { aligned_unit };
        let args = MatmulArgs {
            values: StridedMatrix::of(values, aligned_unit),
            vector_type: VectorType::new(dtype, unit),
            ..MatmulArgs::new(matmul, [self.weights, None, None], unit, results)
        };

        let (units_per_row, mean) = (args.units_per_row as usize, matmul.mean_length());
        let limit = matmul.max_length.min(matmul.num_rows);
        // Without a limit of its own, a segment is still unlikely to be far above the mean.
        let longest = if limit == matmul.num_rows { limit.min(4 * mean) } else { limit };
        let length = TeamShape::length_to_suit(matmul.num_segments, units_per_row, mean, longest);
        let longest = longest.max(self.longest.unwrap_or(0));
        let team = TeamShape::for_sums(units_per_row, unit * dtype.size(), length, longest);
        let has_windows = limit > team.max_rows;
        let num_windows = if has_windows { matmul.num_rows.div_ceil(team.max_rows) } else { 0 };
        let wide = if dtype.size() == 2 { DType::F32 } else { dtype };
        let sizes = [num_windows, 2, units_per_row, unit * self.state_len];
        let mut partial_results =
            has_windows.then(|| Tensor::empty(&sizes, wide, values.device())).transpose()?;
        let args = ReduceArgs {
            matmul: args,
            factors: self.factors.map(|it| StridedMatrix::of(it, aligned_unit)).unwrap_or_default(),
            picks: self.picks.unwrap_or_default(),
            num_column_tiles: units_per_row.div_ceil(team.column_lanes).into(),
            num_windows,
            partial_results: cuda::optional_output(partial_results.as_mut()),
            ragged_head_width: if is_ragged { matmul.head_width as u32 } else { 0 },
            log2_column_lanes: team.column_lanes.ilog2() as u8,
            log2_team_size: (team.column_lanes * team.row_lanes).ilog2() as u8,
            log2_window_rows: team.max_rows.ilog2() as u8,
            take_mean: self.take_mean,
        };
        // SAFETY: all tensors are on `gpu`, and have one dtype and the sizes of `matmul`.
        unsafe { cuda::launch(gpu, self.launcher, &args) }
    }
}

pub fn weighted_sums(
    gpu: i32,
    matmul: &Matmul,
    weights: &Tensor,
    values: &Tensor,
    sums: &mut Tensor,
) -> Result<()> {
    Reduction { weights: Some(weights), ..WEIGHTED_SUM }.launch(gpu, matmul, values, sums)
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
