//! The twins of the structs in `csrc/jagged/gather.cuh`, `locators.cuh` and `combine.cuh`.

use std::ptr;

use super::{Combination, Gather, Locator, Operation, Padding, child_counts};
use crate::common::divisor::Divisor;
use crate::common::layout::{Dim, MAX_ACCESS_BYTES};
use crate::cuda::{self, Indices, Number, Status, Stream};
use crate::error::Result;
use crate::jagged::cuda::Extent;
use crate::jagged::shape::MAX_LEVELS;
use crate::torch::{DType, Tensor};

#[repr(C)]
struct GatherArgs {
    source: *const u8,
    output: *mut u8,
    extent: Extent,
    unit_stride: usize,
    padding: Padding,
    locator: LocatorArgs,
    unit_bytes: u32,
}

#[repr(C, u64)]
#[derive(Clone, Copy)]
#[expect(dead_code, reason = "the kernel reads the fields")]
enum LocatorArgs {
    FromJagged {
        levels: Levels<FromJaggedLevel>,
        row_stride: usize,
        rows_per_piece: usize,
        units_per_row: usize,
    },
    FromDense {
        levels: Levels<FromDenseLevel>,
        batch_stride: usize,
    },
    FromSelection {
        output_offsets: Indices,
        indices: Indices,
        source_offsets: Indices,
        num_source_rows: usize,
        row_stride: usize,
    },
    InOrder(InOrder),
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Levels<Level> {
    levels: [Level; MAX_LEVELS],
    len: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FromJaggedLevel {
    offsets: Indices,
    pieces_per_segment: Divisor,
    num_children: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct FromDenseLevel {
    offsets: Indices,
    max_length: usize,
    stride: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct InOrder {
    rows_per_group: Divisor,
    group_stride: usize,
    row_stride: usize,
}

#[repr(C)]
#[derive(Default)]
struct Operand {
    data: *const u8,
    rows: InOrder,
    units_per_row: Divisor,
    unit_stride: usize,
    is_packed: bool,
}

#[repr(C)]
struct CombineArgs {
    gathers: [GatherArgs; 2],
    operand: Operand,
    num_tables: u8,
    mixed_width: u8,
    multiply: bool,
    precision: Number,
    source_dtype: Number,
    operand_dtype: Number,
    output_dtype: Number,
}

const _: () = assert!(size_of::<LocatorArgs>() == 488);
const _: () = assert!(size_of::<GatherArgs>() == 560);
const _: () = assert!(size_of::<CombineArgs>() == 1200);

unsafe extern "C" {
    fn serrate_copy(args: &GatherArgs, stream: Stream) -> Status;
    fn serrate_combine_mixed(args: &CombineArgs, stream: Stream) -> Status;
    fn serrate_combine(args: &CombineArgs, stream: Stream) -> Status;
}

pub fn copy(gpu: i32, gather: &Gather, output: &mut Tensor) -> Result<()> {
    let args =
        GatherArgs::new(gather, Pieces::of([gather], gather.row_layout().widest_unit()), output);
    // SAFETY: all tensors are on `gpu`, and the op has checked that their shapes fit each other.
    unsafe { cuda::launch(gpu, serrate_copy, &args) }
}

pub fn combine(gpu: i32, combination: &Combination, output: &mut Tensor) -> Result<()> {
    let Combination { first, operand, second, arithmetic } = combination;
    let mut dtypes = combination.inputs().map(|input| input.source.dtype()).chain([output.dtype()]);
    let is_mixed = dtypes.any(|dtype| dtype != arithmetic.precision);
    assert!(!is_mixed || second.is_none());
    let widest_units = combination.inputs().map(|input| input.row_layout().widest_unit());
    let unit = match widest_units.min().expect("there is a first input") {
        widest if !is_mixed => widest,
        4.. if arithmetic.precision == DType::F32 => 4,
        _ => 1,
    };

    let other = second.as_ref().unwrap_or(first);
    let pieces = Pieces::of([first, other], unit);
    let first_args = GatherArgs::new(first, pieces, output);
    let second_args = match second {
        Some(second) => GatherArgs::new(second, pieces, output),
        None => GatherArgs { source: ptr::null(), ..first_args },
    };
    let args = CombineArgs {
        gathers: [first_args, second_args],
        operand: operand.map(|operand| Operand::new(&operand, unit)).unwrap_or_default(),
        num_tables: if first.source.strides() == other.source.strides() { 1 } else { 2 },
        mixed_width: unit as u8,
        multiply: arithmetic.operation == Operation::Multiply,
        precision: Number::of(arithmetic.precision),
        source_dtype: Number::of(first.source.dtype()),
        operand_dtype: Number::of(operand.unwrap_or(*first).source.dtype()),
        output_dtype: Number::of(output.dtype()),
    };
    let launcher = if is_mixed { serrate_combine_mixed } else { serrate_combine };
    // SAFETY: as above, and a mixed combination has an operand.
    unsafe { cuda::launch(gpu, launcher, &args) }
}

/// How a kernel cuts up the output.
#[derive(Clone, Copy)]
struct Pieces {
    /// The elements of one load.
    unit: usize,
    /// The rows that are located at once.
    rows: usize,
}

impl Pieces {
    /// A dense output is located a segment at a time, if every source has its units evenly spaced
    /// from row to row. The gathers differ only in their source.
    fn of<const N: usize>(gathers: [&Gather; N], unit: usize) -> Self {
        let is_even = |gather: &&Gather| {
            let row = gather.row_layout();
            row.width == unit || gather.source.stride_bytes(0) == row.width * row.element_stride
        };
        let rows = match gathers[0].locator {
            Locator::FromJagged(offsets) if gathers.iter().all(is_even) => {
                gathers[0].sizes[offsets.len()]
            }
            _ => 1,
        };
        Self { unit, rows }
    }
}

impl GatherArgs {
    fn new(gather: &Gather, pieces: Pieces, output: &mut Tensor) -> Self {
        let Pieces { unit, rows: rows_per_piece } = pieces;
        let (source, row) = (gather.source, gather.row_layout());
        let units_per_row = row.width / unit;
        let unit_stride = match rows_per_piece {
            1 => row.element_stride * unit,
            _ => source.stride_bytes(0) / units_per_row,
        };

        let locator = match gather.locator {
            Locator::FromJagged(offsets) => {
                let (max_lengths, row_stride) =
                    (&gather.sizes[1..=offsets.len()], source.stride_bytes(0));
                let levels = offsets.iter().zip(child_counts(offsets, source.sizes()[0]));
                let levels = levels.enumerate().map(|(depth, (offsets, num_children))| {
                    let dense_rows = max_lengths[depth..].iter().product::<usize>();
                    let pieces_per_segment = (dense_rows / rows_per_piece).into();
                    FromJaggedLevel {
                        offsets: Indices::of(offsets),
                        pieces_per_segment,
                        num_children,
                    }
                });
                let levels = levels.collect();
                LocatorArgs::FromJagged { levels, row_stride, rows_per_piece, units_per_row }
            }
            Locator::FromDense(offsets) => {
                let levels = offsets.iter().zip(1..).map(|(offsets, dim)| FromDenseLevel {
                    offsets: Indices::of(offsets),
                    max_length: source.sizes()[dim],
                    stride: source.stride_bytes(dim),
                });
                LocatorArgs::FromDense {
                    levels: levels.collect(),
                    batch_stride: source.stride_bytes(0),
                }
            }
            Locator::FromSelection(selection) => LocatorArgs::FromSelection {
                output_offsets: Indices::of(selection.output_offsets),
                indices: Indices::of(selection.segments),
                source_offsets: Indices::of(selection.source_offsets),
                num_source_rows: source.sizes()[0],
                row_stride: source.stride_bytes(0),
            },
            Locator::InOrder(dims) => LocatorArgs::InOrder(InOrder::new(dims, row.element_bytes)),
        };
        Self {
            source: source.as_ptr(),
            output: output.as_mut_ptr(),
            extent: Extent {
                num_units: output.numel() / unit,
                units_per_piece: (rows_per_piece * units_per_row).into(),
            },
            unit_stride,
            padding: gather.padding,
            locator,
            unit_bytes: (unit * row.element_bytes) as u32,
        }
    }
}

impl<Level: Copy + Default> FromIterator<Level> for Levels<Level> {
    fn from_iter<I: IntoIterator<Item = Level>>(levels: I) -> Self {
        let mut all = Self { levels: [Level::default(); MAX_LEVELS], len: 0 };
        for level in levels {
            all.levels[all.len] = level;
            all.len += 1;
        }
        all
    }
}

impl InOrder {
    fn new([groups, rows, _]: [Dim; 3], element_bytes: usize) -> Self {
        Self {
            rows_per_group: rows.size.into(),
            group_stride: groups.stride * element_bytes,
            row_stride: rows.stride * element_bytes,
        }
    }
}

impl Operand {
    fn new(operand: &Gather, unit: usize) -> Self {
        let Locator::InOrder(dims) = operand.locator else {
            unreachable!("an operand is in order")
        };
        let (data, row) = (operand.source.as_ptr(), operand.row_layout());
        Self {
            data,
            rows: InOrder::new(dims, row.element_bytes),
            units_per_row: (row.width / unit).into(),
            unit_stride: row.element_stride * unit,
            is_packed: operand.source.is_contiguous()
                && data.addr().is_multiple_of(MAX_ACCESS_BYTES),
        }
    }
}
