//! Launches `csrc/jagged/copy.cu`, `combine.cu` and `combine_mixed.cu`.

use std::ptr;

use super::{Combination, Gather, Locator, Operation, child_counts};
use crate::common::divisor::Divisor;
use crate::common::layout::{Dim, MAX_ACCESS_BYTES};
use crate::cuda::{self, Facts, Indices, Number};
use crate::error::Result;
use crate::jagged::cuda::{MAX_LEVELS, OutputShape};
use crate::torch::{DType, Tensor};

cuda::declarations!("jagged/combine.cu");
cuda::declarations!("jagged/combine.cuh");
cuda::declarations!("jagged/combine_mixed.cu");
cuda::declarations!("jagged/copy.cu");
cuda::declarations!("jagged/gather.cuh");
cuda::declarations!("jagged/locators.cuh");

pub fn copy(gpu: i32, gather: &Gather, output: &mut Tensor) -> Result<()> {
    let args = GatherArgs::new(
        gpu,
        gather,
        Spans::of([gather], gather.row_layout().widest_unit()),
        output,
    );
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
    let spans = Spans::of([first, other], unit);
    let first_args = GatherArgs::new(gpu, first, spans, output);
    let second_args = match second {
        Some(second) => GatherArgs::new(gpu, second, spans, output),
        None => GatherArgs { source: ptr::null(), ..first_args },
    };
    let args = CombineArgs {
        gathers: [first_args, second_args],
        operand: operand.map(|operand| CombineOperand::new(&operand, unit)).unwrap_or_default(),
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
struct Spans {
    /// The elements of one load.
    unit: usize,
    /// The rows that are located at once.
    rows: usize,
}

impl Spans {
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
    fn new(gpu: i32, gather: &Gather, spans: Spans, output: &mut Tensor) -> Self {
        let Spans { unit, rows: rows_per_span } = spans;
        let (source, row) = (gather.source, gather.row_layout());
        let units_per_row = row.width / unit;
        let unit_stride = match rows_per_span {
            1 => row.element_stride * unit,
            _ => source.stride_bytes(0) / units_per_row,
        };

        let (kind, chosen) = match gather.locator {
            Locator::FromJagged(offsets) => {
                let (max_lengths, row_stride) =
                    (&gather.sizes[1..=offsets.len()], source.stride_bytes(0));
                let levels = offsets.iter().zip(child_counts(offsets, source.sizes()[0]));
                let levels = levels.enumerate().map(|(depth, (offsets, num_children))| {
                    let dense_rows = max_lengths[depth..].iter().product::<usize>();
                    let spans_per_segment = (dense_rows / rows_per_span).into();
                    FromJaggedLevel {
                        offsets: Indices::of(offsets),
                        spans_per_segment,
                        num_children,
                    }
                });
                let (levels, num_levels) = pad_levels(levels);
                let from_jagged =
                    FromJagged { levels, num_levels, row_stride, rows_per_span, units_per_row };
                (LocatorKind::FromJagged, LocatorUnion { from_jagged })
            }
            Locator::FromDense(offsets) => {
                let levels = offsets.iter().zip(1..).map(|(offsets, dim)| FromDenseLevel {
                    offsets: Indices::of(offsets),
                    max_length: source.sizes()[dim],
                    stride: source.stride_bytes(dim),
                });
                let (levels, num_levels) = pad_levels(levels);
                let from_dense =
                    FromDense { levels, num_levels, batch_stride: source.stride_bytes(0) };
                (LocatorKind::FromDense, LocatorUnion { from_dense })
            }
            Locator::FromSelection(selection) => {
                let from_selection = FromSelection {
                    output_offsets: Indices::of(selection.output_offsets),
                    indices: Indices::of(selection.segments),
                    source_offsets: Indices::of(selection.source_offsets),
                    num_source_rows: source.sizes()[0],
                    row_stride: source.stride_bytes(0),
                };
                (LocatorKind::FromSelection, LocatorUnion { from_selection })
            }
            Locator::FromPicks(picks) => {
                let from_picks = FromPicks {
                    picks: Indices::of(picks),
                    num_source_rows: source.sizes()[0],
                    row_stride: source.stride_bytes(0),
                };
                (LocatorKind::FromPicks, LocatorUnion { from_picks })
            }
            Locator::InOrder(dims) => (
                LocatorKind::InOrder,
                LocatorUnion { in_order: InOrder::new(dims, row.element_bytes) },
            ),
        };
        Self {
            source: source.as_ptr(),
            output: output.as_mut_ptr(),
            shape: OutputShape::new(
                output.numel() / unit,
                rows_per_span * units_per_row,
                Facts::of(gpu),
            ),
            unit_stride,
            padding: gather.padding.0,
            locator: AnyLocator { kind, chosen },
            unit_bytes: (unit * row.element_bytes) as u32,
        }
    }
}

/// Returns the levels in an array of the kernels' size, and their number.
fn pad_levels<Level: Copy + Default>(
    levels: impl Iterator<Item = Level>,
) -> ([Level; MAX_LEVELS], usize) {
    let (mut all, mut len) = ([Level::default(); MAX_LEVELS], 0);
    for level in levels {
        all[len] = level;
        len += 1;
    }
    (all, len)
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

impl CombineOperand {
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
