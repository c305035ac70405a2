//! Launches `csrc/fp8/fused_cat.cu`.

use super::InputHalf;
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::cuda::{self};
use crate::error::Result;
use crate::torch::{DType, Tensor};

cuda::declarations!("fp8/fused_cat.cu");

pub fn fused_cat(
    gpu: i32,
    pe: &InputHalf,
    nope: &InputHalf,
    power_of_two_scale: bool,
    output: &mut Tensor,
    scales: &mut Tensor,
) -> Result<()> {
    let args = FusedCatArgs {
        pe: grouped_rows(pe),
        nope: grouped_rows(nope),
        output: output.as_mut_ptr(),
        scales: scales.as_mut_ptr(),
        num_rows: pe.len(),
        pe_width: pe.width as i32,
        access_width: access_width(pe).min(access_width(nope)) as i32,
        power_of_two_scale,
    };
    // SAFETY: both halves have `num_rows` rows on `gpu`, 128 wide together, as the outputs do.
    unsafe { cuda::launch(gpu, serrate_fused_cat_fp8, &args) }
}

fn grouped_rows(rows: &InputHalf) -> GroupedRows {
    GroupedRows {
        data: rows.tensor.as_ptr(),
        rows_per_group: rows.rows_of_group.size.into(),
        group_stride: rows.groups.stride,
        row_stride: rows.rows_of_group.stride,
    }
}

/// The most elements that one load can fetch from anywhere in this half.
fn access_width(rows: &InputHalf) -> usize {
    let size = DType::BF16.size();
    let steps = [rows.width, rows.groups.stride, rows.rows_of_group.stride];
    // A half without columns is never read.
    let steps = steps.map(|step| if rows.width == 0 { 0 } else { step * size });
    access_bytes(steps.into_iter().chain([rows.tensor.as_ptr().addr()])) / size
}
