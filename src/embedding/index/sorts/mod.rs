//! The two sorts that the other ops are built on, as ops of their own.

#[allow(unsafe_code)]
mod cuda;

use crate::common::check;
use crate::common::number::{Wide, with_wide};
use crate::common::sort::Sort;
use crate::cuda::WARP_SIZE;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op, parallel};

pub const RADIX_SORT: Op = op!(
    "radix_sort_pairs(Tensor keys, Tensor values, int begin_bit=0, int? end_bit=None) \
     -> (Tensor, Tensor)",
    radix_sort,
);

pub fn radix_sort(
    keys: &Tensor,
    values: &Tensor,
    begin_bit: i64,
    end_bit: Option<i64>,
) -> Result<(Tensor, Tensor)> {
    check::indices("keys", keys, keys.device())?;
    check::device("values", values, keys.device())?;
    check::dtype("values", values, &[DType::I32, DType::I64, DType::F32, DType::F64])?;
    check::sizes("values", values, keys.sizes())?;
    let key_bits = 8 * keys.dtype().size() as i64;
    let end_bit = end_bit.unwrap_or(key_bits);
    ensure!(
        [0, begin_bit, end_bit, key_bits].is_sorted(),
        "begin_bit and end_bit must be in order from 0 to {key_bits}, got {begin_bit} and {end_bit}"
    );
    Sort::new(keys, begin_bit as u32..end_bit as u32).pairs(values)
}

pub const WARP_SORT: Op = op!(
    "warp_bitonic_sort(Tensor keys, Tensor values, bool ascending=True) -> (Tensor, Tensor)",
    warp_sort,
);

pub fn warp_sort(keys: &Tensor, values: &Tensor, is_ascending: bool) -> Result<(Tensor, Tensor)> {
    check::mixed_operands([("keys", keys), ("values", values)])?;
    let sizes = keys.sizes();
    ensure!(sizes.ends_with(&[WARP_SIZE]), "keys must have rows of 32, got shape {sizes:?}");
    check::sizes("values", values, sizes)?;
    let (keys, values) = (&keys.contiguous()?, &values.contiguous()?);
    let mut sorted_keys = Tensor::empty(sizes, keys.dtype(), keys.device())?;
    let mut sorted_values = Tensor::empty(sizes, values.dtype(), keys.device())?;
    let sorted = [&mut sorted_keys, &mut sorted_values];
    match keys.device() {
        _ if keys.is_empty() => {}
        Device::Cpu => {
            with_wide!(keys.dtype(), sort_rows_on_cpu([keys, values], is_ascending, sorted))
        }
        Device::Cuda(gpu) => cuda::warp_sort(gpu, [keys, values], is_ascending, sorted)?,
    }
    Ok((sorted_keys, sorted_values))
}

fn sort_rows_on_cpu<K: Wide + PartialOrd>(
    inputs: [&Tensor; 2],
    is_ascending: bool,
    [sorted_keys, sorted_values]: [&mut Tensor; 2],
) {
    // As in `torch.sort`, NaN is the largest.
    let is_nan = |key: K| key.partial_cmp(&key).is_none();
    let compare = |a: K, b: K| a.partial_cmp(&b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)));
    let [key_bytes, value_bytes] = inputs.map(|input| WARP_SIZE * input.dtype().size());
    let key_rows = sorted_keys.bytes_mut().chunks_mut(key_bytes);
    let task_len = parallel::task_len(key_rows.len(), 16 * key_bytes);
    let key_tasks = sorted_keys.bytes_mut().chunks_mut(task_len * key_bytes);
    let tasks = key_tasks.zip(sorted_values.bytes_mut().chunks_mut(task_len * value_bytes));
    parallel::for_each(tasks.enumerate(), |(task, (keys, values))| {
        let rows = keys.chunks_mut(key_bytes).zip(values.chunks_mut(value_bytes));
        for (row, (keys, values)) in (task * task_len..).zip(rows) {
            let mut row_keys = [K::zeroed(); WARP_SIZE];
            K::widen(
                inputs[0].dtype(),
                &inputs[0].bytes()[row * key_bytes..][..key_bytes],
                &mut row_keys,
            );
            let mut order: [usize; WARP_SIZE] = std::array::from_fn(|lane| lane);
            order.sort_by(|&a, &b| {
                let ordering = compare(row_keys[a], row_keys[b]);
                if is_ascending { ordering } else { ordering.reverse() }
            });
            for (input, target) in inputs.into_iter().zip([keys, values]) {
                let (source, size) = (&input.bytes()[row * target.len()..], input.dtype().size());
                for (element, lane) in target.chunks_mut(size).zip(order) {
                    element.copy_from_slice(&source[lane * size..][..size]);
                }
            }
        }
    });
}
