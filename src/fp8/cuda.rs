//! The twins of the structs in `csrc/fp8/fused_cat.cu`.

use super::Rows;
use crate::common::divisor::Divisor;
use crate::common::layout::access_bytes;
use crate::cuda::{self, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Tensor};

#[repr(C)]
struct DeviceRows {
    data: *const u8,
    rows_per_group: Divisor,
    group_stride: usize,
    row_stride: usize,
}

#[repr(C)]
struct FusedCatArgs {
    pe: DeviceRows,
    nope: DeviceRows,
    output: *mut u8,
    scales: *mut u8,
    num_rows: usize,
    pe_width: u32,
    access_width: u32,
    power_of_two_scale: bool,
}

const _: () = assert!(size_of::<FusedCatArgs>() == 120);

unsafe extern "C" {
    fn serrate_fused_cat_fp8(args: &FusedCatArgs, stream: Stream) -> Status;
}

pub fn fused_cat(
    gpu: i32,
    pe: &Rows,
    nope: &Rows,
    power_of_two_scale: bool,
    output: &mut Tensor,
    scales: &mut Tensor,
) -> Result<()> {
    let args = FusedCatArgs {
        pe: device_rows(pe),
        nope: device_rows(nope),
        output: output.as_mut_ptr(),
        scales: scales.as_mut_ptr(),
        num_rows: pe.len(),
        pe_width: pe.width as u32,
        access_width: access_width(pe).min(access_width(nope)) as u32,
        power_of_two_scale,
    };
    // SAFETY: both halves have `num_rows` rows on `gpu`, 128 wide together, as the outputs do.
    unsafe { cuda::launch(gpu, serrate_fused_cat_fp8, &args) }
}

fn device_rows(rows: &Rows) -> DeviceRows {
    DeviceRows {
        data: rows.tensor.as_ptr(),
        rows_per_group: rows.rows_of_group.size.into(),
        group_stride: rows.groups.stride,
        row_stride: rows.rows_of_group.stride,
    }
}

/// In elements.
fn access_width(rows: &Rows) -> usize {
    let size = DType::BF16.size();
    let steps = [rows.width, rows.groups.stride, rows.rows_of_group.stride];
    // A half without columns is never read.
    let steps = steps.map(|step| if rows.width == 0 { 0 } else { step * size });
    access_bytes(steps.into_iter().chain([rows.tensor.as_ptr().addr()])) / size
}
