//! Shares out columns of any sizes among the CPU's threads.

use super::columns::{Columns, Cut, Packing};
use crate::common::layout::Dim;
use crate::common::list;
use crate::error::{Result, ensure};
use crate::torch::{DType, Element, Tensor, parallel};

/// Roughly what an item reads and writes.
pub const ITEM_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub index: usize,
    pub size: usize,
    input: &'a Tensor,
    start: usize,
    stride: usize,
}

impl<'a> Column<'a> {
    pub fn values<T: Element>(self) -> impl Fn(usize) -> T + Copy + Sync + use<'a, T> {
        let (elements, Self { start, stride, .. }) = (self.input.elements::<T>(), self);
        move |position| elements[start + position * stride]
    }

    /// Of int32 or int64.
    pub fn integers(self) -> impl Fn(usize) -> i64 + Copy + Sync + use<'a> {
        let Self { input, start, stride, .. } = self;
        let (wide, narrow): (&[i64], &[i32]) = match input.dtype() {
            DType::I64 => (input.elements(), &[]),
            _ => (&[], input.elements()),
        };
        move |position| match start + position * stride {
            index if narrow.is_empty() => wide[index],
            index => narrow[index].into(),
        }
    }
}

impl Columns<'_> {
    pub fn on_host(&self) -> Result<Vec<Column<'_>>> {
        let Some(Packing { num_columns, cut }) = self.packing else {
            let column = |index| {
                let (input, Dim { size, stride }) = &self.inputs[index];
                Column { index, size: *size, input, start: 0, stride: *stride }
            };
            return Ok((0..self.inputs.len()).map(column).collect());
        };
        let (ref input, Dim { size, stride }) = self.inputs[0];
        let column = |index, start, size| Column { index, size, input, start, stride };
        let columns = 0..num_columns;
        match cut {
            Cut::Evenly(step) => list::of(columns.map(|index| column(index, index * step, size))),
            Cut::At(offsets) => {
                let starts = column_starts(&offsets.indices()?, size)?;
                let size_of = |index: usize| starts[index + 1] - starts[index];
                list::of(columns.map(|index| column(index, starts[index] * stride, size_of(index))))
            }
        }
    }

    /// Fills the outputs. `results_of` makes the function from a position in a column to its result.
    pub fn map<'c, Out: Element, F: Fn(usize) -> Out + Sync>(
        &'c self,
        outputs: &mut [Tensor],
        results_of: impl Fn(Column<'c>) -> F,
    ) -> Result<()> {
        fill(outputs, self.on_host()?.into_iter().map(|column| (column.size, results_of(column))))
    }
}

/// As on a GPU, items outside the offsets belong to the first or the last column.
fn column_starts(offsets: &[i64], num_items: usize) -> Result<Vec<usize>> {
    let mut starts = list::with_capacity(offsets.len())?;
    let mut previous = 0;
    for (index, &offset) in offsets.iter().enumerate() {
        ensure!(
            (previous..=num_items as i64).contains(&offset),
            "the columns' offsets must rise within 0 to {num_items}, got {offset} at index {index}"
        );
        starts.push(offset as usize);
        previous = offset;
    }
    (starts[0], starts[offsets.len() - 1]) = (0, num_items);
    Ok(starts)
}

/// Fills the outputs, one after the other, with runs of results. A run is its length, and a function
/// from a position in it to the result.
pub fn fill<Out: Element, F: Fn(usize) -> Out + Sync>(
    outputs: &mut [Tensor],
    runs: impl Iterator<Item = (usize, F)>,
) -> Result<()> {
    let runs = list::collect(runs.filter(|&(len, _)| len > 0))?;
    let num_items = runs.iter().map(|(len, _)| len).sum();
    let task_len = parallel::task_len(num_items, ITEM_BYTES);

    let mut outputs = outputs.iter_mut().map(Tensor::elements_mut::<Out>);
    let mut tasks = list::with_capacity(runs.len() + num_items / task_len)?;
    let mut rest: &mut [Out] = &mut [];
    for (len, result_at) in &runs {
        while rest.is_empty() {
            rest = outputs.next().expect("the outputs hold every run");
        }
        let pieces =
            rest.split_off_mut(..*len).expect("a run fits one output").chunks_mut(task_len);
        tasks.extend(pieces.zip((0..).step_by(task_len)).map(|piece| (piece, result_at)));
    }
    let work = |((results, first), result_at): ((&mut [Out], usize), &F)| {
        (first..).zip(results).for_each(|(position, result)| *result = result_at(position));
    };
    match num_items <= task_len {
        true => tasks.into_iter().for_each(work),
        false => parallel::for_each(tasks.into_iter(), work),
    }
    Ok(())
}
