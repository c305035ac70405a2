//! Several hashes `((id * mul % prime + prime) % prime) % buckets` of each id.
//!
//! Products and sums wrap, `%` has the sign of its dividend, and a divisor of zero leaves it alone.

use std::{iter, mem, ptr};

use super::columns::Columns;
use super::cpu::{self, Column};
use super::cuda::ColumnsArgs;
use crate::check::{self, Item};
use crate::cuda::{Status, Stream, upload};
use crate::divisor::Divisor;
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

const NAMES: [&str; 3] = ["muls", "primes", "bucket_nums"];

/// The twin of the struct in `csrc/features/multi_hash.cu`.
#[repr(C)]
struct Hashes {
    parameters: [*const u8; 3],
    size: usize,
    output_stride: usize,
}

const _: () = assert!(size_of::<Hashes>() == 40);

unsafe extern "C" {
    fn serrate_multi_hash(args: &ColumnsArgs<Hashes>, stream: Stream) -> Status;
}

pub const MULTI_HASH: Op = op!(
    "fused_multi_hash(Tensor[] inputs, Tensor[] muls, Tensor[] primes, Tensor[] bucket_nums) \
     -> Tensor[]",
    multi_hash::<false>,
);
pub const MULTI_HASH_TRACED: Op = op!(
    "_fused_multi_hash(Tensor[] inputs, Tensor[] muls, Tensor[] primes, Tensor[] bucket_nums) \
     -> Tensor[]",
    multi_hash::<true>,
);

/// All hashes of the first input, then those of the next. The kernel needs an input's results
/// evenly spaced, so a traced call gets them stacked, as one tensor for each input.
pub fn multi_hash<const TRACED: bool>(
    inputs: &[Tensor],
    muls: &[Tensor],
    primes: &[Tensor],
    bucket_nums: &[Tensor],
) -> Result<Vec<Tensor>> {
    let lists = [muls, primes, bucket_nums];
    for (name, list) in iter::zip(NAMES, lists) {
        check::same_length(("inputs", inputs.len()), (name, list.len()))?;
    }
    let Some(columns) = Columns::listed("inputs", inputs, DType::INDICES)? else {
        return Ok(Vec::new());
    };
    let parameters = Parameters::new(lists, columns.device)?;
    let counts = muls.iter().map(Tensor::numel);

    let shapes = iter::zip(inputs.iter().map(Tensor::sizes), counts.clone());
    let mut results = if TRACED {
        let stacked: Vec<_> = shapes.map(|(sizes, count)| [&[count], sizes].concat()).collect();
        columns.allocate(stacked.iter().map(Vec::as_slice), DType::I64, true)?
    } else {
        let each = shapes.flat_map(|(sizes, count)| iter::repeat_n(sizes, count));
        columns.allocate(each, DType::I64, false)?
    };

    let Device::Cuda(gpu) = columns.device else {
        let runs = iter::zip(columns.on_host()?, counts).flat_map(|(column, count)| {
            let lists = parameters.of(column.index).map(Tensor::elements);
            (0..count).map(move |hash| on_cpu(column, lists.map(|list| list[hash])))
        });
        cpu::fill(&mut results, runs);
        return Ok(results);
    };
    let addresses = parameters.on_gpu(gpu)?;
    let mut rest = results.as_mut_slice();
    let targets = columns.sizes().zip(counts).enumerate().map(|(input, (&len, size))| {
        let (num_outputs, output_stride) =
            if TRACED { (1, len) } else { (size, Tensor::part_stride(len, DType::I64)) };
        let first = rest.split_off_mut(..num_outputs).and_then(<[_]>::first_mut);
        let hashes = Hashes { parameters: addresses.of(input), size, output_stride };
        (first.map_or(ptr::null_mut(), Tensor::as_mut_ptr), hashes)
    });
    // SAFETY: each input has `size` of each parameter on `gpu`, and as many results, that far apart.
    unsafe { columns.launch_into(gpu, serrate_multi_hash, targets) }?;
    Ok(results)
}

pub const PACKED: Op = op!(
    "_packed_multi_hash(Tensor values, Tensor? offsets, Tensor muls, Tensor primes, \
     Tensor bucket_nums) -> Tensor",
    packed,
);

/// The parameters are `[columns, hashes]`, and the result `[hashes, *values.shape]`.
fn packed(
    values: &Tensor,
    offsets: Option<&Tensor>,
    muls: &Tensor,
    primes: &Tensor,
    bucket_nums: &Tensor,
) -> Result<Tensor> {
    ensure!(muls.rank() == 2, "muls must be 2-D, got shape {:?}", muls.sizes());
    let (num_columns, size) = (muls.sizes()[0], muls.sizes()[1]);
    let mut tables = Vec::with_capacity(NAMES.len());
    for (name, table) in iter::zip(NAMES, [muls, primes, bucket_nums]) {
        check::device(name, table, values.device())?;
        check::sizes(name, table, muls.sizes())?;
        tables.push(check::int64s(name, table)?);
    }
    let tables: [&Tensor; 3] = std::array::from_fn(|kind| &*tables[kind]);
    let columns = Columns::packed(values, offsets, num_columns, DType::INDICES)?;

    columns.with_output(&[&[size], values.sizes()].concat(), DType::I64, |results| {
        let Device::Cuda(gpu) = columns.device else {
            let (columns, tables) = (columns.on_host()?, tables.map(Tensor::elements));
            let runs = (0..size).flat_map(|hash| {
                columns.iter().map(move |&column| {
                    on_cpu(column, tables.map(|table| table[column.index * size + hash]))
                })
            });
            cpu::fill(results, runs);
            return Ok(());
        };
        let (parameters, output_stride) = (tables.map(Tensor::as_ptr), values.numel());
        let hashes = |_| Hashes { parameters, size, output_stride };
        // SAFETY: the tables are on `gpu`, with a row for each column.
        unsafe { columns.launch(gpu, serrate_multi_hash, results, hashes) }
    })
}

fn on_cpu(
    column: Column,
    [mul, prime, buckets]: [i64; 3],
) -> (usize, impl Fn(usize) -> i64 + Sync) {
    let [by_prime, by_buckets] =
        [prime, buckets].map(|divisor| Divisor::new(divisor.unsigned_abs()));
    let remainder = |dividend: i64, divisor: Divisor| {
        divisor.remainder(dividend.unsigned_abs()).cast_signed().wrapping_mul(dividend.signum())
    };
    let id_at = column.integers();
    (column.size, move |position| {
        let shifted = remainder(id_at(position).wrapping_mul(mul), by_prime).wrapping_add(prime);
        remainder(remainder(shifted, by_prime), by_buckets)
    })
}

/// Each input's three tensors in turn, as contiguous int64.
struct Parameters<'a>(Vec<MaybeCopied<'a>>);

impl<'a> Parameters<'a> {
    /// Each list may be on the host while the inputs are on a GPU.
    fn new(lists: [&'a [Tensor]; 3], device: Device) -> Result<Self> {
        for (name, list) in iter::zip(NAMES, lists) {
            if list[0].device() != Device::Cpu {
                check::device(Item(name, 0), &list[0], device)?;
            }
            check::all_like(name, list, &list[0])?;
        }
        let mut tensors = Vec::with_capacity(NAMES.len() * lists[0].len());
        for (input, expected) in lists[0].iter().map(Tensor::numel).enumerate() {
            for (name, list) in iter::zip(NAMES, lists) {
                let (name, count) = (Item(name, input), list[input].numel());
                ensure!(
                    count == expected,
                    "{name} must have the {expected} entries of muls[{input}], got {count}"
                );
                tensors.push(check::int64s(name, &list[input])?);
            }
        }
        Ok(Self(tensors))
    }

    fn of(&self, input: usize) -> [&Tensor; 3] {
        std::array::from_fn(|kind| &*self.0[NAMES.len() * input + kind])
    }

    fn on_gpu(&self, gpu: i32) -> Result<Addresses> {
        let is_on_host = |tensor: &&MaybeCopied| tensor.device() == Device::Cpu;
        let from_host: Vec<i64> = self
            .0
            .iter()
            .filter(is_on_host)
            .flat_map(|tensor| tensor.elements())
            .copied()
            .collect();
        let uploaded =
            (!from_host.is_empty()).then(|| upload(&from_host, Device::Cuda(gpu))).transpose()?;
        let mut next = uploaded.as_ref().map_or(ptr::null(), Tensor::as_ptr);
        let address_of = |tensor: &MaybeCopied| match tensor.device() {
            Device::Cuda(_) => tensor.as_ptr(),
            Device::Cpu => {
                let end = next.wrapping_add(tensor.numel() * size_of::<i64>());
                mem::replace(&mut next, end)
            }
        };
        Ok(Addresses { all: self.0.iter().map(address_of).collect(), _uploaded: uploaded })
    }
}

/// Of the parameters on a GPU.
struct Addresses {
    all: Vec<*const u8>,
    _uploaded: Option<Tensor>,
}

impl Addresses {
    fn of(&self, input: usize) -> [*const u8; 3] {
        self.all.as_chunks().0[input]
    }
}
