//! Columns of strings: int8 bytes, and offsets that say where each string begins and ends.

use super::columns::{Columns, Cut};
use super::cpu::Column;
use crate::common::check::{self, Item};
use crate::common::layout::Dim;
use crate::common::offsets::clamped;
use crate::error::{Result, ensure};
use crate::torch::{DType, MaybeCopied, Tensor};

/// Upstream takes the narrow ones too, which are widened here.
const OFFSET_DTYPES: &[DType] = &[DType::I64, DType::I32, DType::I16, DType::I8, DType::U8];

/// The twins of the structs in `csrc/features/strings.cuh`.
#[repr(C)]
pub struct Text {
    pub bytes: *const u8,
    pub size: usize,
}

#[repr(C)]
pub struct Strings {
    text: Text,
    has_int64_offsets: bool,
}

const _: () = assert!(size_of::<Strings>() == 24);

pub struct StringColumns<'a> {
    /// An item is a string's first offset, and the next one always follows.
    pub columns: Columns<'a>,
    /// For each input.
    texts: Vec<MaybeCopied<'a>>,
}

impl<'a> StringColumns<'a> {
    /// `None` for an empty list.
    pub fn listed(name: &str, texts: &'a [Tensor], offsets: &'a [Tensor]) -> Result<Option<Self>> {
        check::same_length((name, texts.len()), ("offsets", offsets.len()))?;
        let Some(first) = texts.first() else { return Ok(None) };
        check::dtype(Item(name, 0), first, &[DType::I8])?;
        check::all_like(name, texts, first)?;
        let mut contiguous = Vec::with_capacity(texts.len());
        let mut inputs = Vec::with_capacity(texts.len());
        for (index, (text, offsets)) in texts.iter().zip(offsets).enumerate() {
            contiguous.push(text.contiguous()?);
            inputs.push(starts(Item("offsets", index), offsets, text)?);
        }
        Ok(Some(Self { columns: Columns::new(inputs, None), texts: contiguous }))
    }

    /// Without `column_offsets`, all columns have equally many strings.
    pub fn packed(
        text: &'a Tensor,
        offsets: &'a Tensor,
        column_offsets: Option<&'a Tensor>,
        num_columns: usize,
    ) -> Result<Self> {
        check::dtype("bytes", text, &[DType::I8])?;
        let (offsets, mut dim) = starts("offsets", offsets, text)?;
        let cut = match column_offsets {
            Some(cuts) => Cut::at("column_offsets", cuts, num_columns, text.device())?,
            None => {
                ensure!(
                    dim.size.is_multiple_of(num_columns),
                    "without column_offsets, the number of strings must be a multiple of \
                     {num_columns}, got {}",
                    dim.size
                );
                dim.size /= num_columns.max(1);
                Cut::Evenly(dim.size * dim.stride)
            }
        };
        let columns = Columns::cut((offsets, dim), num_columns, cut)?;
        Ok(Self { columns, texts: vec![text.contiguous()?] })
    }

    /// The function from a position in the column to its string.
    pub fn on_host<'c>(
        &'c self,
        column: Column<'c>,
    ) -> impl Fn(usize) -> &'c [u8] + Sync + use<'c> {
        let input = if self.columns.packing.is_some() { 0 } else { column.index };
        let (text, offset_at) = (self.texts[input].bytes(), column.integers());
        move |position| &text[clamped(offset_at(position), offset_at(position + 1), text.len())]
    }

    pub fn on_gpu(&self, input: usize) -> Strings {
        Strings {
            text: Text { bytes: self.texts[input].as_ptr(), size: self.texts[input].numel() },
            has_int64_offsets: self.columns.inputs[input].0.dtype() == DType::I64,
        }
    }
}

/// The offsets as int32 or int64, and all but the last of them.
fn starts<'a>(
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
