//! Measures a selection, and adds up each row's copies by following a linked list for its segment.

use std::iter::successors;

use super::{Measured, Selection};
use crate::common::by_position::fill_by_position;
use crate::common::check::{self, Item};
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::common::offsets::SegmentPosition;
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

pub fn measure(lengths: &[i64], indices: &[i64], measured: &mut Measured) -> Result<()> {
    measured.source_counts.elements_mut().copy_from_slice(lengths);
    let counts = measured.output_counts.elements_mut::<i64>();
    let picks = counts.iter_mut().zip(measured.segments.elements_mut()).zip(indices);
    for (position, ((count, segment), &index)) in picks.enumerate() {
        let index = check::below(Item("indices", position), index, lengths.len())?;
        (*segment, *count) = (index as i32, lengths[index]);
    }
    let selected_lengths = &mut measured.selected_lengths;
    i64::narrow(counts, selected_lengths.dtype(), selected_lengths.bytes_mut());
    Ok(())
}

pub fn index_add(grad: &Tensor, selection: Selection, sums: &mut Tensor) -> Result<()> {
    let segments: &[i32] = selection.segments.elements();
    let mut first = Tensor::empty(selection.source_offsets.sizes(), DType::I64, Device::Cpu)?;
    let mut next = Tensor::empty(&[segments.len()], DType::I64, Device::Cpu)?;
    let (first, next) = (first.elements_mut(), next.elements_mut());
    first.fill(-1);
    for (selected, &segment) in segments.iter().enumerate().rev() {
        next[selected] = std::mem::replace(&mut first[segment as usize], selected as i64);
    }

    let copies = Copies { grad: &*grad.contiguous()?, first, next, selection };
    with_wide!(grad.dtype(), add_copies(&copies, sums));
    Ok(())
}

struct Copies<'a> {
    /// It is contiguous, so that a run of rows is one slice.
    grad: &'a Tensor,
    /// A linked list for each segment, of the selections that name it. It ends with -1.
    first: &'a [i64],
    next: &'a [i64],
    selection: Selection<'a>,
}

impl Copies<'_> {
    /// Yields, for each copy of the row that was `found`, the bytes of `grad` from there on.
    fn of(&self, found: &SegmentPosition) -> impl Iterator<Item = &[u8]> + Clone {
        let output_offsets: &[i64] = self.selection.output_offsets.elements();
        let (bytes, row_bytes) =
            (self.grad.bytes(), self.grad.sizes()[1] * self.grad.dtype().size());
        let link = |selected: i64| usize::try_from(selected).ok();
        let first = found.segment.and_then(|segment| link(self.first[segment]));
        let position = found.position.unwrap_or(0);
        successors(first, move |&selected| link(self.next[selected])).filter_map(move |selected| {
            let row = (output_offsets[selected] as usize).checked_add(position)?;
            bytes.get(row.checked_mul(row_bytes)?..)
        })
    }
}

fn add_copies<W: Wide>(copies: &Copies, output: &mut Tensor) {
    let dtype = output.dtype();
    let fill =
        |[sums, buffer]: &mut [[W; BLOCK_LEN]; 2], found: SegmentPosition, run: &mut [u8]| {
            let copies = copies.of(&found);
            for (elements, block) in blocks(run, dtype) {
                let sums = &mut sums[..elements.len()];
                sums.fill(W::zeroed());
                for copy in copies.clone() {
                    // `grad` ends early if the caller asked for fewer rows than were selected.
                    let [start, end] =
                        [elements.start, elements.end].map(|at| copy.len().min(at * dtype.size()));
                    W::add_to(sums, dtype, &copy[start..end], buffer);
                }
                W::narrow(sums, dtype, block);
            }
        };
    let source_offsets = copies.selection.source_offsets.elements();
    fill_by_position(output, source_offsets, || [[W::zeroed(); BLOCK_LEN]; 2], fill);
}
