//! Each id modulo its column's modulus, both read as uint64.

use std::ptr;

use super::columns::{Column, Columns, ColumnsArgs};
use crate::check;
use crate::cuda::{Status, Stream};
use crate::divisor::Divisor;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Element, MaybeCopied, Op, Tensor, op};

pub const MODULO: Op =
    op!("fused_uint64_mod(Tensor[] values, Tensor mods) -> Tensor[]", modulo::<false>);
pub const MODULO_TRACED: Op =
    op!("_fused_uint64_mod(Tensor[] values, Tensor mods) -> Tensor[]", modulo::<true>);

/// `mods` may be on the host while the values are on a GPU: it then travels with the launch.
fn modulo<const TRACED: bool>(values: &[Tensor], mods: &Tensor) -> Result<Vec<Tensor>> {
    check::dtype("mods", mods, DType::INDICES)?;
    ensure!(
        mods.numel() == values.len(),
        "mods must have one entry for each of the {} values, got {}",
        values.len(),
        mods.numel()
    );
    let Some(columns) = Columns::new("values", values, DType::INDICES)? else {
        return Ok(Vec::new());
    };
    let mods = match mods.dtype() {
        DType::I64 => mods.contiguous()?,
        _ => MaybeCopied::Copy(mods.copy_as(DType::I64)?),
    };
    let host_mods = (mods.device() == Device::Cpu).then(|| mods.elements::<i64>());
    match host_mods {
        Some(mods) => (0..).zip(mods).try_for_each(|(index, &modulus)| {
            ensure!(modulus != 0, "mods[{index}] must not be zero");
            Ok(())
        })?,
        None => check::device("mods", &mods, columns.device)?,
    }

    let mut results = columns.allocate(values.iter().map(Tensor::sizes), TRACED)?;
    match (columns.device, columns.dtype) {
        (Device::Cpu, DType::I32) => on_cpu::<i32>(&columns, mods.elements(), &mut results),
        (Device::Cpu, _) => on_cpu::<i64>(&columns, mods.elements(), &mut results),
        (Device::Cuda(gpu), _) => {
            let device_mods = mods.as_ptr().cast::<i64>();
            let parameters_of = |column: usize| match host_mods {
                Some(mods) => Modulus { on_device: ptr::null(), from_host: mods[column] },
                None => Modulus { on_device: device_mods.wrapping_add(column), from_host: 0 },
            };
            // SAFETY: `mods` is contiguous int64 with an entry per column, on `gpu` or the host.
            unsafe { columns.launch(gpu, serrate_modulo, &mut results, parameters_of) }?;
        }
    }
    Ok(results)
}

fn on_cpu<T: Element + Into<i64>>(columns: &Columns, mods: &[i64], results: &mut [Tensor]) {
    columns.map(results, |column| {
        let divisor = Divisor::new(mods[column].cast_unsigned());
        move |id: T| divisor.remainder(id.into().cast_unsigned()).cast_signed()
    });
}

/// The twin of the struct in `csrc/features/modulo.cu`.
#[repr(C)]
struct Modulus {
    on_device: *const i64,
    from_host: i64,
}

const _: () = assert!(size_of::<Column<Modulus>>() == 48);

unsafe extern "C" {
    fn serrate_modulo(args: &ColumnsArgs<Modulus>, stream: Stream) -> Status;
}
