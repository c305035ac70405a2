//! The two ops that combine each id with one integer of its column.
//!
//! Those integers may be on the host while the ids are on a GPU. They then travel with the launch.

use std::ptr;

use super::columns::Columns;
use super::cuda::ColumnsArgs;
use crate::common::check::{self, Item};
use crate::common::divisor::Divisor;
use crate::cuda::{Status, Stream};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

/// The others hold the table id.
const ID_BITS: u32 = 52;

/// The twin of the struct in `csrc/features/ids.cu`.
#[repr(C)]
struct Operand {
    on_device: *const i64,
    from_host: i64,
}

const _: () = assert!(size_of::<Operand>() == 16);

unsafe extern "C" {
    fn serrate_modulo(args: &ColumnsArgs<Operand>, stream: Stream) -> Status;
    fn serrate_encode(args: &ColumnsArgs<Operand>, stream: Stream) -> Status;
}

pub const MODULO: Op = op!("fused_uint64_mod(Tensor[] values, Tensor mods) -> Tensor[]", modulo);
pub const MODULO_TRACED: Op =
    op!("_fused_uint64_mod(Tensor[] values, Tensor mods) -> Tensor[]", modulo);
pub const MODULO_BY_LIST: Op =
    op!("_fused_uint64_mod__list(Tensor[] values, SymInt[] mods) -> Tensor[]", modulo_by_list,);

/// Both sides are read as uint64.
fn modulo(values: &[Tensor], mods: &Tensor) -> Result<Vec<Tensor>> {
    modulo_by(values, Operands::of(&*check::int64s("mods", mods)?))
}

pub fn modulo_by_list(values: &[Tensor], mods: &[i64]) -> Result<Vec<Tensor>> {
    modulo_by(values, Operands::Host(mods))
}

fn modulo_by(values: &[Tensor], mods: Operands) -> Result<Vec<Tensor>> {
    mods.check("mods", "values", values)?;
    let Some(columns) = Columns::listed("values", values, DType::INDICES)? else {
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

fn fill_remainders(columns: &Columns, mods: Operands, results: &mut [Tensor]) -> Result<()> {
    if let Some(index) = mods.on_host().iter().position(|&modulus| modulus == 0) {
        return Err(invalid!("mods[{index}] must not be zero"));
    }
    match columns.device {
        Device::Cpu => columns.map(results, |column| {
            let divisor = Divisor::new(mods.on_host()[column.index].cast_unsigned());
            let id_at = column.integers();
            move |position| divisor.remainder(id_at(position).cast_unsigned()).cast_signed()
        }),
        // SAFETY: there is a modulus for each column, on the host or on `gpu`.
        Device::Cuda(gpu) => unsafe {
            columns.launch(gpu, serrate_modulo, results, |input| mods.at(input))
        },
    }
}

pub const ENCODE: Op = op!("ids_encode(Tensor[] ids, Tensor table_ids) -> Tensor", encode);
pub const ENCODE_TRACED: Op = op!("_ids_encode(Tensor[] ids, Tensor table_ids) -> Tensor", encode);
pub const ENCODE_BY_LIST: Op =
    op!("_ids_encode__list(Tensor[] ids, SymInt[] table_ids) -> Tensor", encode_by_list);

/// All ids in one 1-D tensor, each with its table id in place of its top 12 bits.
fn encode(ids: &[Tensor], table_ids: &Tensor) -> Result<Tensor> {
    encode_by(ids, Operands::of(&*check::int64s("table_ids", table_ids)?))
}

pub fn encode_by_list(ids: &[Tensor], table_ids: &[i64]) -> Result<Tensor> {
    encode_by(ids, Operands::Host(table_ids))
}

fn encode_by(ids: &[Tensor], table_ids: Operands) -> Result<Tensor> {
    table_ids.check("table_ids", "ids", ids)?;
    let Some(columns) = Columns::listed("ids", ids, DType::INDICES)? else {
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

/// `codes` is one tensor.
fn fill_codes(columns: &Columns, table_ids: Operands, codes: &mut [Tensor]) -> Result<()> {
    // A larger table id would lose its top bits, and share its codes with another table.
    for (index, &table_id) in table_ids.on_host().iter().enumerate() {
        check::below(Item("table_ids", index), table_id, 1 << (i64::BITS - ID_BITS))?;
    }
    let Device::Cuda(gpu) = columns.device else {
        return columns.map(codes, |column| {
            let (top, id_at) = (table_ids.on_host()[column.index] << ID_BITS, column.integers());
            move |position| top | id_at(position) & ((1 << ID_BITS) - 1)
        });
    };
    let mut next = codes[0].as_mut_ptr();
    let targets = columns.sizes().enumerate().map(|(input, size)| {
        let output = next;
        next = next.wrapping_add(size * size_of::<i64>());
        (output, table_ids.at(input))
    });
    // SAFETY: `codes` has room for all columns, and each has a table id on the host or on `gpu`.
    unsafe { columns.launch_into(gpu, serrate_encode, targets) }
}

fn packed(
    values: &Tensor,
    offsets: Option<&Tensor>,
    (name, operands): (&str, &Tensor),
    fill: fn(&Columns, Operands, &mut [Tensor]) -> Result<()>,
) -> Result<Tensor> {
    check::device(name, operands, values.device())?;
    let operands = check::int64s(name, operands)?;
    let columns = Columns::packed(values, offsets, operands.numel(), DType::INDICES)?;
    let operands = Operands::of(&operands);
    columns.with_output(values.sizes(), DType::I64, |results| fill(&columns, operands, results))
}

/// One for each column.
#[derive(Clone, Copy)]
enum Operands<'a> {
    Host(&'a [i64]),
    Gpu(&'a Tensor),
}

impl<'a> Operands<'a> {
    /// Of a contiguous int64 tensor.
    fn of(tensor: &'a Tensor) -> Self {
        match tensor.device() {
            Device::Cpu => Self::Host(tensor.elements()),
            Device::Cuda(_) => Self::Gpu(tensor),
        }
    }

    fn check(self, name: &str, columns_name: &str, columns: &[Tensor]) -> Result<()> {
        let count = match self {
            Self::Host(operands) => operands.len(),
            Self::Gpu(operands) => operands.numel(),
        };
        ensure!(
            count == columns.len(),
            "{name} must have one entry for each of the {} {columns_name}, got {count}",
            columns.len()
        );
        match (self, columns.first()) {
            (Self::Gpu(operands), Some(first)) => check::device(name, operands, first.device()),
            _ => Ok(()),
        }
    }

    fn device(self) -> Device {
        match self {
            Self::Host(_) => Device::Cpu,
            Self::Gpu(operands) => operands.device(),
        }
    }

    /// None, if they are on a GPU.
    fn on_host(self) -> &'a [i64] {
        match self {
            Self::Host(operands) => operands,
            Self::Gpu(_) => &[],
        }
    }

    fn at(self, index: usize) -> Operand {
        match self {
            Self::Host(operands) => Operand { on_device: ptr::null(), from_host: operands[index] },
            Self::Gpu(operands) => Operand {
                on_device: operands.as_ptr().cast::<i64>().wrapping_add(index),
                from_host: 0,
            },
        }
    }
}
