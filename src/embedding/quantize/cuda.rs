//! Launches `csrc/embedding/quantize/int8.cu`.

use super::{Coding, Formula, RangePosition};
use crate::common::divisor::Divisor;
use crate::cuda;
use crate::embedding::batch::FeatureColumns;
use crate::embedding::tables::OutputMatrix;
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/quantize/int8.cu");

/// On an H100, a lane does best with four loads in flight, of four columns each.
const COLUMNS_PER_LANE: usize = 16;

pub fn encode(
    gpu: i32,
    floats: &Tensor,
    coding: Coding,
    formula: Formula,
    bytes: &mut Tensor,
) -> Result<()> {
    let is_lookup = formula == Formula::OfLookups;
    let args = Int8Args { is_lookup, ..Int8Args::new(floats, bytes, coding) };
    // SAFETY: both tensors are contiguous and on `gpu`, with the widths that `coding` implies.
    unsafe { cuda::launch(gpu, serrate_quantize, &args) }
}

pub fn decode(gpu: i32, bytes: &Tensor, coding: Coding, floats: &mut Tensor) -> Result<()> {
    // SAFETY: both tensors are as for `encode`.
    unsafe { cuda::launch(gpu, serrate_dequantize, &Int8Args::new(floats, bytes, coding)) }
}

impl Int8Args {
    fn new(floats: &Tensor, bytes: &Tensor, coding: Coding) -> Self {
        let (width, leading) = floats.sizes().split_last().expect("rows have a dim");
        let lanes = width.div_ceil(coding.num_features() * COLUMNS_PER_LANE);
        Self {
            floats: OutputMatrix::of(floats, coding.format),
            bytes: bytes.as_ptr(),
            num_rows: leading.iter().product(),
            columns: coding.columns.map(|columns| columns.on_device()).unwrap_or_default(),
            num_features: coding.num_features().into(),
            team_shift: lanes.clamp(2, 32).next_power_of_two().ilog2(),
            is_lookup: false,
            has_range_first: coding.position != RangePosition::Last,
            has_half_range: coding.position == RangePosition::FirstAsHalves,
        }
    }
}
