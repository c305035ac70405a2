//! The twin of the struct in `csrc/jagged/cumsum.cu`.

use super::Scan;
use crate::cuda::{self, Status, Stream, WithScratch};
use crate::error::Result;
use crate::torch::{DType, Tensor};

/// One block scans this many items in the time that CUB needs for one row. Chosen on an H100.
const ITEMS_PER_DEVICE_SCAN: usize = 9216;

#[repr(C)]
struct CumsumArgs {
    input: *const u8,
    row_stride: usize,
    column_stride: usize,
    output: *mut u8,
    num_rows: usize,
    width: usize,
    shift: usize,
    is_int64: bool,
}

const _: () = assert!(size_of::<CumsumArgs>() == 64);

unsafe extern "C" {
    fn serrate_block_scan(args: &CumsumArgs, stream: Stream) -> Status;
    fn serrate_device_scan(call: &WithScratch<CumsumArgs>, stream: Stream) -> Status;
}

pub fn scan(gpu: i32, scan: &Scan, output: &mut Tensor) -> Result<()> {
    let cumsum = CumsumArgs {
        input: scan.input.as_ptr(),
        row_stride: scan.rows.stride,
        column_stride: scan.columns.stride,
        output: output.as_mut_ptr(),
        num_rows: scan.rows.size,
        width: scan.columns.size,
        shift: scan.shift,
        is_int64: output.dtype() == DType::I64,
    };
    // Blocks take all rows at once, and CUB takes them in turn.
    if cumsum.width <= cumsum.num_rows * ITEMS_PER_DEVICE_SCAN {
        // SAFETY: `Scan` describes elements of the input, and the output has its sizes.
        return unsafe { cuda::launch(gpu, serrate_block_scan, &cumsum) };
    }
    // SAFETY: as above.
    unsafe { cuda::launch_with_scratch(gpu, serrate_device_scan, cumsum) }
}
