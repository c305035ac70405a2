//! Launches `csrc/common/scan.cu`.

use super::Scan;
use crate::cuda::{self, WithScratch};
use crate::error::Result;
use crate::torch::{DType, Tensor};

/// On an H100, one block scans this many items in the time that CUB needs for one row. Both times
/// are latencies, which the size of the GPU does not change.
const ITEMS_PER_DEVICE_SCAN: usize = 9216;

cuda::declarations!("common/scan.cu");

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
    // Blocks take all rows at once, and CUB takes one row after the other.
    if cumsum.width <= cumsum.num_rows * ITEMS_PER_DEVICE_SCAN {
        // SAFETY: `Scan` describes elements of the input, and the output has its sizes.
        return unsafe { cuda::launch(gpu, serrate_block_scan, &cumsum) };
    }
    // SAFETY: as above.
    unsafe { cuda::launch_with_scratch(gpu, serrate_device_scan, cumsum) }
}
