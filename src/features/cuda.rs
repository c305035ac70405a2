//! The twins of the structs in `csrc/features/columns.cuh`.

use super::columns::{self, Columns, Cut};
use crate::cuda::{self, Indices, Number, Status, Stream};
use crate::error::Result;
use crate::torch::Tensor;

pub type Launcher<Parameters> = unsafe extern "C" fn(&ColumnsArgs<Parameters>, Stream) -> Status;

#[repr(C)]
struct Column<Parameters> {
    input: *const u8,
    stride_bytes: usize,
    output: *mut u8,
    size: usize,
    parameters: Parameters,
}

#[repr(C)]
struct Packing {
    num_columns: usize,
    offsets: Indices,
    stride_bytes: usize,
}

const _: () = assert!(size_of::<Packing>() == 48);

#[repr(C)]
pub struct ColumnsArgs<'a, Parameters> {
    columns: *const Column<Parameters>,
    num_columns: usize,
    packing: Option<&'a Packing>,
    dtype: Number,
}

impl Columns<'_> {
    /// Fills an output for each input, on the columns' GPU.
    ///
    /// # Safety
    /// As for [`Self::launch_into`].
    pub unsafe fn launch<Parameters>(
        &self,
        gpu: i32,
        launcher: Launcher<Parameters>,
        outputs: &mut [Tensor],
        parameters_of: impl Fn(usize) -> Parameters,
    ) -> Result<()> {
        let outputs = outputs.iter_mut().map(Tensor::as_mut_ptr);
        // SAFETY: the caller owes the same.
        unsafe { self.launch_into(gpu, launcher, outputs.zip((0..).map(parameters_of))) }
    }

    /// Takes an output and the parameters for each input.
    ///
    /// # Safety
    /// `launcher` takes the columns' dtype and layout. Each output has room for all that it writes,
    /// and the parameters are valid for it.
    pub unsafe fn launch_into<Parameters>(
        &self,
        gpu: i32,
        launcher: Launcher<Parameters>,
        targets: impl Iterator<Item = (*mut u8, Parameters)>,
    ) -> Result<()> {
        let mut columns = Vec::with_capacity(self.inputs.len());
        columns.extend(self.inputs.iter().zip(targets).map(|((input, dim), target)| Column {
            input: input.as_ptr(),
            stride_bytes: dim.stride.wrapping_mul(input.dtype().size()),
            output: target.0,
            size: dim.size,
            parameters: target.1,
        }));
        let packing = self.packing.map(|columns::Packing { num_columns, cut }| {
            let (offsets, stride) = match cut {
                Cut::Evenly(stride) => (Indices::default(), stride),
                Cut::At(offsets) => (Indices::of(offsets), 0),
            };
            Packing { num_columns, offsets, stride_bytes: stride.wrapping_mul(self.dtype.size()) }
        });
        let args = ColumnsArgs {
            columns: columns.as_ptr(),
            num_columns: columns.len(),
            packing: packing.as_ref(),
            dtype: Number::of(self.dtype),
        };
        // SAFETY: the inputs are on `gpu`, and the caller vouches for the rest.
        unsafe { cuda::launch(gpu, launcher, &args) }
    }
}
