//! RecIS's conversions, which fit the size of their result to the data. They wait for a GPU.

#[allow(unsafe_code)]
mod cuda;

use std::{iter, slice};

use self::cuda::PaddingBits;
use super::gather::{Gather, Padding, child_counts};
use super::shape;
use crate::common::{check, scan};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op, parallel};

pub const TO_DENSE: Op = op!(
    "_ragged_to_dense(Tensor values, Tensor[] offsets, float padding, int? exact_padding) \
     -> Tensor",
    to_dense,
);

/// An integer padding comes as `exact`, because a double would lose the low bits of an id.
pub fn to_dense(
    values: &Tensor,
    offsets: &[Tensor],
    padding: f64,
    exact: Option<i64>,
) -> Result<Tensor> {
    ensure!(values.rank() == 1, "values must dim == 1, got shape {:?}", values.sizes());
    let batch_size = shape::levels("offsets", offsets, values.device())?;
    shape::contents("offsets", offsets, Some(values))?;
    let padding = match exact {
        Some(exact) => Padding::integer(exact, values.dtype())?,
        None => Padding::new(padding, values.dtype())?,
    };
    let longest = match values.device() {
        Device::Cpu => offsets.iter().map(longest_on_cpu).collect::<Result<_>>()?,
        Device::Cuda(gpu) => cuda::longest(gpu, offsets, child_counts(offsets, values.numel()))?,
    };
    let sizes: Vec<_> = iter::once(batch_size).chain(longest).collect();
    Gather::pad(values, offsets, &sizes, padding).copy()
}

fn longest_on_cpu(offsets: &Tensor) -> Result<usize> {
    Ok(offsets.indices()?.windows(2).map(|ends| (ends[1] - ends[0]) as usize).max().unwrap_or(0))
}

pub const TO_RAGGED: Op =
    op!("_dense_to_ragged(Tensor data, Tensor invalid_value) -> (Tensor, Tensor)", to_ragged);

/// Drops the padding at the end of each row, and returns the values and their offsets.
pub fn to_ragged(dense: &Tensor, padding: &Tensor) -> Result<(Tensor, Tensor)> {
    let &[num_rows, width] = dense.sizes() else {
        return Err(invalid!("Input must be a 2D tensor, got shape {:?}", dense.sizes()));
    };
    check::dtype("invalid_value", padding, &[dense.dtype()])?;
    check::count("invalid_value", padding.numel(), 1, "the padding")?;
    if padding.device() != Device::Cpu {
        check::device("invalid_value", padding, dense.device())?;
    }
    let padding = PaddingBits::of(&padding.to_host()?)?;
    let dtype = if i32::try_from(dense.numel()).is_ok() { DType::I32 } else { DType::I64 };
    let mut lengths = Tensor::empty(&[num_rows], dtype, dense.device())?;
    match dense.device() {
        _ if num_rows == 0 => {}
        Device::Cpu => {
            let (dense, size) = (dense.contiguous()?, dense.dtype().size());
            parallel::fill_indices(&mut lengths, width * size, |row| {
                let mut row = dense.bytes()[row * width * size..][..width * size].chunks(size);
                row.rposition(|element| !padding.matches(element)).map_or(0, |last| last as i64 + 1)
            });
        }
        Device::Cuda(gpu) => cuda::trim(gpu, dense, padding, &mut lengths)?,
    }
    let offsets = scan::offsets(&lengths)?;
    let (count, rows) = (offsets.last_index()? as usize, dense.expanded(&[num_rows, width, 1])?);
    let values = Gather::take(&rows, slice::from_ref(&offsets), &[count]).copy()?;
    Ok((values, offsets))
}

impl PaddingBits {
    /// Takes one element on the CPU. As a padding, NaN matches every NaN.
    fn of(padding: &Tensor) -> Result<Self> {
        let infinity: u64 = match padding.dtype() {
            DType::F64 => f64::INFINITY.to_bits(),
            DType::F32 => f32::INFINITY.to_bits().into(),
            DType::F16 => half::f16::INFINITY.to_bits().into(),
            DType::BF16 => half::bf16::INFINITY.to_bits().into(),
            _ => {
                use DType::{Bool, I8, I16, I32, I64, U8, U16, U32, U64};
                let integers = [Bool, I8, I16, I32, I64, U8, U16, U32, U64];
                check::dtype("data", padding, &[DType::FLOATS, &integers].concat())?;
                return Ok(Self::exactly(bits_of(padding.bytes())));
            }
        };
        let (bits, mask) =
            (bits_of(padding.bytes()), u64::MAX >> (65 - 8 * padding.dtype().size()));
        Ok(match bits & mask {
            0 => Self { mask, lowest: 0, highest: 0 },
            size if size > infinity => Self { mask, lowest: infinity + 1, highest: mask },
            _ => Self::exactly(bits),
        })
    }

    fn exactly(bits: u64) -> Self {
        Self { mask: u64::MAX, lowest: bits, highest: bits }
    }

    fn matches(&self, element: &[u8]) -> bool {
        (self.lowest..=self.highest).contains(&(bits_of(element) & self.mask))
    }
}

fn bits_of(element: &[u8]) -> u64 {
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}
