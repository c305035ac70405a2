//! Finds each element's position in its segment: starts `[0, 2, 2]` and a size of 5 give
//! `[0, 1, 0, 1, 2]`.

#[allow(unsafe_code)]
mod cuda;

use super::by_position::fill_by_position;
use crate::common::check;
use crate::common::offsets::SegmentPosition;
use crate::error::Result;
use crate::torch::{DType, Device, Element, Op, Tensor, op};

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
        Device::Cuda(gpu) => cuda::count(gpu, starts, &mut positions)?,
    }
    Ok(positions)
}

fn count<T: Element>(starts: &[i64], positions: &mut Tensor, cast: impl Fn(usize) -> T + Sync) {
    let fill = |(): &mut (), found: SegmentPosition, run: &mut [u8]| {
        let Some(first) = found.position else { return run.fill(0) };
        for (index, slot) in bytemuck::cast_slice_mut(run).iter_mut().enumerate() {
            *slot = cast(first.wrapping_add(index));
        }
    };
    fill_by_position(positions, starts, || (), fill);
}
