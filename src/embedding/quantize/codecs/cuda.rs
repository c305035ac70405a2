//! Launches `csrc/embedding/quantize/codecs.cu`.

use super::{CodecSettings, Rows};
use crate::common::divisor::Divisor;
use crate::cuda::{self, WARP_SIZE};
use crate::embedding::tables::{Format, OutputMatrix};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/quantize/codecs.cu");

pub fn encode(gpu: i32, rows: &Rows, floats: (&Tensor, Format), bytes: &mut Tensor) -> Result<()> {
    // SAFETY: both tensors are contiguous and on `gpu`, with the sizes that `rows` implies.
    unsafe { cuda::launch(gpu, serrate_encode_rows, &CodecArgs::new(rows, floats, bytes)) }
}

pub fn decode(
    gpu: i32,
    rows: &Rows,
    bytes: &Tensor,
    (floats, format): (&mut Tensor, Format),
) -> Result<()> {
    // SAFETY: both tensors are as for `encode`.
    unsafe {
        cuda::launch(gpu, serrate_decode_rows, &CodecArgs::new(rows, (floats, format), bytes))
    }
}

impl CodecArgs {
    fn new(rows: &Rows, (floats, format): (&Tensor, Format), bytes: &Tensor) -> Self {
        let Rows { codec, dim, codes_size, trailer_size, has_trailer_first } = *rows;
        let (data, num_quads) = (floats.as_ptr().cast_mut(), dim.div_ceil(4));
        let num_lanes = num_quads.div_ceil(QUADS_HELD).min(WARP_SIZE);
        Self {
            floats: OutputMatrix { data, width: 0, format },
            bytes: bytes.as_ptr(),
            num_rows: floats.numel() / dim,
            dim,
            quads_per_row: num_quads.into(),
            row_bytes: rows.row_bytes(),
            codes_start: if has_trailer_first { trailer_size } else { 0 },
            codes_size,
            trailer_start: if has_trailer_first { 0 } else { codes_size },
            team_shift: num_lanes.next_power_of_two().ilog2(),
            is_in_quads: dim.is_multiple_of(4)
                && data.addr().is_multiple_of(format.row_bytes(4))
                && bytes.as_ptr().addr().is_multiple_of(4),
            codec,
        }
    }
}
