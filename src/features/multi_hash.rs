//! Computes several hashes `((id * mul % prime + prime) % prime) % buckets` of each id.
//!
//! Products and sums wrap, `%` has the sign of its dividend, and `x % 0` is `x`.

use std::iter;

use super::columns::InputColumns;
use super::cpu::{self, HostColumn};
use super::cuda;
use super::operands::HashParameter;
use crate::common::check;
use crate::common::divisor::Divisor;
use crate::error::Result;
use crate::torch::{DType, Device, Op, Tensor, op};

const NAMES: [&str; 3] = ["muls", "primes", "bucket_nums"];

pub const MULTI_HASH: Op = op!(
    "fused_multi_hash(Tensor[] inputs, Tensor[] muls, Tensor[] primes, Tensor[] bucket_nums) \
     -> Tensor[]",
    multi_hash::<false>,
);
pub const MULTI_HASH_TRACED: Op = op!(
    "_fused_multi_hash__list(Tensor[] inputs, Tensor[] muls, Tensor[] primes, \
     Tensor[] bucket_nums) -> Tensor[]",
    multi_hash::<false>,
);
/// Programs that users have exported call this variant.
pub const MULTI_HASH_STACKED: Op = op!(
    "_fused_multi_hash(Tensor[] inputs, Tensor[] muls, Tensor[] primes, Tensor[] bucket_nums) \
     -> Tensor[]",
    multi_hash::<true>,
);

/// Returns all hashes of the first input, then those of the next. With `STACKED`, each input's
/// hashes are stacked in one tensor.
pub fn multi_hash<const STACKED: bool>(
    inputs: &[Tensor],
    muls: &[Tensor],
    primes: &[Tensor],
    bucket_nums: &[Tensor],
) -> Result<Vec<Tensor>> {
    let lists = [muls, primes, bucket_nums];
    for (name, list) in iter::zip(NAMES, lists) {
        check::same_length(("inputs", inputs.len()), (name, list.len()))?;
    }
    let Some(columns) = InputColumns::listed("inputs", inputs, DType::INDICES)? else {
        return Ok(Vec::new());
    };
    let counts = muls.iter().map(Tensor::numel);
    let [muls, primes, bucket_nums] =
        [0, 1, 2].map(|kind| HashParameter::new(NAMES[kind], lists[kind], muls, columns.device));
    let parameters = [muls?, primes?, bucket_nums?];

    let shapes = iter::zip(inputs.iter().map(Tensor::sizes), counts.clone());
    let mut results = if STACKED {
        let stacked: Vec<_> = shapes.map(|(sizes, count)| [&[count], sizes].concat()).collect();
        columns.allocate(stacked.iter().map(Vec::as_slice), DType::I64)?
    } else {
        columns
            .allocate(shapes.flat_map(|(sizes, count)| iter::repeat_n(sizes, count)), DType::I64)?
    };

    match columns.device {
        Device::Cpu => {
            let runs = iter::zip(columns.on_host()?, counts).flat_map(|(column, count)| {
                let lists = parameters.each_ref().map(|each| each.on_host(column.index));
                (0..count).map(move |hash| on_cpu(column, lists.map(|list| list[hash])))
            });
            cpu::fill(&mut results, runs)
        }
        Device::Cuda(gpu) => {
            cuda::multi_hash(gpu, &columns, &parameters, counts, STACKED, &mut results)
        }
    }?;
    Ok(results)
}

pub const PACKED: Op = op!(
    "_packed_multi_hash(Tensor values, Tensor? offsets, Tensor muls, Tensor primes, \
     Tensor bucket_nums) -> Tensor",
    packed,
);

/// The parameters have the shape `[columns, hashes]`, and the result `[hashes, *values.shape]`.
fn packed(
    values: &Tensor,
    offsets: Option<&Tensor>,
    muls: &Tensor,
    primes: &Tensor,
    bucket_nums: &Tensor,
) -> Result<Tensor> {
    check::rank("muls", muls, 2)?;
    let (num_columns, size) = (muls.sizes()[0], muls.sizes()[1]);
    let mut matrices = Vec::with_capacity(NAMES.len());
    for (name, matrix) in iter::zip(NAMES, [muls, primes, bucket_nums]) {
        check::device(name, matrix, values.device())?;
        check::sizes(name, matrix, muls.sizes())?;
        matrices.push(check::int64s(name, matrix)?);
    }
    let matrices: [&Tensor; 3] = std::array::from_fn(|kind| &*matrices[kind]);
    let columns = InputColumns::packed(values, offsets, num_columns, DType::INDICES)?;

    columns.with_output(&[&[size], values.sizes()].concat(), DType::I64, |results| {
        if let Device::Cuda(gpu) = columns.device {
            return cuda::multi_hash_packed(gpu, &columns, matrices, values.numel(), results);
        }
        let (columns, matrices) = (columns.on_host()?, matrices.map(Tensor::elements));
        let runs = (0..size).flat_map(|hash| {
            columns.iter().map(move |&column| {
                on_cpu(column, matrices.map(|matrix| matrix[column.index * size + hash]))
            })
        });
        cpu::fill(results, runs)
    })
}

fn on_cpu(
    column: HostColumn,
    [mul, prime, buckets]: [i64; 3],
) -> (usize, impl Fn(usize) -> i64 + Sync) {
    let [by_prime, by_buckets] =
        [prime, buckets].map(|divisor| Divisor::new(divisor.unsigned_abs()));
    let remainder = |dividend: i64, divisor: Divisor| {
        divisor.remainder(dividend.unsigned_abs()).cast_signed().wrapping_mul(dividend.signum())
    };
    let id_at = column.integers();
    (column.size, move |position| {
        let product = id_at(position).wrapping_mul(mul);
        if (1..=1 << 62).contains(&prime) {
            // For a negative t, t mod p is p - 1 - (!t mod p).
            let sign = product >> 63;
            let residue = by_prime.remainder((product ^ sign).cast_unsigned()).cast_signed();
            let residue = (residue ^ sign) + (prime & sign);
            return by_buckets.remainder(residue.cast_unsigned()).cast_signed();
        }
        let shifted = remainder(product, by_prime).wrapping_add(prime);
        remainder(remainder(shifted, by_prime), by_buckets)
    })
}
