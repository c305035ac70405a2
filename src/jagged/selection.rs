//! A choice of segments, which a gather copies and whose gradient `select` adds back up.

use crate::error::{Result, invalid};
use crate::torch::{DType, Device, Tensor};

/// Which segments are selected, and where they are. On a GPU, a negative length counts as 0.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    /// `indices` as int32, with the number of segments for one that is out of range.
    pub segments: &'a Tensor,
    /// Both lists of offsets are int64, since int32 lengths may add up to more than 2^31.
    pub source_offsets: &'a Tensor,
    pub output_offsets: &'a Tensor,
}

impl<'a> Selection<'a> {
    /// Checks the tensors that the forward pass has made.
    pub fn of(tensors: &'a [Tensor], device: Device) -> Result<Self> {
        let fits = |tensor: &Tensor, dtype| {
            (tensor.dtype(), tensor.device(), tensor.rank()) == (dtype, device, 1)
                && tensor.is_contiguous()
        };
        match tensors {
            [segments, source_offsets, output_offsets]
                if fits(segments, DType::I32)
                    && fits(source_offsets, DType::I64)
                    && fits(output_offsets, DType::I64)
                    && !source_offsets.is_empty()
                    && output_offsets.numel() == segments.numel() + 1 =>
            {
                Ok(Self { segments, source_offsets, output_offsets })
            }
            _ => Err(invalid!("selection must be what the forward pass returned on {device}")),
        }
    }
}
