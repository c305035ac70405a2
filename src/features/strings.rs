//! Columns of strings: int8 or uint8 bytes, and offsets that say where each string begins and ends.

use super::columns::{ColumnStarts, InputColumns};
use super::cpu::HostColumn;
use crate::common::check::{self, Item};
use crate::common::offsets::clamped;
use crate::error::{Result, ensure};
use crate::torch::{DType, Dim, MaybeCopied, Tensor};

pub const BYTES: &[DType] = &[DType::I8, DType::U8];
/// Upstream also accepts offsets of 8 and 16 bits, which we convert to int32.
const OFFSET_DTYPES: &[DType] = &[DType::I64, DType::I32, DType::I16, DType::I8, DType::U8];

pub struct StringColumns<'a> {
    /// Each item of these columns is a string's start offset, and the next offset is its end.
    pub columns: InputColumns<'a>,
    /// The contiguous bytes of each input.
    pub texts: Vec<MaybeCopied<'a>>,
}

impl<'a> StringColumns<'a> {
    /// Returns `None` for an empty list.
    pub fn listed(name: &str, texts: &'a [Tensor], offsets: &'a [Tensor]) -> Result<Option<Self>> {
        check::same_length((name, texts.len()), ("offsets", offsets.len()))?;
        let Some(first) = texts.first() else { return Ok(None) };
        let mut contiguous = Vec::with_capacity(texts.len());
        let mut inputs = Vec::with_capacity(texts.len());
        for (index, (text, offsets)) in texts.iter().zip(offsets).enumerate() {
            check::device(Item(name, index), text, first.device())?;
            check::dtype(Item(name, index), text, BYTES)?;
            contiguous.push(text.contiguous()?);
            inputs.push(checked_offsets(Item("offsets", index), offsets, text)?);
        }
        Ok(Some(Self { columns: InputColumns::new(inputs, None), texts: contiguous }))
    }

    /// Without `column_offsets`, all columns have equally many strings.
    pub fn packed(
        text: &'a Tensor,
        offsets: &'a Tensor,
        column_offsets: Option<&'a Tensor>,
        num_columns: usize,
    ) -> Result<Self> {
        check::dtype("bytes", text, BYTES)?;
        let (offsets, mut dim) = checked_offsets("offsets", offsets, text)?;
        let starts = match column_offsets {
            Some(offsets) => {
                ColumnStarts::from_offsets("column_offsets", offsets, num_columns, text.device())?
            }
            None => {
                ensure!(
                    dim.size.is_multiple_of(num_columns),
                    "without column_offsets, the number of strings must be a multiple of \
                     {num_columns}, got {}",
                    dim.size
                );
                dim.size /= num_columns.max(1);
                ColumnStarts::Strided(dim.size * dim.stride)
            }
        };
        let columns = InputColumns::split((offsets, dim), num_columns, starts)?;
        Ok(Self { columns, texts: vec![text.contiguous()?] })
    }

    /// Returns a function from a position in the column to its string.
    pub fn on_host<'c>(
        &'c self,
        column: HostColumn<'c>,
    ) -> impl Fn(usize) -> &'c [u8] + Sync + use<'c> {
        let input = if self.columns.packing.is_some() { 0 } else { column.index };
        let (text, offset_at) = (self.texts[input].bytes(), column.integers());
        move |position| &text[clamped(offset_at(position), offset_at(position + 1), text.len())]
    }
}

/// Returns the offsets as int32 or int64, and the `Dim` that covers all but the last of them.
fn checked_offsets<'a>(
    name: impl std::fmt::Display,
    offsets: &'a Tensor,
    text: &Tensor,
) -> Result<(MaybeCopied<'a>, Dim)> {
    check::device(&name, offsets, text.device())?;
    check::dtype(&name, offsets, OFFSET_DTYPES)?;
    let sizes = offsets.sizes();
    ensure!(
        matches!(sizes, [len] if *len > 0),
        "{name} must be 1-D and not empty, got shape {sizes:?}"
    );
    let offsets = match DType::INDICES.contains(&offsets.dtype()) {
        true => MaybeCopied::Original(offsets),
        false => MaybeCopied::Copy(offsets.copy_as(DType::I32)?),
    };
    check::offsets(&name, &offsets, Some((text.numel(), "bytes")))?;
    let dim = Dim { size: sizes[0] - 1, stride: offsets.strides()[0] };
    Ok((offsets, dim))
}
