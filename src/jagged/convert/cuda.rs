//! The twins of the structs in `csrc/jagged/gather.cuh` and `convert.cu`.

use super::{MAX_LEVELS, Padding, RowLayout, child_counts};
use crate::cuda::{self, Indices, Status, Stream};
use crate::divisor::Divisor;
use crate::error::Result;
use crate::layout::access_bytes;
use crate::torch::Tensor;

#[repr(C)]
struct Gather {
    source: *const u8,
    output: *mut u8,
    num_units: usize,
    units_per_row: Divisor,
    unit_stride: usize,
    padding: Padding,
    unit_bytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FromJaggedLevel {
    offsets: Indices,
    dense_rows_per_segment: Divisor,
    num_children: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FromDenseLevel {
    offsets: Indices,
    max_length: usize,
    stride: usize,
}

/// Both locators have this layout.
#[repr(C)]
struct ConvertArgs<Level> {
    gather: Gather,
    levels: [Level; MAX_LEVELS],
    num_levels: usize,
    /// Of the source's first dim, in bytes.
    outer_stride: usize,
}

const _: () = assert!(size_of::<ConvertArgs<FromJaggedLevel>>() == 536);
const _: () = assert!(size_of::<ConvertArgs<FromDenseLevel>>() == 472);

unsafe extern "C" {
    fn serrate_to_dense(args: &ConvertArgs<FromJaggedLevel>, stream: Stream) -> Status;
    fn serrate_to_jagged(args: &ConvertArgs<FromDenseLevel>, stream: Stream) -> Status;
}

pub fn to_dense(
    gpu: i32,
    values: &Tensor,
    offsets: &[Tensor],
    padding: Padding,
    dense: &mut Tensor,
) -> Result<()> {
    let gather = Gather::new(values, padding, dense);
    let max_lengths = &dense.sizes()[1..=offsets.len()];
    let levels = offsets.iter().zip(child_counts(offsets, values.sizes()[0])).enumerate();
    let levels = levels.map(|(depth, (offsets, num_children))| FromJaggedLevel {
        offsets: Indices::of(offsets),
        dense_rows_per_segment: max_lengths[depth..].iter().product::<usize>().into(),
        num_children,
    });
    // SAFETY: all tensors are on `gpu`, and `dense` has one sample per segment of the first level.
    unsafe { cuda::launch(gpu, serrate_to_dense, &ConvertArgs::new(gather, values, levels)) }
}

pub fn to_jagged(gpu: i32, dense: &Tensor, offsets: &[Tensor], values: &mut Tensor) -> Result<()> {
    let gather = Gather::new(dense, Padding::ZERO, values);
    let levels = offsets.iter().zip(1..).map(|(offsets, dim)| FromDenseLevel {
        offsets: Indices::of(offsets),
        max_length: dense.sizes()[dim],
        stride: dense.stride_bytes(dim),
    });
    // SAFETY: as above, and every level has a segment.
    unsafe { cuda::launch(gpu, serrate_to_jagged, &ConvertArgs::new(gather, dense, levels)) }
}

impl<Level: Copy + Default> ConvertArgs<Level> {
    fn new(gather: Gather, source: &Tensor, levels: impl Iterator<Item = Level>) -> Self {
        let mut args = Self {
            gather,
            levels: [Level::default(); MAX_LEVELS],
            num_levels: 0,
            outer_stride: source.stride_bytes(0),
        };
        for level in levels {
            args.levels[args.num_levels] = level;
            args.num_levels += 1;
        }
        args
    }
}

impl Gather {
    /// Copies in the widest units that the source's rows are aligned to.
    fn new(source: &Tensor, padding: Padding, output: &mut Tensor) -> Self {
        let (row, element_bytes) = (RowLayout::of(source), source.dtype().size());
        let unit_bytes = match row.scattered_stride {
            Some(_) => element_bytes,
            None => {
                let strides = (0..source.rank() - 1).map(|dim| source.stride_bytes(dim));
                access_bytes(strides.chain([source.as_ptr().addr(), row.bytes]))
            }
        };
        Self {
            source: source.as_ptr(),
            output: output.as_mut_ptr(),
            num_units: output.numel() * element_bytes / unit_bytes,
            units_per_row: (row.bytes / unit_bytes).into(),
            unit_stride: row.scattered_stride.unwrap_or(unit_bytes),
            padding,
            unit_bytes: unit_bytes as u32,
        }
    }
}
