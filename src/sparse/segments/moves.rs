//! Says which segment of a source goes where in an output.

use super::{cpu, cuda};
use crate::common::check;
use crate::error::Result;
use crate::torch::{Device, MaybeCopied, Tensor};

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
    width: Option<usize>,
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

impl<'a> SegmentMoves<'a> {
    pub fn new(name: &'a str, picks: &'a Tensor, source: &'a Tensor, output: &'a Tensor) -> Self {
        let [source, output] =
            [source, output].map(|offsets| SegmentStarts { offsets, num_omitted: 0 });
        Self { name, picks, source, output, is_from_lengths: false }
    }

    fn is_empty(&self) -> bool {
        self.picks.is_empty() || self.source.offsets.is_empty()
    }

    /// Returns the output's number of rows. That is `given`, the argument `name`, or else the last
    /// output offset, which means waiting for a GPU. On the CPU this also checks the moves, and the
    /// other methods rely on that.
    pub fn output_size(
        &self,
        name: &str,
        given: Option<i64>,
        num_source_rows: Option<usize>,
    ) -> Result<usize> {
        check::countable(self.name, self.picks)?;
        let size = match given {
            Some(size) => check::size(name, size)?,
            None if self.picks.is_empty() => 0,
            None => check::size("the last output offset", self.output.offsets.last_index()?)?,
        };
        if self.picks.device() == Device::Cpu {
            cpu::check(self, (name, size), num_source_rows)?;
        }
        Ok(size)
    }

    /// Copies the segments into `size` rows. Rows that are in no segment are zero.
    pub fn apply(&self, source: &SourceRows, size: usize) -> Result<Tensor> {
        let sizes = &[size, source.width.unwrap_or(1)][..1 + usize::from(source.width.is_some())];
        let mut output = Tensor::empty(sizes, source.tensor.dtype(), source.tensor.device())?;
        match output.device() {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::copy(self, source, &mut output)?,
            Device::Cuda(gpu) if self.is_empty() => crate::cuda::zero(gpu, &mut output)?,
            Device::Cuda(gpu) => cuda::copy(gpu, self, source, &mut output)?,
        }
        Ok(output)
    }

    /// Returns the source row of each output row, in the dtype of the picks.
    pub fn origins(&self, size: usize) -> Result<Tensor> {
        let mut origins = Tensor::empty(&[size], self.picks.dtype(), self.picks.device())?;
        match origins.device() {
            _ if size == 0 => {}
            Device::Cpu => cpu::origins(self, &mut origins)?,
            Device::Cuda(gpu) if self.is_empty() => crate::cuda::zero(gpu, &mut origins)?,
            Device::Cuda(gpu) => cuda::origins(gpu, self, &mut origins)?,
        }
        Ok(origins)
    }
}
