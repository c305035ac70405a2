//! The input of every feature op: columns, either one to a tensor or all packed into one.

use crate::common::check::{self, Item};
use crate::common::layout::{Dim, collapse};
use crate::common::list;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Tensor};

/// A block's index has 31 bits, and each packed column takes at least one block.
const MAX_PACKED_COLUMNS: usize = 1 << 30;

pub struct Columns<'a> {
    /// Each with the items of one column, in row-major order.
    pub inputs: Vec<(MaybeCopied<'a>, Dim)>,
    pub packing: Option<Packing<'a>>,
    /// Of the first input.
    pub dtype: DType,
    pub device: Device,
}

/// How the only input holds several columns.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    pub num_columns: usize,
    pub cut: Cut<'a>,
}

#[derive(Clone, Copy)]
pub enum Cut<'a> {
    /// The input's `Dim` is the first column, and the others follow at this stride.
    Evenly(usize),
    /// It is all of them, and these offsets say where each begins.
    At(&'a Tensor),
}

impl<'a> Columns<'a> {
    /// `None` for an empty list.
    pub fn listed(name: &str, tensors: &'a [Tensor], dtypes: &[DType]) -> Result<Option<Self>> {
        let Some(first) = tensors.first() else { return Ok(None) };
        check::dtype(Item(name, 0), first, dtypes)?;
        check::all_like(name, tensors, first)?;
        let mut inputs = Vec::with_capacity(tensors.len());
        for tensor in tensors {
            inputs.push(tensor.flattened()?);
        }
        Ok(Some(Self::new(inputs, None)))
    }

    /// From `values [columns, ...]`, or from 1-D values and the offsets of their columns.
    pub fn packed(
        values: &'a Tensor,
        offsets: Option<&'a Tensor>,
        num_columns: usize,
        dtypes: &[DType],
    ) -> Result<Self> {
        check::dtype("values", values, dtypes)?;
        let sizes = values.sizes();
        if let Some(offsets) = offsets {
            check::rank("values with offsets", values, 1)?;
            let cut = Cut::at("offsets", offsets, num_columns, values.device())?;
            return Self::cut(values.flattened()?, num_columns, cut);
        }
        ensure!(
            sizes.first() == Some(&num_columns),
            "values without offsets must have shape [{num_columns}, ...], got {sizes:?}"
        );
        let column_of = |values: &Tensor| collapse(&sizes[1..], &values.strides()[1..]);
        let values = values.copy_unless(column_of(values).is_some())?;
        let [column] = column_of(&values).expect("a copy is contiguous");
        let cut = Cut::Evenly(values.strides()[0]);
        Self::cut((values, column), num_columns, cut)
    }

    pub fn cut(input: (MaybeCopied<'a>, Dim), num_columns: usize, cut: Cut<'a>) -> Result<Self> {
        ensure!(
            (1..=MAX_PACKED_COLUMNS).contains(&num_columns),
            "there must be 1 to 2^30 columns, got {num_columns}"
        );
        Ok(Self::new(vec![input], Some(Packing { num_columns, cut })))
    }

    /// There is at least one input, and all are on one device.
    pub fn new(inputs: Vec<(MaybeCopied<'a>, Dim)>, packing: Option<Packing<'a>>) -> Self {
        Self { dtype: inputs[0].0.dtype(), device: inputs[0].0.device(), inputs, packing }
    }

    /// Of each input's column.
    pub fn sizes(&self) -> impl Iterator<Item = &usize> {
        self.inputs.iter().map(|(_, dim)| &dim.size)
    }

    /// Each output has a storage of its own. One that shared it would grow into its neighbour.
    pub fn allocate<'s>(
        &self,
        shapes: impl Iterator<Item = &'s [usize]>,
        dtype: DType,
    ) -> Result<Vec<Tensor>> {
        list::try_collect(shapes.map(|sizes| Tensor::empty(sizes, dtype, self.device)))
    }

    /// A 1-D output for each input.
    pub fn allocate_flat(&self, dtype: DType) -> Result<Vec<Tensor>> {
        self.allocate(self.sizes().map(std::slice::from_ref), dtype)
    }

    /// Allocates the one output of a packed call, and has it filled.
    pub fn with_output(
        &self,
        sizes: &[usize],
        dtype: DType,
        fill: impl FnOnce(&mut [Tensor]) -> Result<()>,
    ) -> Result<Tensor> {
        let mut output = Tensor::empty(sizes, dtype, self.device)?;
        fill(std::slice::from_mut(&mut output))?;
        Ok(output)
    }
}

impl<'a> Cut<'a> {
    pub fn at(name: &str, offsets: &'a Tensor, num_columns: usize, on: Device) -> Result<Self> {
        check::indices(name, offsets, on)?;
        ensure!(
            offsets.numel() == num_columns + 1,
            "{name} must have {} entries for {num_columns} columns, got {}",
            num_columns + 1,
            offsets.numel()
        );
        Ok(Self::At(offsets))
    }
}

/// The checks of the three ops that upstream has messages for. Each begins with upstream's words.
pub fn check_vectors(inputs: &[Tensor], dtypes: &[DType], dtype_names: &str) -> Result<()> {
    ensure!(!inputs.is_empty(), "Input vector must not be empty");
    for (index, input) in inputs.iter().enumerate() {
        let (name, dtype, rank) = (Item("inputs", index), input.dtype(), input.rank());
        ensure!(
            dtypes.contains(&dtype),
            "All input tensors must be of type {dtype_names}, but {name} is {dtype}"
        );
        ensure!(rank == 1, "All input tensors must be 1-dimensional, but {name} is {rank}-D");
    }
    Ok(())
}
