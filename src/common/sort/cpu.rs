//! Counting sorts, from the lowest digit up. Each task moves its keys into slices of its own.

use std::{iter, mem};

use bytemuck::{cast_slice, cast_slice_mut};

use super::Sort;
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Tensor, parallel};

/// A key, and the bits of its value.
type Pair = [i64; 2];

pub fn sort(
    sort: &Sort,
    values: Option<&Tensor>,
    sorted_keys: &mut Tensor,
    sorted_values: Option<&mut Tensor>,
) -> Result<()> {
    let keys = sort.keys.indices()?;
    let mut buffer = Tensor::empty(&[2, keys.len(), 2], DType::I64, Device::Cpu)?;
    let (mut items, mut spare) = cast_slice_mut(buffer.bytes_mut()).split_at_mut(keys.len());

    let largest = if sort.key_dtype == DType::I32 { i32::MAX.into() } else { i64::MAX };
    let values = values.map(|values| (values.dtype().size(), values.bytes()));
    parallel::fill(items, size_of::<Pair>(), |position| {
        let value = match values {
            Some((4, bytes)) => cast_slice::<_, i32>(bytes)[position].into(),
            Some((_, bytes)) => cast_slice::<_, i64>(bytes)[position],
            None => position as i64,
        };
        [keys[position].clamp(!largest, largest), value]
    });

    // Few keys are not worth many counters.
    let max_bits = keys.len().ilog2().saturating_sub(3).clamp(4, 11);
    let mut shift = sort.bits.start;
    for passes_left in (1..=(sort.bits.end - shift).div_ceil(max_bits)).rev() {
        let num_bits = (sort.bits.end - shift) / passes_left;
        let digit_of = |[key, _]: &Pair| (key ^ !largest) as usize >> shift & ((1 << num_bits) - 1);
        sort_by_digit(items, spare, 1 << num_bits, digit_of)?;
        mem::swap(&mut items, &mut spare);
        shift += num_bits;
    }

    for (field, target) in [Some(sorted_keys), sorted_values].into_iter().enumerate() {
        if let Some(target) = target {
            parallel::fill_indices(target, size_of::<Pair>(), |position| items[position][field]);
        }
    }
    Ok(())
}

fn sort_by_digit(
    items: &[Pair],
    mut sorted: &mut [Pair],
    num_digits: usize,
    digit_of: impl Fn(&Pair) -> usize + Sync,
) -> Result<()> {
    let tasks = items.chunks(parallel::task_len(items.len(), size_of::<Pair>()));
    let counts = tasks.clone().map(|_| list::of(iter::repeat_n(0, num_digits)));
    let mut counts = counts.collect::<Result<Vec<_>>>()?;
    parallel::for_each(tasks.clone().zip(&mut counts), |(items, counts)| {
        items.iter().for_each(|item| counts[digit_of(item)] += 1);
    });

    let slots = counts.iter().map(|_| list::with_capacity(num_digits));
    let mut slots = slots.collect::<Result<Vec<_>>>()?;
    for digit in 0..num_digits {
        for (slots, counts) in slots.iter_mut().zip(&counts) {
            slots.push(sorted.split_off_mut(..counts[digit]).expect("all were counted").iter_mut());
        }
    }
    parallel::for_each(tasks.zip(slots), |(items, mut slots)| {
        for item in items {
            *slots[digit_of(item)].next().expect("it was counted") = *item;
        }
    });
    Ok(())
}
