//! The two ops that combine each id with one integer of its column.
//!
//! Those integers may be on the host while the ids are on a GPU. They are then passed as kernel
//! parameters.

use super::columns::InputColumns;
use super::cuda::{self, ID_BITS};
use super::operands::IdOperands;
use crate::common::check::{self, Item};
use crate::common::divisor::Divisor;
use crate::error::{Result, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const MODULO: Op = op!("fused_uint64_mod(Tensor[] values, Tensor mods) -> Tensor[]", modulo);
pub const MODULO_TRACED: Op =
    op!("_fused_uint64_mod(Tensor[] values, Tensor mods) -> Tensor[]", modulo);
pub const MODULO_BY_LIST: Op =
    op!("_fused_uint64_mod__list(Tensor[] values, SymInt[] mods) -> Tensor[]", modulo_by_list);

/// Reads both the ids and the moduli as uint64.
fn modulo(values: &[Tensor], mods: &Tensor) -> Result<Vec<Tensor>> {
    modulo_by(values, IdOperands::of(&*check::int64s("mods", mods)?))
}

pub fn modulo_by_list(values: &[Tensor], mods: &[i64]) -> Result<Vec<Tensor>> {
    modulo_by(values, IdOperands::Host(mods))
}

fn modulo_by(values: &[Tensor], mods: IdOperands) -> Result<Vec<Tensor>> {
    mods.check("mods", "values", values)?;
    let Some(columns) = InputColumns::listed("values", values, DType::INDICES)? else {
        return Ok(Vec::new());
    };
    let mut results = columns.allocate(values.iter().map(Tensor::sizes), DType::I64)?;
    fill_remainders(&columns, mods, &mut results)?;
    Ok(results)
}

pub const PACKED_MODULO: Op =
    op!("_packed_uint64_mod(Tensor values, Tensor? offsets, Tensor mods) -> Tensor", packed_modulo);

fn packed_modulo(values: &Tensor, offsets: Option<&Tensor>, mods: &Tensor) -> Result<Tensor> {
    packed(values, offsets, ("mods", mods), fill_remainders)
}

fn fill_remainders(columns: &InputColumns, mods: IdOperands, results: &mut [Tensor]) -> Result<()> {
    if let Some(index) = mods.on_host().iter().position(|&modulus| modulus == 0) {
        return Err(invalid!("mods[{index}] must not be zero"));
    }
    match columns.device {
        Device::Cpu => columns.map(results, |column| {
            let divisor = Divisor::new(mods.on_host()[column.index].cast_unsigned());
            let id_at = column.integers();
            move |position| divisor.remainder(id_at(position).cast_unsigned()).cast_signed()
        }),
        Device::Cuda(gpu) => cuda::modulo(gpu, columns, mods, results),
    }
}

pub const ENCODE: Op = op!("ids_encode(Tensor[] ids, Tensor table_ids) -> Tensor", encode);
pub const ENCODE_TRACED: Op = op!("_ids_encode(Tensor[] ids, Tensor table_ids) -> Tensor", encode);
pub const ENCODE_BY_LIST: Op =
    op!("_ids_encode__list(Tensor[] ids, SymInt[] table_ids) -> Tensor", encode_by_list);

/// Concatenates all ids, and replaces the top 12 bits of each with its column's table id.
fn encode(ids: &[Tensor], table_ids: &Tensor) -> Result<Tensor> {
    encode_by(ids, IdOperands::of(&*check::int64s("table_ids", table_ids)?))
}

pub fn encode_by_list(ids: &[Tensor], table_ids: &[i64]) -> Result<Tensor> {
    encode_by(ids, IdOperands::Host(table_ids))
}

fn encode_by(ids: &[Tensor], table_ids: IdOperands) -> Result<Tensor> {
    table_ids.check("table_ids", "ids", ids)?;
    let Some(columns) = InputColumns::listed("ids", ids, DType::INDICES)? else {
        return Tensor::empty(&[0], DType::I64, table_ids.device());
    };
    let total = columns.sizes().fold(0_usize, |total, &size| total.saturating_add(size));
    columns.with_output(&[total], DType::I64, |codes| fill_codes(&columns, table_ids, codes))
}

pub const PACKED_ENCODE: Op = op!(
    "_packed_ids_encode(Tensor values, Tensor? offsets, Tensor table_ids) -> Tensor",
    packed_encode,
);

fn packed_encode(values: &Tensor, offsets: Option<&Tensor>, table_ids: &Tensor) -> Result<Tensor> {
    packed(values, offsets, ("table_ids", table_ids), fill_codes)
}

/// Writes all columns into the single tensor in `codes`.
fn fill_codes(columns: &InputColumns, table_ids: IdOperands, codes: &mut [Tensor]) -> Result<()> {
    // A larger table id would lose its top bits, and share its codes with another table.
    for (index, &table_id) in table_ids.on_host().iter().enumerate() {
        check::below(Item("table_ids", index), table_id, 1 << (i64::BITS - ID_BITS))?;
    }
    match columns.device {
        Device::Cpu => columns.map(codes, |column| {
            let (top, id_at) = (table_ids.on_host()[column.index] << ID_BITS, column.integers());
            move |position| top | id_at(position) & ((1 << ID_BITS) - 1)
        }),
        Device::Cuda(gpu) => cuda::encode(gpu, columns, table_ids, &mut codes[0]),
    }
}

fn packed(
    values: &Tensor,
    offsets: Option<&Tensor>,
    (name, operands): (&str, &Tensor),
    fill: fn(&InputColumns, IdOperands, &mut [Tensor]) -> Result<()>,
) -> Result<Tensor> {
    check::device(name, operands, values.device())?;
    let operands = check::int64s(name, operands)?;
    let columns = InputColumns::packed(values, offsets, operands.numel(), DType::INDICES)?;
    let operands = IdOperands::of(&operands);
    columns.with_output(values.sizes(), DType::I64, |results| fill(&columns, operands, results))
}
