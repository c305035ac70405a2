//! The twin of the struct in `csrc/embedding/int8.cu`.

use super::{Formula, Layout, RangePlace};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Status, Stream};
use crate::embedding::columns::DeviceColumns;
use crate::embedding::format::DeviceFloats;
use crate::error::Result;
use crate::torch::Tensor;

/// Chosen on an H100: four loads in flight, of four columns each.
const COLUMNS_PER_LANE: usize = 16;

#[repr(C)]
struct Int8Args {
    floats: DeviceFloats,
    bytes: *const u8,
    num_rows: usize,
    columns: DeviceColumns,
    num_features: Divisor,
    team_shift: u32,
    is_lookup: bool,
    has_range_first: bool,
    has_half_range: bool,
}

const _: () = assert!(size_of::<Int8Args>() == 96);

unsafe extern "C" {
    fn serrate_quantize(args: &Int8Args, stream: Stream) -> Status;
    fn serrate_dequantize(args: &Int8Args, stream: Stream) -> Status;
}

pub fn encode(
    gpu: i32,
    floats: &Tensor,
    layout: Layout,
    formula: Formula,
    bytes: &mut Tensor,
) -> Result<()> {
    let is_lookup = formula == Formula::OfLookups;
    let args = Int8Args { is_lookup, ..Int8Args::new(floats, bytes, layout) };
    // SAFETY: both tensors are contiguous and on `gpu`, with the widths that `layout` implies.
    unsafe { cuda::launch(gpu, serrate_quantize, &args) }
}

pub fn decode(gpu: i32, bytes: &Tensor, layout: Layout, floats: &mut Tensor) -> Result<()> {
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_dequantize, &Int8Args::new(floats, bytes, layout)) }
}

impl Int8Args {
    fn new(floats: &Tensor, bytes: &Tensor, layout: Layout) -> Self {
        let (width, leading) = floats.sizes().split_last().expect("rows have a dim");
        let lanes = width.div_ceil(layout.num_features() * COLUMNS_PER_LANE);
        Self {
            floats: DeviceFloats::of(floats, layout.format),
            bytes: bytes.as_ptr(),
            num_rows: leading.iter().product(),
            columns: layout.columns.map(|columns| columns.on_device()).unwrap_or_default(),
            num_features: layout.num_features().into(),
            team_shift: lanes.clamp(2, 32).next_power_of_two().ilog2(),
            is_lookup: false,
            has_range_first: layout.place != RangePlace::Last,
            has_half_range: layout.place == RangePlace::FirstAsHalves,
        }
    }
}
