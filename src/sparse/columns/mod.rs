//! Moves bands, which are ranges of columns, between matrices. `csrc/sparse/columns.cu` describes
//! the kernel.
//!
//! The transpose of an op, which is its gradient, moves the same bands the other way.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use std::slice;

pub use self::cuda::BAND_FIELDS;
use crate::common::check::{self, Item};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

/// A GPU block keeps one bit for each band in 32 KiB of shared memory.
const MAX_BANDS: usize = 1 << 18;

#[derive(Clone, Copy)]
enum Bands<'a> {
    /// A row for each band, as `kt_regroup_arguments` makes them. The elements lie one stride
    /// apart.
    Listed(&'a Tensor),
    /// Band `j` of the one target is band `permute[j]` of the one source.
    Permuted { offsets: &'a Tensor, permute: &'a Tensor, permuted_offsets: &'a Tensor },
}

pub const PERMUTE_POOLED: Op = op!(
    "_permute_pooled_embs(Tensor[] pooled_embs, Tensor[] lists, bool is_transposed) -> Tensor[]",
    permute_pooled_for_python,
);

fn permute_pooled_for_python(
    sources: &[Tensor],
    lists: &[Tensor],
    is_reversed: bool,
) -> Result<Vec<Tensor>> {
    let ([source], Ok(lists)) = (sources, <&[Tensor; 4]>::try_from(lists)) else {
        return Err(invalid!("takes one matrix and four lists"));
    };
    Ok(vec![permute_pooled(source, lists.each_ref(), is_reversed)?])
}

pub fn permute_pooled(
    source: &Tensor,
    [offsets, permute, permuted_offsets, inverse]: [&Tensor; 4],
    is_reversed: bool,
) -> Result<Tensor> {
    check::rank("pooled_embs", source, 2)?;
    check::indices("permute_list", permute, source.device())?;
    for (name, list, extra, what) in [
        ("offset_dim_list", offsets, 1, "one more than permute_list"),
        ("inv_offset_dim_list", permuted_offsets, 1, "one more than permute_list"),
        ("inv_permute_list", inverse, 0, "as many as permute_list"),
    ] {
        check::indices(name, list, source.device())?;
        check::count(name, list.numel(), permute.numel() + extra, what)?;
    }
    let bands = Bands::Permuted { offsets, permute, permuted_offsets };
    Ok(bands.apply(slice::from_ref(source), &source.sizes()[1..], is_reversed)?.remove(0))
}

pub const PERMUTE_MULTI: Op = op!(
    "_permute_multi_embedding(Tensor[] pooled_embs, Tensor[] tables, SymInt[] out_lengths, \
     bool is_transposed) -> Tensor[]",
    permute_multi_for_python,
);

fn permute_multi_for_python(
    sources: &[Tensor],
    tables: &[Tensor],
    widths: &[i64],
    is_reversed: bool,
) -> Result<Vec<Tensor>> {
    let [rows, in_shapes, out_shapes] = tables else { return Err(invalid!("takes three tables")) };
    permute_multi(sources, [rows, in_shapes, out_shapes], widths, is_reversed)
}

/// Only the lengths of `in_shapes` and `out_shapes` are checked. The widths come from the tensors.
pub fn permute_multi(
    sources: &[Tensor],
    [rows, in_shapes, out_shapes]: [&Tensor; 3],
    widths: &[i64],
    is_reversed: bool,
) -> Result<Vec<Tensor>> {
    let Some(first) = sources.first() else {
        return Err(invalid!("pooled_embs must have at least one tensor"));
    };
    let counts = [sources.len(), widths.len()];
    for (name, shapes, count) in [
        ("in_shapes", in_shapes, counts[usize::from(is_reversed)]),
        ("out_shapes", out_shapes, counts[usize::from(!is_reversed)]),
    ] {
        check::indices(name, shapes, first.device())?;
        check::count(name, shapes.numel(), count, "one for each tensor")?;
    }
    let sizes = rows.sizes();
    ensure!(
        matches!(sizes, [_, BAND_FIELDS]),
        "permutes must have {BAND_FIELDS} columns, got {sizes:?}"
    );
    let rows = check::flat_indices("permutes", rows, first.device())?;
    Bands::Listed(&rows).apply(sources, &check::shape("out_lengths", widths)?, is_reversed)
}

impl Bands<'_> {
    fn count(self) -> usize {
        match self {
            Self::Listed(rows) => rows.numel() / BAND_FIELDS,
            Self::Permuted { permute, .. } => permute.numel(),
        }
    }

    fn apply(self, sources: &[Tensor], widths: &[usize], is_reversed: bool) -> Result<Vec<Tensor>> {
        let (first, count) = (&sources[0], self.count());
        ensure!(count <= MAX_BANDS, "can move at most {MAX_BANDS} features, got {count}");
        check::dtype("pooled_embs", first, DType::NUMBERS)?;
        check::all_like("pooled_embs", sources, first)?;
        let num_rows = first.sizes().first().copied().unwrap_or(0);
        let sources = (sources.iter().enumerate())
            .map(|(index, source)| with_dense_rows(Item("pooled_embs", index), source, num_rows))
            .collect::<Result<Vec<_>>>()?;
        let mut targets = (widths.iter())
            .map(|&width| Tensor::empty(&[num_rows, width], first.dtype(), first.device()))
            .collect::<Result<Vec<_>>>()?;
        match first.device() {
            _ if targets.iter().all(Tensor::is_empty) => {}
            Device::Cpu => cpu::apply(self, is_reversed, &sources, &mut targets)?,
            Device::Cuda(gpu) => cuda::apply(gpu, self, is_reversed, &sources, &mut targets)?,
        }
        Ok(targets)
    }
}

fn with_dense_rows<'a>(name: Item, matrix: &'a Tensor, num_rows: usize) -> Result<MaybeCopied<'a>> {
    let sizes = matrix.sizes();
    ensure!(
        matches!(*sizes, [rows, _] if rows == num_rows),
        "{name} must be 2-D with {num_rows} rows, got shape {sizes:?}"
    );
    matrix.with_dense_rows()
}
