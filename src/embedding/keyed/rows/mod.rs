//! Turns a batch's raw ids into rows, as `csrc/embedding/keyed/rows.cu` describes.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::tables::{Checked, KeyedArgs};
use crate::common::check;
use crate::embedding::batch::{Bags, IdRules};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

pub const ROWS: Op = op!(
    "_keyed_table__rows(..tables, Tensor indices, Tensor offsets, Tensor id_rules, \
     Tensor? are_unsound, Tensor? step) -> Tensor",
    rows,
);

struct Search<'a> {
    tables: Vec<Checked<'a>>,
    bags: Bags<'a>,
    rules: IdRules<'a>,
    are_unsound: Option<MaybeCopied<'a>>,
    step: Option<&'a Tensor>,
    /// Whether any table takes new ids.
    admits: bool,
}

/// An id without a row becomes -1, and those of other tables stay. With a `step`, ids are stamped.
pub fn rows(
    tables: KeyedArgs,
    ids: &Tensor,
    offsets: &Tensor,
    id_rules: &Tensor,
    are_unsound: Option<&Tensor>,
    step: Option<&Tensor>,
) -> Result<Tensor> {
    let device = ids.device();
    check::rank("id_rules", id_rules, 2)?;
    let num_features = check::below("the number of features", id_rules.shape()[0], 1 << 31)?;
    ensure!(num_features > 0, "id_rules must have at least one feature, got none");
    let bags = Bags::new(ids, offsets, num_features, device)?;
    check::countable("indices", ids)?;
    if let Some(flags) = are_unsound {
        check::device("are_unsound", flags, device)?;
        check::dtype("are_unsound", flags, &[DType::Bool])?;
        check::sizes("are_unsound", flags, &[num_features])?;
    }
    step.map(|step| check::counter("step", step, device)).transpose()?;
    let tables = tables.checked(device)?;
    let admits = tables.iter().any(|table| table.raw.min_count > 0);
    ensure!(step.is_some() || !admits, "step must be given if a table admits ids");

    let rules = IdRules::new(Some(id_rules), num_features, device)?;
    let are_unsound = are_unsound.map(Tensor::contiguous).transpose()?;
    let search = Search { tables, bags, rules, are_unsound, step, admits };
    let mut rows = Tensor::empty(ids.sizes(), ids.dtype(), device)?;
    match device {
        _ if ids.is_empty() => {}
        Device::Cpu => cpu::rows(&search, &mut rows)?,
        Device::Cuda(gpu) => cuda::rows(gpu, &search, &mut rows)?,
    }
    Ok(rows)
}
