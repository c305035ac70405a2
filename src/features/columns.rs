//! The input of every feature op: a list of tensors with one column each, or one packed tensor.

use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, Dim, MaybeCopied, Tensor, collapse};

/// A block's index has 31 bits, and each packed column takes at least one block.
const MAX_PACKED_COLUMNS: usize = 1 << 30;

pub struct InputColumns<'a> {
    /// Each input tensor, with the size and the stride of its items in row-major order.
    pub inputs: Vec<(MaybeCopied<'a>, Dim)>,
    pub packing: Option<Packing<'a>>,
    /// The dtype of the first input.
    pub dtype: DType,
    pub device: Device,
}

/// Says how the single input of a packed call is divided into columns.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    pub num_columns: usize,
    pub starts: ColumnStarts<'a>,
}

#[derive(Clone, Copy)]
pub enum ColumnStarts<'a> {
    /// The input's `Dim` describes the first column, and the others follow at this stride.
    Strided(usize),
    /// The input's `Dim` covers all columns, and these offsets say where each begins.
    Offsets(&'a Tensor),
}

impl<'a> InputColumns<'a> {
    /// Returns `None` for an empty list.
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

    /// Takes `values` of shape `[columns, ...]`, or 1-D values and the offsets of their columns.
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
            let starts =
                ColumnStarts::from_offsets("offsets", offsets, num_columns, values.device())?;
            return Self::split(values.flattened()?, num_columns, starts);
        }
        ensure!(
            sizes.first() == Some(&num_columns),
            "values without offsets must have shape [{num_columns}, ...], got {sizes:?}"
        );
        let column_of = |values: &Tensor| collapse(&sizes[1..], &values.strides()[1..]);
        let values = values.copy_unless(column_of(values).is_some())?;
        let [column] = column_of(&values).expect("a copy is contiguous");
        let starts = ColumnStarts::Strided(values.strides()[0]);
        Self::split((values, column), num_columns, starts)
    }

    pub fn split(
        input: (MaybeCopied<'a>, Dim),
        num_columns: usize,
        starts: ColumnStarts<'a>,
    ) -> Result<Self> {
        ensure!(
            (1..=MAX_PACKED_COLUMNS).contains(&num_columns),
            "there must be 1 to 2^30 columns, got {num_columns}"
        );
        Ok(Self::new(vec![input], Some(Packing { num_columns, starts })))
    }

    /// There must be at least one input, and all must be on one device.
    pub fn new(inputs: Vec<(MaybeCopied<'a>, Dim)>, packing: Option<Packing<'a>>) -> Self {
        Self { dtype: inputs[0].0.dtype(), device: inputs[0].0.device(), inputs, packing }
    }

    /// The number of items in each input's `Dim`.
    pub fn sizes(&self) -> impl Iterator<Item = &usize> {
        self.inputs.iter().map(|(_, dim)| &dim.size)
    }

    /// Gives each output its own storage. In a shared one, a resized output would grow into its
    /// neighbour.
    pub fn allocate<'s>(
        &self,
        shapes: impl Iterator<Item = &'s [usize]>,
        dtype: DType,
    ) -> Result<Vec<Tensor>> {
        list::try_collect(shapes.map(|sizes| Tensor::empty(sizes, dtype, self.device)))
    }

    /// Allocates a 1-D output for each input.
    pub fn allocate_flat(&self, dtype: DType) -> Result<Vec<Tensor>> {
        self.allocate(self.sizes().map(std::slice::from_ref), dtype)
    }

    /// Allocates a single output, and calls `fill` on it.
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

impl<'a> ColumnStarts<'a> {
    pub fn from_offsets(
        name: &str,
        offsets: &'a Tensor,
        num_columns: usize,
        on: Device,
    ) -> Result<Self> {
        check::indices(name, offsets, on)?;
        ensure!(
            offsets.numel() == num_columns + 1,
            "{name} must have {} entries for {num_columns} columns, got {}",
            num_columns + 1,
            offsets.numel()
        );
        Ok(Self::Offsets(offsets))
    }
}

/// Checks the inputs of the three ops for which upstream has its own error messages. Ours begin
/// with upstream's words.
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
