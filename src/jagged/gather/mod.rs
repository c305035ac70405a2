//! The engine behind every copy, add and multiply: each row of the output is a row of the source,
//! or padding, and may then be combined with other tensors.
//!
//! The ops check that their tensors fit together. A gather relies on that, but not on the offsets.

mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod padding;

pub use padding::Padding;

use super::rows::RowLayout;
use super::selection::Selection;
use crate::common::layout::{Dim, collapse};
use crate::error::Result;
use crate::torch::{DType, Device, MaybeCopied, Tensor};

#[derive(Clone, Copy)]
pub struct Gather<'a> {
    source: &'a Tensor,
    locator: Locator<'a>,
    /// The sizes of the output.
    sizes: &'a [usize],
    padding: Padding,
}

/// Which row of the source each row of the output is.
#[derive(Clone, Copy)]
enum Locator<'a> {
    FromJagged(&'a [Tensor]),
    FromDense(&'a [Tensor]),
    FromSelection(Selection<'a>),
    FromPicks(&'a Tensor),
    /// Each row stays where it is, and the source is seen as groups of rows of elements.
    InOrder([Dim; 3]),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Add,
    Multiply,
}

#[derive(Clone, Copy)]
pub struct Arithmetic {
    operation: Operation,
    /// The dtype that the inputs are converted to, and each result is rounded to.
    precision: DType,
    output_dtype: DType,
}

impl Arithmetic {
    pub fn new(operation: Operation, precision: DType, output_dtype: DType) -> Self {
        Self { operation, precision, output_dtype }
    }

    pub fn all_in(dtype: DType, operation: Operation) -> Self {
        Self::new(operation, dtype, dtype)
    }
}

/// `(first op operand) op second`, with at least one of the last two.
struct Combination<'a> {
    first: Gather<'a>,
    /// Its locator is [`Locator::InOrder`].
    operand: Option<Gather<'a>>,
    /// `first` with another source.
    second: Option<Gather<'a>>,
    arithmetic: Arithmetic,
}

impl<'a> Gather<'a> {
    /// Gathers the dense form of `values`, with these sizes.
    pub fn pad(
        values: &'a Tensor,
        offsets: &'a [Tensor],
        sizes: &'a [usize],
        padding: Padding,
    ) -> Self {
        Self { source: values, locator: Locator::FromJagged(offsets), sizes, padding }
    }

    /// Gathers the first `sizes[0]` jagged rows of `dense`.
    pub fn take(dense: &'a Tensor, offsets: &'a [Tensor], sizes: &'a [usize]) -> Self {
        Self { source: dense, locator: Locator::FromDense(offsets), sizes, padding: Padding::ZERO }
    }

    /// Gathers the first `sizes[0]` rows of the selected segments of `values`.
    pub fn select(values: &'a Tensor, selection: Selection<'a>, sizes: &'a [usize]) -> Self {
        let locator = Locator::FromSelection(selection);
        Self { source: values, locator, sizes, padding: Padding::ZERO }
    }

    /// Gathers the rows `picks` of `table`, with zeros for those that it lacks.
    pub fn pick(table: &'a Tensor, picks: &'a Tensor, sizes: &'a [usize]) -> Self {
        Self { source: table, locator: Locator::FromPicks(picks), sizes, padding: Padding::ZERO }
    }

    /// Reads a result of [`in_three_dims`] row by row.
    fn in_order(source: &'a Tensor) -> Self {
        let dims = collapse(source.sizes(), source.strides()).expect("it has three dims");
        Self {
            source,
            locator: Locator::InOrder(dims),
            sizes: source.sizes(),
            padding: Padding::ZERO,
        }
    }

    pub fn copy(&self) -> Result<Tensor> {
        let mut output = Tensor::empty(self.sizes, self.source.dtype(), self.source.device())?;
        match output.device() {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::copy(self, &mut output)?,
            Device::Cuda(gpu) => cuda::copy(gpu, self, &mut output)?,
        }
        Ok(output)
    }

    /// Computes `self op operand`, where the operand has as many elements as the output.
    pub fn combine(&self, operand: &Tensor, arithmetic: Arithmetic) -> Result<Tensor> {
        let operand = in_three_dims(operand)?;
        let operand = Some(Gather::in_order(&operand));
        Combination { first: *self, operand, second: None, arithmetic }.run()
    }

    /// Computes `(self op operand) op other`, where `other` is the same gather from `second`. That
    /// has the source's shape, and all tensors have one dtype.
    pub fn combine_with_second(
        &self,
        operand: Option<&Tensor>,
        second: &Tensor,
        operation: Operation,
    ) -> Result<Tensor> {
        assert_eq!((second.sizes(), second.dtype()), (self.source.sizes(), self.source.dtype()));
        let operand = operand.map(in_three_dims).transpose()?;
        Combination {
            first: *self,
            operand: operand.as_deref().map(Gather::in_order),
            second: Some(Gather { source: second, ..*self }),
            arithmetic: Arithmetic::all_in(second.dtype(), operation),
        }
        .run()
    }

    /// Computes `left op right`, for tensors of one shape.
    pub fn combine_in_order(
        left: &Tensor,
        right: &Tensor,
        arithmetic: Arithmetic,
    ) -> Result<Tensor> {
        Gather::in_order(&*in_three_dims(left)?).combine(right, arithmetic)
    }

    fn row_layout(&self) -> RowLayout {
        match self.locator {
            Locator::InOrder([groups, rows, row]) => {
                RowLayout::new(self.source, [groups, rows], row)
            }
            _ => RowLayout::of(self.source),
        }
    }
}

impl Combination<'_> {
    fn run(&self) -> Result<Tensor> {
        let device = self.first.source.device();
        let mut output = Tensor::empty(self.first.sizes, self.arithmetic.output_dtype, device)?;
        match device {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::combine(self, &mut output)?,
            Device::Cuda(gpu) => cuda::combine(gpu, self, &mut output)?,
        }
        Ok(output)
    }

    fn inputs(&self) -> impl Iterator<Item = &Gather<'_>> {
        [&self.first].into_iter().chain(&self.operand).chain(&self.second)
    }
}

/// Copies a tensor unless its strides collapse to three dims. Those of any tensor with one level
/// do, and so do most others.
fn in_three_dims(tensor: &Tensor) -> Result<MaybeCopied<'_>> {
    tensor.copy_unless(collapse::<3>(tensor.sizes(), tensor.strides()).is_some())
}

/// How many items the segments of each level divide: those of the next level, or `num_rows`.
pub fn child_counts(offsets: &[Tensor], num_rows: usize) -> impl Iterator<Item = usize> {
    offsets[1..].iter().map(|level| level.numel() - 1).chain([num_rows])
}
