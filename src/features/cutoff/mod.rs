//! Cuts off many ragged columns at once, as `csrc/features/cutoff.cu` describes.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, Op, Tensor, op};

struct Column<'a> {
    values: &'a Tensor,
    offsets: &'a Tensor,
    /// A column of two levels groups its rows into sequences.
    outer: Option<&'a Tensor>,
    limit: usize,
    drops_left: bool,
    pads_left: bool,
}

/// The results that are known in size before the values are.
struct Lists {
    offsets: Tensor,
    level: Level,
}

enum Level {
    One { num_dropped: Tensor, num_padded: Tensor },
    Two { outer: Tensor },
}

pub const ONE_LEVEL: Op = op!(
    "_fused_ragged_cutoff_2D(Tensor[] values, Tensor[] offsets, Tensor keep_lengths, \
     Tensor drop_sides, Tensor pad_sides) -> Tensor[]",
    one_level,
);

/// Returns every column's values, then their offsets, their dropped and their missing counts.
pub fn one_level(
    values: &[Tensor],
    offsets: &[Tensor],
    limits: &Tensor,
    drop_sides: &Tensor,
    pad_sides: &Tensor,
) -> Result<Vec<Tensor>> {
    cut(&columns_of(values, None, ("offsets", offsets), [limits, drop_sides, pad_sides])?)
}

pub const TWO_LEVELS: Op = op!(
    "_fused_ragged_cutoff_3D(Tensor[] values, Tensor[] outer, Tensor[] inner, \
     Tensor keep_lengths, Tensor drop_sides, Tensor pad_sides) -> Tensor[]",
    two_levels,
);

/// Returns every column's values, then their outer and their inner offsets.
pub fn two_levels(
    values: &[Tensor],
    outer: &[Tensor],
    inner: &[Tensor],
    limits: &Tensor,
    drop_sides: &Tensor,
    pad_sides: &Tensor,
) -> Result<Vec<Tensor>> {
    check::same_length(("values", values.len()), ("outer", outer.len()))?;
    cut(&columns_of(values, Some(outer), ("inner", inner), [limits, drop_sides, pad_sides])?)
}

fn columns_of<'a>(
    values: &'a [Tensor],
    outer: Option<&'a [Tensor]>,
    (name, offsets): (&str, &'a [Tensor]),
    [limits, drop_sides, pad_sides]: [&Tensor; 3],
) -> Result<Vec<Column<'a>>> {
    ensure!(!values.is_empty(), "values must have at least one column, got none");
    check::same_length(("values", values.len()), (name, offsets.len()))?;
    check::all_like("values", values, &values[0])?;
    let device = values[0].device();
    // The op waits for the GPU in any case, so the settings are read where they can be checked.
    let on_host = |name, settings: &Tensor, dtypes| {
        check::dtype(name, settings, dtypes)?;
        check::count(name, settings.numel(), values.len(), "one for each column")?;
        if settings.device() != Device::Cpu {
            check::device(name, settings, device)?;
        }
        settings.to_host()
    };
    let limits = on_host("keep_lengths", limits, DType::INDICES)?;
    let drop_sides = on_host("drop_sides", drop_sides, &[DType::Bool])?;
    let pad_sides = on_host("pad_sides", pad_sides, &[DType::Bool])?;
    let limits = limits.indices()?;

    let check_level = |name: Item, offsets: &Tensor, items| {
        check::indices(name, offsets, device)?;
        ensure!(!offsets.is_empty(), "{name} must have at least one entry, got none");
        check::offsets(name, offsets, Some(items))
    };
    list::try_collect(values.iter().zip(offsets).enumerate().map(|(index, (values, offsets))| {
        check::rank(Item("values", index), values, 1)?;
        check_level(Item(name, index), offsets, (values.numel(), "values"))?;
        let outer = outer.map(|outer| &outer[index]);
        if let Some(outer) = outer {
            check_level(Item("outer", index), outer, (offsets.numel() - 1, "inner rows"))?;
        }
        Ok(Column {
            values,
            offsets,
            outer,
            limit: check::size(Item("keep_lengths", index), limits[index])?,
            drops_left: drop_sides.bytes()[index] != 0,
            pads_left: pad_sides.bytes()[index] != 0,
        })
    }))
}

impl Column<'_> {
    fn allocate(&self) -> Result<Lists> {
        let like = |model: &Tensor, len| Tensor::empty(&[len], model.dtype(), model.device());
        let top = self.outer.unwrap_or(self.offsets);
        let (count, limit) = (top.numel() - 1, self.limit);
        let largest = if self.outer.is_some() { count.saturating_mul(limit) } else { limit };
        ensure!(
            largest < if top.dtype() == DType::I32 { 1 << 31 } else { 1 << 63 },
            "keep_lengths of {limit} make a count of {largest}, which {} offsets cannot hold",
            top.dtype()
        );
        Ok(match self.outer {
            None => Lists {
                offsets: like(top, count + 1)?,
                level: Level::One { num_dropped: like(top, count)?, num_padded: like(top, count)? },
            },
            Some(outer) => Lists {
                offsets: like(self.offsets, largest + 1)?,
                level: Level::Two { outer: like(outer, count + 1)? },
            },
        })
    }

    fn allocate_values(&self, count: i64) -> Result<Tensor> {
        // Only overlapping rows, which a GPU does not look for, can keep more than there is.
        let most = self.values.numel();
        ensure!(
            (0..=most as i64).contains(&count),
            "offsets must not decrease, but their rows have {count} of the {most} values"
        );
        Tensor::empty(&[count as usize], self.values.dtype(), self.values.device())
    }
}

fn cut(columns: &[Column]) -> Result<Vec<Tensor>> {
    let mut lists = list::try_collect(columns.iter().map(Column::allocate))?;
    let mut results = match columns[0].values.device() {
        Device::Cpu => list::try_collect(
            columns.iter().zip(&mut lists).map(|(of, lists)| cpu::cut(of, lists)),
        )?,
        Device::Cuda(gpu) => cuda::cut(gpu, columns, &mut lists)?,
    };
    let mut groups = [(); 3].map(|()| Vec::with_capacity(columns.len()));
    for Lists { offsets, level } in lists {
        let ordered = match level {
            Level::One { num_dropped, num_padded } => vec![offsets, num_dropped, num_padded],
            Level::Two { outer } => vec![outer, offsets],
        };
        groups.iter_mut().zip(ordered).for_each(|(group, list)| group.push(list));
    }
    results.extend(groups.into_iter().flatten());
    Ok(results)
}
