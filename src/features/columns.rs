//! What the feature ops share: a list of columns in, and a list of int64 columns out.

use crate::check::{self, Item};
use crate::cuda::{self, Status, Stream};
use crate::error::Result;
use crate::layout::Dim;
use crate::torch::{DType, Device, Element, MaybeCopied, Tensor, parallel};

/// One or more tensors of one dtype on one device, each read in row-major order.
pub struct Columns<'a> {
    inputs: Vec<(MaybeCopied<'a>, Dim)>,
    pub dtype: DType,
    pub device: Device,
}

/// The twins of the structs in `csrc/features/columns.cuh`.
#[repr(C)]
pub struct Column<Parameters> {
    input: *const u8,
    stride: usize,
    output: *mut u8,
    size: usize,
    parameters: Parameters,
}

#[repr(C)]
pub struct ColumnsArgs<Parameters> {
    columns: *const Column<Parameters>,
    num_columns: usize,
    input_bytes: usize,
}

impl<'a> Columns<'a> {
    /// `None` for an empty list.
    pub fn new(name: &str, tensors: &'a [Tensor], dtypes: &[DType]) -> Result<Option<Self>> {
        let Some(first) = tensors.first() else { return Ok(None) };
        check::dtype(Item(name, 0), first, dtypes)?;
        let mut columns = Self { inputs: Vec::new(), dtype: first.dtype(), device: first.device() };
        columns.check_alike(name, tensors)?;
        columns.inputs = tensors.iter().map(Tensor::flattened).collect::<Result<_>>()?;
        Ok(Some(columns))
    }

    /// Whether `tensors` have the dtype and device of the columns.
    pub fn check_alike(&self, name: &str, tensors: &[Tensor]) -> Result<()> {
        tensors.iter().enumerate().try_for_each(|(index, tensor)| {
            check::device(Item(name, index), tensor, self.device)?;
            check::dtype(Item(name, index), tensor, &[self.dtype])
        })
    }

    pub fn sizes(&self) -> impl Iterator<Item = &usize> {
        self.inputs.iter().map(|(_, flat)| &flat.size)
    }

    pub fn allocate<'s>(
        &self,
        shapes: impl Iterator<Item = &'s [usize]>,
        separately: bool,
    ) -> Result<Vec<Tensor>> {
        match separately {
            true => shapes.map(|sizes| Tensor::empty(sizes, DType::I64, self.device)).collect(),
            false => Tensor::empty_parts(&shapes.collect::<Vec<_>>(), DType::I64, self.device),
        }
    }

    /// Fills the outputs on the CPU. `transform_of` makes the function of one column.
    pub fn map<T: Element, F: Fn(T) -> i64>(
        &self,
        outputs: &mut [Tensor],
        transform_of: impl Fn(usize) -> F + Sync,
    ) {
        let task_len = parallel::task_len(self.sizes().sum(), size_of::<T>() + size_of::<i64>());
        let mut tasks = Vec::new();
        for (column, output) in outputs.iter_mut().enumerate() {
            let pieces = output.elements_mut::<i64>().chunks_mut(task_len).enumerate();
            tasks.extend(pieces.map(|(piece, results)| (column, piece * task_len, results)));
        }
        parallel::for_each(tasks.into_iter(), |(column, first, results)| {
            let (input, flat) = &self.inputs[column];
            let (values, transform) = (input.elements::<T>(), transform_of(column));
            for (position, result) in (first..).zip(results) {
                *result = transform(values[position * flat.stride]);
            }
        });
    }

    /// Fills the outputs, which come from [`Self::allocate`], on the columns' GPU.
    ///
    /// # Safety
    /// `launcher` takes the columns' dtype, and `parameters_of` makes valid parameters for it.
    pub unsafe fn launch<Parameters>(
        &self,
        gpu: i32,
        launcher: unsafe extern "C" fn(&ColumnsArgs<Parameters>, Stream) -> Status,
        outputs: &mut [Tensor],
        parameters_of: impl Fn(usize) -> Parameters,
    ) -> Result<()> {
        let columns: Vec<_> = (self.inputs.iter().zip(outputs).enumerate())
            .map(|(index, ((input, flat), output))| Column {
                input: input.as_ptr(),
                stride: flat.stride,
                output: output.as_mut_ptr(),
                size: flat.size,
                parameters: parameters_of(index),
            })
            .filter(|column| column.size > 0)
            .collect();
        let args = ColumnsArgs {
            columns: columns.as_ptr(),
            num_columns: columns.len(),
            input_bytes: self.dtype.size(),
        };
        // SAFETY: each output has as many elements as its input; the caller vouches for the rest.
        unsafe { cuda::launch(gpu, launcher, &args) }
    }
}
