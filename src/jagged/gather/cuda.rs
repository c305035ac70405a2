//! The twins of the structs in `csrc/jagged/gather.cuh`, `locators.cuh` and `combine.cu`.

use std::ptr;

use super::{Combination, Gather, Locator, Operation, Padding, child_counts};
use crate::cuda::{self, Indices, Number, Status, Stream};
use crate::divisor::Divisor;
use crate::error::Result;
use crate::jagged::place::Extent;
use crate::jagged::shape::MAX_LEVELS;
use crate::layout::{Dim, MAX_ACCESS_BYTES};
use crate::torch::Tensor;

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
#[derive(Default)]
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
    gather: GatherArgs,
    operand: Operand,
    second_source: *const u8,
    multiply: bool,
    precision: Number,
    source_dtype: Number,
    operand_dtype: Number,
    output_dtype: Number,
}

const _: () = assert!(size_of::<LocatorArgs>() == 488);
const _: () = assert!(size_of::<GatherArgs>() == 560);
const _: () = assert!(size_of::<CombineArgs>() == 648);

unsafe extern "C" {
    fn serrate_copy(args: &GatherArgs, stream: Stream) -> Status;
    fn serrate_combine(args: &CombineArgs, stream: Stream) -> Status;
    fn serrate_combine_mixed(args: &CombineArgs, stream: Stream) -> Status;
}

pub fn copy(gpu: i32, gather: &Gather, output: &mut Tensor) -> Result<()> {
    let args = GatherArgs::new(gather, gather.row_layout().widest_unit(), output);
    // SAFETY: all tensors are on `gpu`, and the op has checked that their shapes fit each other.
    unsafe { cuda::launch(gpu, serrate_copy, &args) }
}

pub fn combine(gpu: i32, combination: &Combination, output: &mut Tensor) -> Result<()> {
    let Combination { first, operand, twin, arithmetic } = combination;
    let dtypes = combination.inputs().map(|input| input.source.dtype()).chain([output.dtype()]);
    let is_mixed = { dtypes }.any(|dtype| dtype != arithmetic.precision);
    let widest_units = combination.inputs().map(|input| input.row_layout().widest_unit());
    let unit = widest_units.min().filter(|_| !is_mixed).unwrap_or(1);

    let args = CombineArgs {
        gather: GatherArgs::new(first, unit, output),
        operand: operand.map(|operand| Operand::new(&operand, unit)).unwrap_or_default(),
        second_source: twin.map_or(ptr::null(), |twin| twin.source.as_ptr()),
        multiply: arithmetic.operation == Operation::Multiply,
        precision: Number::of(arithmetic.precision),
        source_dtype: Number::of(first.source.dtype()),
        operand_dtype: Number::of(operand.unwrap_or(*first).source.dtype()),
        output_dtype: Number::of(output.dtype()),
    };
    assert!(!is_mixed || twin.is_none());
    let launcher = if is_mixed { serrate_combine_mixed } else { serrate_combine };
    // SAFETY: as above, and a mixed combination has an operand.
    unsafe { cuda::launch(gpu, launcher, &args) }
}

impl GatherArgs {
    /// For a kernel that loads `unit` elements at a time.
    fn new(gather: &Gather, unit: usize, output: &mut Tensor) -> Self {
        let (source, row) = (gather.source, gather.row_layout());
        let (units_per_row, mut unit_stride) = (row.width / unit, row.element_stride * unit);
        let mut rows_per_piece = 1;

        let locator = match gather.locator {
            Locator::FromJagged(offsets) => {
                let (max_lengths, row_stride) =
                    (&gather.sizes[1..=offsets.len()], source.stride_bytes(0));
                if units_per_row == 1 || row_stride == units_per_row * unit_stride {
                    unit_stride = row_stride / units_per_row;
                    rows_per_piece = max_lengths[offsets.len() - 1];
                }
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
