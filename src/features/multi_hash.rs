//! Several hashes `((id * mul % prime + prime) % prime) % buckets` of each id.
//!
//! Products and sums wrap, `%` has the sign of its dividend, and a divisor of zero leaves it alone.

use std::{iter, ptr};

use super::columns::Columns;
use super::cpu::{self, Column};
use super::cuda::ColumnsArgs;
use crate::common::check::{self, Item};
use crate::common::divisor::Divisor;
use crate::common::list;
use crate::cuda::{Status, Stream, upload};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

const NAMES: [&str; 3] = ["muls", "primes", "bucket_nums"];
/// Of one input. Each is a tensor, so far more would exhaust the host.
const MAX_HASHES: usize = 1 << 20;

/// The twin of the struct in `csrc/features/multi_hash.cu`.
#[repr(C)]
struct Hashes {
    parameters: [*const u8; 3],
    size: usize,
    output_stride: usize,
    output_shifts: *const i64,
}

const _: () = assert!(size_of::<Hashes>() == 48);

unsafe extern "C" {
    fn serrate_multi_hash(args: &ColumnsArgs<Hashes>, stream: Stream) -> Status;
}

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
/// Saved programs name this one.
pub const MULTI_HASH_STACKED: Op = op!(
    "_fused_multi_hash(Tensor[] inputs, Tensor[] muls, Tensor[] primes, Tensor[] bucket_nums) \
     -> Tensor[]",
    multi_hash::<true>,
);

/// All hashes of the first input, then those of the next. If `STACKED`, an input's are one tensor.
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
    let Some(columns) = Columns::listed("inputs", inputs, DType::INDICES)? else {
        return Ok(Vec::new());
    };
    let counts = muls.iter().map(Tensor::numel);
    let [muls, primes, bucket_nums] =
        [0, 1, 2].map(|kind| Parameters::new(NAMES[kind], lists[kind], muls, columns.device));
    let parameters = [muls?, primes?, bucket_nums?];

    let shapes = iter::zip(inputs.iter().map(Tensor::sizes), counts.clone());
    let mut results = if STACKED {
        let stacked: Vec<_> = shapes.map(|(sizes, count)| [&[count], sizes].concat()).collect();
        columns.allocate(stacked.iter().map(Vec::as_slice), DType::I64)?
    } else {
        columns
            .allocate(shapes.flat_map(|(sizes, count)| iter::repeat_n(sizes, count)), DType::I64)?
    };

    let Device::Cuda(gpu) = columns.device else {
        let runs = iter::zip(columns.on_host()?, counts).flat_map(|(column, count)| {
            let lists = parameters.each_ref().map(|each| each.on_host(column.index));
            (0..count).map(move |hash| on_cpu(column, lists.map(|list| list[hash])))
        });
        cpu::fill(&mut results, runs)?;
        return Ok(results);
    };
    let addresses = list::of(results.iter_mut().map(Tensor::as_mut_ptr))?;
    let shifts =
        (!STACKED).then(|| upload(&shifts_of(&addresses, counts.clone())?, columns.device));
    let shifts = shifts.transpose()?;
    let mut first = 0;
    let targets = columns.sizes().zip(counts).enumerate().map(|(input, (&len, size))| {
        let output = addresses.get(first).copied().unwrap_or(ptr::null_mut());
        let output_shifts = (shifts.as_ref())
            .map_or(ptr::null(), |shifts| shifts.as_ptr().cast::<i64>().wrapping_add(first));
        first += if STACKED { 1 } else { size };
        let parameters = parameters.each_ref().map(|each| each.on_gpu(input));
        (output, Hashes { parameters, size, output_stride: len, output_shifts })
    });
    // SAFETY: each input has `size` of each parameter on `gpu`, and as many results where it says.
    unsafe { columns.launch_into(gpu, serrate_multi_hash, targets) }?;
    Ok(results)
}

/// For each output, how many elements it lies from the first output of its input.
fn shifts_of(mut addresses: &[*mut u8], counts: impl Iterator<Item = usize>) -> Result<Vec<i64>> {
    let position = |address: &*mut u8| (address.addr() / size_of::<i64>()) as i64;
    list::collect(counts.flat_map(|count| {
        let of_input = addresses.split_off(..count).expect("each hash has an output");
        of_input.iter().map(move |address| position(address) - position(&of_input[0]))
    }))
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
    check::rank("muls", muls, 2)?;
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
            return cpu::fill(results, runs);
        };
        let (parameters, output_stride) = (tables.map(Tensor::as_ptr), values.numel());
        let hashes = |_| Hashes { parameters, size, output_stride, output_shifts: ptr::null() };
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

/// One of the three parameters, of every input's hashes, as contiguous int64 on the inputs' device.
enum Parameters<'a> {
    AsGiven(&'a [Tensor]),
    Converted(Vec<MaybeCopied<'a>>),
    /// Given on the host for inputs on a GPU. Each input's begin at its offset.
    Uploaded(Tensor, Vec<usize>),
}

impl<'a> Parameters<'a> {
    fn new(name: &str, list: &'a [Tensor], muls: &[Tensor], device: Device) -> Result<Self> {
        let first = &list[0];
        if first.device() != Device::Cpu {
            check::device(Item(name, 0), first, device)?;
        }
        check::all_like(name, list, first)?;
        let mut is_usable = first.dtype() == DType::I64 && first.device() == device;
        for (input, (tensor, muls)) in iter::zip(list, muls).enumerate() {
            let (count, expected) = (tensor.numel(), muls.numel());
            ensure!(
                count == expected,
                "{name}[{input}] must have the {expected} entries of muls[{input}], got {count}"
            );
            ensure!(
                count <= MAX_HASHES,
                "{name}[{input}] must have at most 2^20 entries, got {count}"
            );
            is_usable &= tensor.is_contiguous();
        }
        if is_usable {
            return Ok(Self::AsGiven(list));
        }
        let converted = list.iter().map(|tensor| check::int64s(Item(name, 0), tensor));
        let converted = converted.collect::<Result<Vec<_>>>()?;
        if first.device() == device {
            return Ok(Self::Converted(converted));
        }
        let (mut words, mut offsets) = (Vec::<i64>::new(), Vec::new());
        for tensor in &converted {
            offsets.push(words.len());
            list::reserve(&mut words, tensor.numel())?;
            words.extend_from_slice(tensor.elements());
        }
        Ok(Self::Uploaded(upload(&words, device)?, offsets))
    }

    /// The tensor that holds an input's, and where in it they begin.
    fn of(&self, input: usize) -> (&Tensor, usize) {
        match self {
            Self::AsGiven(tensors) => (&tensors[input], 0),
            Self::Converted(tensors) => (&tensors[input], 0),
            Self::Uploaded(tensor, offsets) => (tensor, offsets[input]),
        }
    }

    fn on_host(&self, input: usize) -> &[i64] {
        let (tensor, start) = self.of(input);
        &tensor.elements()[start..]
    }

    fn on_gpu(&self, input: usize) -> *const u8 {
        let (tensor, start) = self.of(input);
        tensor.as_ptr().wrapping_add(start * size_of::<i64>())
    }
}
