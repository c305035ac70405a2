//! Finds each element's position in its segment: starts `[0, 2, 2]` and a size of 5 give
//! `[0, 1, 0, 1, 2]`.

#[allow(unsafe_code)]
mod cuda;

use super::cumsum;
use crate::common::by_position::fill_by_position;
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

pub const LENGTHS_RANGE: Op =
    op!("_lengths_range(Tensor t_in, SymInt[]? shape) -> Tensor", lengths_range);

/// The result has as many elements as `shape`. Without that, it waits for the sum of the lengths.
pub fn lengths_range(lengths: &Tensor, shape: Option<&[i64]>) -> Result<Tensor> {
    let sizes = shape.map(|shape| check::shape("shape", shape)).transpose()?;
    let size = sizes.map(|sizes| sizes.into_iter().fold(1, usize::saturating_mul));
    let most = size.unwrap_or(usize::MAX).min(i64::MAX as usize);
    let limit = if lengths.dtype() == DType::I32 { most.min(i32::MAX as usize) } else { most };
    let offsets = cumsum::offsets_of("t_in", lengths, limit, lengths.device())?;
    let size = if size.is_some() { most as i64 } else { offsets.last_index()? };
    offsets_range(&*offsets.part(0..lengths.numel())?, size)
}
