//! Picks rows from many matrices at once. `csrc/sparse/rows.cu` describes the kernels.
//!
//! The transpose of an op, which is its gradient, adds the picked rows back up.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use crate::common::check::{self, Item};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

/// The tensor that holds a matrix, and the matrix's start and row stride in elements.
#[derive(Clone, Copy)]
struct MatrixLocation {
    tensor: usize,
    start: usize,
    stride: usize,
}

/// The `index_select` of one matrix with `num_rows` rows, or its transpose.
struct RowSelect<'a> {
    picks: &'a Tensor,
    num_rows: usize,
    width: usize,
    /// The target is the picked rows and the source is the matrix. The transpose swaps them.
    target: MatrixLocation,
    source: MatrixLocation,
}

pub const GROUP_SELECT: Op = op!(
    "_group_index_select_dim0(Tensor[] input_group, Tensor[] indices_group, SymInt[] num_rows, \
     bool is_transposed) -> Tensor[]",
    select_in_group,
);

/// Only the transpose reads `num_rows`, which has the height of each matrix.
pub fn select_in_group(
    sources: &[Tensor],
    picks: &[Tensor],
    num_rows: &[i64],
    is_transposed: bool,
) -> Result<Vec<Tensor>> {
    check::same_length(("input_group", sources.len()), ("indices_group", picks.len()))?;
    let Some(first) = sources.first() else { return Ok(Vec::new()) };
    check::all_like("input_group", sources, first)?;
    let num_rows = check::shape("num_rows", num_rows)?;
    if is_transposed {
        check::same_length(("input_group", sources.len()), ("num_rows", num_rows.len()))?;
    }

    let (mut selects, mut dense, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for (tensor, (source, picks)) in sources.iter().zip(picks).enumerate() {
        let name = Item("input_group", tensor);
        check::indices(Item("indices_group", tensor), picks, first.device())?;
        ensure!(source.rank() > 0, "{name} must have at least one dimension, got a scalar");
        let (mut sizes, mut rows) = (source.sizes().to_vec(), source.sizes()[0]);
        sizes[0] = picks.numel();
        if is_transposed {
            check::count(name, rows, picks.numel(), "one for each index")?;
            (sizes[0], rows) = (num_rows[tensor], num_rows[tensor]);
        }
        targets.push(Tensor::empty(&sizes, first.dtype(), first.device())?);
        dense.push(source.with_dense_rows()?);
        let width = sizes[1..].iter().product();
        let location = |stride| MatrixLocation { tensor, start: 0, stride };
        let (target, source) = (location(width), location(dense[tensor].strides()[0]));
        selects.push(RowSelect { picks, num_rows: rows, width, target, source });
    }
    let dense: Vec<&Tensor> = dense.iter().map(|source| &**source).collect();
    run("indices_group", &selects, &dense, targets, is_transposed)
}

pub const BATCH_SELECT: Op = op!(
    "_batch_index_select_dim0(Tensor[] inputs, Tensor[] indices, SymInt[] input_num_indices, \
     SymInt[] input_rows, SymInt[] input_columns, bool permute_output_dim_0_1, \
     bool is_transposed) -> Tensor[]",
    select_in_batch,
);

/// The matrices lie one after the other in one flat tensor. The picked rows are in another, either
/// matrix after matrix or side by side.
pub fn select_in_batch(
    sources: &[Tensor],
    picks: &[Tensor],
    counts: &[i64],
    rows: &[i64],
    widths: &[i64],
    is_side_by_side: bool,
    is_transposed: bool,
) -> Result<Vec<Tensor>> {
    let ([source], [picks]) = (sources, picks) else {
        return Err(invalid!("takes one tensor of inputs, and one of indices"));
    };
    check::rank("inputs", source, 1)?;
    check::indices("indices", picks, source.device())?;
    check::same_length(("input_num_indices", counts.len()), ("input_rows", rows.len()))?;
    check::same_length(("input_num_indices", counts.len()), ("input_columns", widths.len()))?;
    let counts = check::shape("input_num_indices", counts)?;
    let (rows, widths) =
        (check::shape("input_rows", rows)?, check::shape("input_columns", widths)?);
    ensure!(
        !is_side_by_side || counts.iter().all(|&count| count == counts[0]),
        "All input_num_indices must be the same if permute_output_dim_0_1 is true, got {counts:?}"
    );
    check::count("indices", picks.numel(), total(counts.clone()), "the sum of input_num_indices")?;
    let numel = |rows: &[usize]| total(rows.iter().zip(&widths).map(|(n, &w)| n.saturating_mul(w)));
    let mut sizes = [numel(&rows), numel(&counts)];
    sizes.rotate_left(is_transposed.into());
    check::count("inputs", source.numel(), sizes[0], "input_rows times input_columns")?;
    let target = Tensor::empty(&sizes[1..], source.dtype(), source.device())?;

    let (mut parts, mut first_pick) = (Vec::new(), 0);
    for &count in &counts {
        parts.push(picks.part(first_pick..first_pick + count)?);
        first_pick += count;
    }
    let (total_width, mut starts) = (total(widths.clone()), [0_usize; 2]);
    let select = |index: usize| {
        let (picks, num_rows, width) = (&*parts[index], rows[index], widths[index]);
        let (stride, len) = match is_side_by_side {
            true => (total_width, width),
            false => (width, counts[index] * width),
        };
        let location = |start, stride| MatrixLocation { tensor: 0, start, stride };
        let mut locations = [location(starts[0], width), location(starts[1], stride)];
        locations.rotate_left(is_transposed.into());
        starts = [starts[0] + num_rows * width, starts[1].saturating_add(len)];
        RowSelect { picks, num_rows, width, source: locations[0], target: locations[1] }
    };
    let selects: Vec<_> = (0..counts.len()).map(select).collect();
    run("indices", &selects, &[&*source.contiguous()?], vec![target], is_transposed)
}

fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}

/// `name` is the argument that the picks come from. The selects must cover all of the targets.
fn run(
    name: &str,
    selects: &[RowSelect],
    sources: &[&Tensor],
    mut targets: Vec<Tensor>,
    is_transposed: bool,
) -> Result<Vec<Tensor>> {
    if is_transposed {
        check::dtype("the gradient", sources[0], DType::NUMBERS)?;
        let num_rows = total(selects.iter().map(|select| select.num_rows));
        let num_picks = total(selects.iter().map(|select| select.picks.numel()));
        ensure!(
            num_rows.max(num_picks) < i32::MAX as usize,
            "the gradient needs fewer than 2^31 rows and indices, got {num_rows} and {num_picks}"
        );
    }
    match sources[0].device() {
        _ if targets.iter().all(Tensor::is_empty) => {}
        Device::Cpu => cpu::run(name, selects, sources, &mut targets, is_transposed)?,
        Device::Cuda(gpu) => cuda::run(gpu, selects, sources, &mut targets, is_transposed)?,
    }
    Ok(targets)
}
