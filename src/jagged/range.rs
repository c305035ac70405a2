//! Each element's position in its segment: starts `[0, 2, 2]` and a size of 5 give `[0, 1, 0, 1, 2]`.

use super::place::fill_by_place;
use crate::common::check;
use crate::common::offsets::SegmentPosition;
use crate::cuda::{self, Indices, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, Element, Op, Tensor, op};

/// The twin of the struct in `csrc/jagged/range.cu`.
#[repr(C)]
struct RangeArgs {
    starts: Indices,
    output: *mut u8,
    size: usize,
}

const _: () = assert!(size_of::<RangeArgs>() == 48);

unsafe extern "C" {
    fn serrate_offsets_range(args: &RangeArgs, stream: Stream) -> Status;
}

pub const OFFSETS_RANGE: Op =
    op!("offsets_range(Tensor offsets, SymInt range_size) -> Tensor", offsets_range);

/// The last segment ends at `size`, and elements before the first one are 0.
pub fn offsets_range(starts: &Tensor, size: i64) -> Result<Tensor> {
    let (dtype, device) = (starts.dtype(), starts.device());
    check::indices("offsets", starts, device)?;
    check::offsets("offsets", starts, None)?;
    let size = check::size("range_size", size)?;
    if starts.is_empty() {
        return Tensor::zeros(&[size], dtype, device);
    }
    let mut positions = Tensor::empty(&[size], dtype, device)?;
    match device {
        _ if size == 0 => {}
        Device::Cpu if dtype == DType::I32 => {
            count(&starts.indices()?, &mut positions, |i| i as i32)
        }
        Device::Cpu => count(&starts.indices()?, &mut positions, |i| i as i64),
        Device::Cuda(gpu) => {
            let args =
                RangeArgs { starts: Indices::of(starts), output: positions.as_mut_ptr(), size };
            // SAFETY: both tensors are on `gpu`, have one dtype, and are not empty.
            unsafe { cuda::launch(gpu, serrate_offsets_range, &args) }?;
        }
    }
    Ok(positions)
}

fn count<T: Element>(starts: &[i64], positions: &mut Tensor, cast: impl Fn(usize) -> T + Sync) {
    let fill = |(): &mut (), place: SegmentPosition, run: &mut [u8]| {
        let Some(first) = place.position else { return run.fill(0) };
        for (index, slot) in bytemuck::cast_slice_mut(run).iter_mut().enumerate() {
            *slot = cast(first.wrapping_add(index));
        }
    };
    fill_by_place(positions, starts, || (), fill);
}
