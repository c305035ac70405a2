//! Which segment of a source goes where in an output.

use super::{cpu, cuda};
use crate::common::check;
use crate::error::Result;
use crate::torch::{Device, MaybeCopied, Tensor};

pub struct Moves<'a> {
    /// Of the argument that the picks come from.
    pub name: &'a str,
    /// For each segment of the output, that of the source.
    pub picks: &'a Tensor,
    pub source: Starts<'a>,
    pub output: Starts<'a>,
    /// Whether we have summed both lists. The CPU's scan refuses bad lengths and picks, so only
    /// the totals are then left to check.
    pub is_from_lengths: bool,
}

/// Where segments begin, and the last one ends.
#[derive(Clone, Copy)]
pub struct Starts<'a> {
    pub offsets: &'a Tensor,
    /// 1 if the offsets lack their leading zero.
    pub omitted: usize,
}

impl<'a> Starts<'a> {
    pub fn of_ends(offsets: &'a Tensor) -> Self {
        Self { offsets, omitted: 1 }
    }
}

/// What segments are made of.
pub struct Rows<'a> {
    /// Contiguous.
    pub tensor: MaybeCopied<'a>,
    pub count: usize,
    width: Option<usize>,
}

impl<'a> Rows<'a> {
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

impl<'a> Moves<'a> {
    pub fn new(name: &'a str, picks: &'a Tensor, source: &'a Tensor, output: &'a Tensor) -> Self {
        let [source, output] = [source, output].map(|offsets| Starts { offsets, omitted: 0 });
        Self { name, picks, source, output, is_from_lengths: false }
    }

    fn is_empty(&self) -> bool {
        self.picks.is_empty() || self.source.offsets.is_empty()
    }

    /// The argument `name` if it was given. Otherwise a GPU is waited for. On the CPU this also
    /// checks the moves, which everything else relies on.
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

    /// Rows that are in no segment are zero.
    pub fn apply(&self, source: &Rows, size: usize) -> Result<Tensor> {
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

    /// For each row of the output, that of the source, in the dtype of the picks.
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
