//! Says which segment of a source goes where in an output.

use crate::error::Result;
use crate::torch::{MaybeCopied, Tensor};

pub struct SegmentMoves<'a> {
    /// The argument that the picks come from, which errors name.
    pub name: &'a str,
    /// The source segment of each output segment.
    pub picks: &'a Tensor,
    pub source: SegmentStarts<'a>,
    pub output: SegmentStarts<'a>,
    /// Whether we summed both lists of offsets from lengths. The CPU's scan has then refused bad
    /// lengths and picks, so only the totals are left to check.
    pub is_from_lengths: bool,
}

/// The row at which each segment begins, followed by the last segment's end.
#[derive(Clone, Copy)]
pub struct SegmentStarts<'a> {
    pub offsets: &'a Tensor,
    /// This is 1 if the offsets lack their leading zero, and otherwise 0.
    pub num_omitted: usize,
}

impl<'a> SegmentStarts<'a> {
    pub fn of_ends(offsets: &'a Tensor) -> Self {
        Self { offsets, num_omitted: 1 }
    }
}

/// The rows that segments consist of: the elements of a tensor, or the rows of a matrix.
pub struct SourceRows<'a> {
    /// The tensor is contiguous.
    pub tensor: MaybeCopied<'a>,
    pub count: usize,
    pub width: Option<usize>,
}

impl<'a> SourceRows<'a> {
    pub fn of_elements(tensor: &'a Tensor) -> Result<Self> {
        Ok(Self { tensor: tensor.contiguous()?, count: tensor.numel(), width: None })
    }

    pub fn of_matrix(tensor: &'a Tensor) -> Result<Self> {
        let (count, width) = (tensor.sizes()[0], Some(tensor.sizes()[1]));
        Ok(Self { tensor: tensor.contiguous()?, count, width })
    }

    pub fn row_bytes(&self) -> usize {
        self.width.unwrap_or(1) * self.tensor.dtype().size()
    }
}
