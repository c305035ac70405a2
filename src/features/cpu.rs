//! Divides columns of any sizes among the CPU's threads.

use super::columns::{ColumnStarts, InputColumns, Packing};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Dim, Element, Tensor, parallel};

/// A rough count of the bytes that are read and written for one item.
pub const ITEM_BYTES: usize = 16;

/// One column of an input on the CPU, whether the call is packed or not.
#[derive(Clone, Copy)]
pub struct HostColumn<'a> {
    pub index: usize,
    pub size: usize,
    input: &'a Tensor,
    start: usize,
    stride: usize,
}

impl<'a> HostColumn<'a> {
    /// Returns a function from a position in the column to its value.
    pub fn values<T: Element>(self) -> impl Fn(usize) -> T + Copy + Sync + use<'a, T> {
        let (elements, Self { start, stride, .. }) = (self.input.elements::<T>(), self);
        move |position| elements[start + position * stride]
    }

    /// Like [`Self::values`], for a column of either int32 or int64.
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

impl InputColumns<'_> {
    pub fn on_host(&self) -> Result<Vec<HostColumn<'_>>> {
        let Some(Packing { num_columns, starts }) = self.packing else {
            let column = |index| {
                let (input, Dim { size, stride }) = &self.inputs[index];
                HostColumn { index, size: *size, input, start: 0, stride: *stride }
            };
            return Ok((0..self.inputs.len()).map(column).collect());
        };
        let (ref input, Dim { size, stride }) = self.inputs[0];
        let column = |index, start, size| HostColumn { index, size, input, start, stride };
        let columns = 0..num_columns;
        match starts {
            ColumnStarts::Strided(step) => {
                list::of(columns.map(|index| column(index, index * step, size)))
            }
            ColumnStarts::Offsets(offsets) => {
                let starts = checked_starts(&offsets.indices()?, size)?;
                let size_of = |index: usize| starts[index + 1] - starts[index];
                list::of(columns.map(|index| column(index, starts[index] * stride, size_of(index))))
            }
        }
    }

    /// Fills the outputs. For each column, `results_of` returns a function from a position to its
    /// result.
    pub fn map<'c, Out: Element, F: Fn(usize) -> Out + Sync>(
        &'c self,
        outputs: &mut [Tensor],
        results_of: impl Fn(HostColumn<'c>) -> F,
    ) -> Result<()> {
        fill(outputs, self.on_host()?.into_iter().map(|column| (column.size, results_of(column))))
    }
}

/// As on a GPU, items outside the offsets belong to the first or the last column.
fn checked_starts(offsets: &[i64], num_items: usize) -> Result<Vec<usize>> {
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

/// Fills the outputs, one after the other, with runs of results. Each run is given as its length
/// and a function from a position in the run to its result.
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
        let chunks =
            rest.split_off_mut(..*len).expect("a run fits one output").chunks_mut(task_len);
        tasks.extend(chunks.zip((0..).step_by(task_len)).map(|chunk| (chunk, result_at)));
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
