//! Launches `csrc/jagged/reduce.cu` and `softmax.cu`.

use super::Mode;
use crate::cuda::{self, VectorType};
use crate::error::Result;
use crate::jagged::cuda::{JaggedOutput, StridedMatrix};
use crate::jagged::matmul::Matmul;
use crate::jagged::matmul::cuda::{MAXIMUM, ReduceArgs, Reduction, WEIGHTED_SUM};
use crate::jagged::rows::RowLayout;
use crate::torch::{DType, Tensor};

cuda::declarations!("jagged/softmax.cu");

pub fn reduce(
    gpu: i32,
    segments: &Matmul,
    values: &Tensor,
    mode: Mode,
    results: &mut Tensor,
) -> Result<()> {
    let reduction = if mode == Mode::Max { MAXIMUM } else { WEIGHTED_SUM };
    Reduction { take_mean: mode == Mode::Mean, ..reduction }.launch(gpu, segments, values, results)
}

pub fn softmax(
    gpu: i32,
    segments: &Matmul,
    values: &Tensor,
    grad: Option<&Tensor>,
    output: &mut Tensor,
) -> Result<()> {
    let state_len = if grad.is_some() { 1 } else { 2 };
    let wide = if values.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let sizes = [segments.num_segments, segments.head_width, state_len];
    let mut summaries = Tensor::empty(&sizes, wide, values.device())?;
    let launcher = serrate_softmax_summaries;
    let reduction = Reduction { launcher, state_len, factors: grad, ..WEIGHTED_SUM };
    reduction.launch(gpu, segments, values, &mut summaries)?;

    let widest = |input| RowLayout::of(input).widest_unit();
    let unit = widest(values).min(grad.map_or(usize::MAX, widest));
    let args = SoftmaxArgs {
        output: JaggedOutput::new(gpu, output, segments.offsets, unit),
        values: StridedMatrix::of(values, unit),
        grad: grad.map(|grad| StridedMatrix::of(grad, unit)).unwrap_or_default(),
        summaries: summaries.as_ptr(),
        max_length: segments.max_length,
        vector_type: VectorType::new(values.dtype(), unit),
    };
    // SAFETY: all tensors are on `gpu`, and the inputs have the output's sizes and dtype.
    unsafe { cuda::launch(gpu, serrate_softmax, &args) }
}
