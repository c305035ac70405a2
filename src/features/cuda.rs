//! Launches the kernels of `csrc/features/`.
//!
//! The ops have checked that every tensor is on `gpu`, and have allocated the outputs.

use std::ptr;

use super::columns::{ColumnStarts, InputColumns, Packing};
use super::operands::{HashParameter, IdOperands};
use super::sorted::{ListOffsets, SortedLists};
use super::strings::StringColumns;
use crate::cuda::{self, Indices, Number, Status, Stream};
use crate::error::Result;
use crate::list;
use crate::torch::{DType, MaybeCopied, Tensor};

cuda::declarations!("features/bucketize.cu");
cuda::declarations!("features/columns.cuh");
cuda::declarations!("features/decimal.cu");
cuda::declarations!("features/farm.cuh");
cuda::declarations!("features/hash.cu");
cuda::declarations!("features/ids.cu");
cuda::declarations!("features/mask_filter.cuh");
cuda::declarations!("features/multi_hash.cu");
cuda::declarations!("features/murmur.cuh");
cuda::declarations!("features/number_mask.cu");
cuda::declarations!("features/sorted.cuh");
cuda::declarations!("features/string_mask.cu");
cuda::declarations!("features/strings.cuh");

type Launcher<Parameters> = unsafe extern "C" fn(&ColumnsArgs<Parameters>, Stream) -> Status;

/// Launches a transform. `targets` has the output address and the parameters of each input.
///
/// # Safety
/// `launcher` takes the columns' dtype and layout. Each output has room for all that the launcher
/// writes, and the parameters are valid for it.
unsafe fn launch<Parameters>(
    gpu: i32,
    launcher: Launcher<Parameters>,
    inputs: &InputColumns,
    targets: impl Iterator<Item = (*mut u8, Parameters)>,
) -> Result<()> {
    let mut columns = Vec::with_capacity(inputs.inputs.len());
    columns.extend(inputs.inputs.iter().zip(targets).map(|((input, dim), target)| Column {
        input: input.as_ptr(),
        stride_bytes: dim.stride.wrapping_mul(input.dtype().size()),
        output: target.0,
        size: dim.size,
        parameters: target.1,
    }));
    let packing = inputs.packing.map(|Packing { num_columns, starts }| {
        let (offsets, stride) = match starts {
            ColumnStarts::Strided(stride) => (Indices::default(), stride),
            ColumnStarts::Offsets(offsets) => (Indices::of(offsets), 0),
        };
        PackingArgs { num_columns, offsets, stride_bytes: stride.wrapping_mul(inputs.dtype.size()) }
    });
    let args = ColumnsArgs {
        columns: columns.as_ptr(),
        num_columns: columns.len(),
        packing: packing.as_ref().map_or(ptr::null(), ptr::from_ref),
        dtype: Number::of(inputs.dtype),
    };
    // SAFETY: the inputs are on `gpu`, and the caller vouches for the rest.
    unsafe { cuda::launch(gpu, launcher, &args) }
}

/// Pairs the output of each input with its parameters.
fn targets<Parameters>(
    outputs: &mut [Tensor],
    parameters_of: impl Fn(usize) -> Parameters,
) -> impl Iterator<Item = (*mut u8, Parameters)> {
    outputs.iter_mut().map(Tensor::as_mut_ptr).zip((0..).map(parameters_of))
}

/// The address of an element of a contiguous int64 tensor.
fn word_at(tensor: &Tensor, index: usize) -> *const u8 {
    tensor.as_ptr().wrapping_add(index * size_of::<i64>())
}

impl IdOperand {
    fn of(operands: IdOperands, input: usize) -> Self {
        match operands {
            IdOperands::Host(values) => Self { on_device: ptr::null(), from_host: values[input] },
            IdOperands::Gpu(tensor) => Self { on_device: word_at(tensor, input), from_host: 0 },
        }
    }
}

pub fn modulo(
    gpu: i32,
    columns: &InputColumns,
    mods: IdOperands,
    results: &mut [Tensor],
) -> Result<()> {
    let targets = targets(results, |input| IdOperand::of(mods, input));
    // SAFETY: there is a modulus for each column, on the host or on `gpu`.
    unsafe { launch(gpu, serrate_modulo, columns, targets) }
}

/// Pairs each input's part of one output with its operand.
fn joined<'a>(
    columns: &'a InputColumns,
    operands: IdOperands<'a>,
    output: &mut Tensor,
) -> impl Iterator<Item = (*mut u8, IdOperand)> + use<'a> {
    let (mut next, item_bytes) = (output.as_mut_ptr(), output.dtype().size());
    columns.sizes().enumerate().map(move |(input, size)| {
        let part = next;
        next = next.wrapping_add(size * item_bytes);
        (part, IdOperand::of(operands, input))
    })
}

pub fn encode(
    gpu: i32,
    columns: &InputColumns,
    table_ids: IdOperands,
    codes: &mut Tensor,
) -> Result<()> {
    // SAFETY: `codes` has room for all columns, and each has a table id on the host or on `gpu`.
    unsafe { launch(gpu, serrate_encode, columns, joined(columns, table_ids, codes)) }
}

pub fn shift(
    gpu: i32,
    columns: &InputColumns,
    shifts: IdOperands,
    merged: &mut Tensor,
) -> Result<()> {
    // SAFETY: as above, and `merged` has the columns' dtype.
    unsafe { launch(gpu, serrate_shift, columns, joined(columns, shifts, merged)) }
}

impl SortedList {
    /// The op has checked that `size` is below 2^31.
    fn new(items: *const u8, size: usize) -> Self {
        Self { items, size: size as u32, offsets: ptr::null() }
    }

    fn of(lists: &SortedLists, input: usize) -> Self {
        match &lists.offsets {
            ListOffsets::Listed(_) => {
                let range = lists.range(input);
                Self::new(word_at(&lists.items, range.start), range.len())
            }
            ListOffsets::Packed(offsets) => Self {
                offsets: offsets.as_ptr(),
                ..Self::new(lists.items.as_ptr(), lists.num_items)
            },
        }
    }
}

pub fn bucketize(
    gpu: i32,
    columns: &InputColumns,
    boundaries: &[MaybeCopied],
    buckets: &mut [Tensor],
) -> Result<()> {
    let list_of =
        |input: usize| SortedList::new(boundaries[input].as_ptr(), boundaries[input].numel());
    // SAFETY: the boundaries are contiguous, and have the columns' dtype.
    unsafe { launch(gpu, serrate_bucketize, columns, targets(buckets, list_of)) }
}

pub fn bucketize_packed(
    gpu: i32,
    columns: &InputColumns,
    boundaries: &SortedLists,
    buckets: &mut [Tensor],
) -> Result<()> {
    let targets = targets(buckets, |input| SortedList::of(boundaries, input));
    // SAFETY: there is a list of boundaries for each column.
    unsafe { launch(gpu, serrate_bucketize, columns, targets) }
}

pub fn number_mask(
    gpu: i32,
    columns: &InputColumns,
    masks: &SortedLists,
    kept: &mut [Tensor],
) -> Result<()> {
    let targets = targets(kept, |input| SortedList::of(masks, input));
    // SAFETY: there is a list of masks for each column.
    unsafe { launch(gpu, serrate_number_mask, columns, targets) }
}

/// `counts` has each input's number of hashes. `results` has a tensor for each input if
/// `is_stacked`, and otherwise one for each hash.
pub fn multi_hash(
    gpu: i32,
    columns: &InputColumns,
    parameters: &[HashParameter; 3],
    counts: impl Iterator<Item = usize> + Clone,
    is_stacked: bool,
    results: &mut [Tensor],
) -> Result<()> {
    let addresses = list::of(results.iter_mut().map(Tensor::as_mut_ptr))?;
    let upload_shifts = || cuda::upload(&shifts_of(&addresses, counts.clone())?, columns.device);
    let shifts = (!is_stacked).then(upload_shifts).transpose()?;
    let mut first = 0;
    let targets = columns.sizes().zip(counts).enumerate().map(|(input, (&output_stride, size))| {
        let output = addresses.get(first).copied().unwrap_or(ptr::null_mut());
        let output_shifts = (shifts.as_ref()).map_or(ptr::null(), |shifts| word_at(shifts, first));
        first += if is_stacked { 1 } else { size };
        let [muls, primes, bucket_nums] = parameters.each_ref().map(|parameter| {
            let (tensor, start) = parameter.of(input);
            word_at(tensor, start)
        });
        (output, ColumnHashes { muls, primes, bucket_nums, size, output_stride, output_shifts })
    });
    // SAFETY: each input has `size` values of each parameter, and as many outputs.
    unsafe { launch(gpu, serrate_multi_hash, columns, targets) }
}

/// For each output, its distance in elements from the first output of the same input.
fn shifts_of(mut addresses: &[*mut u8], counts: impl Iterator<Item = usize>) -> Result<Vec<i64>> {
    let position = |address: &*mut u8| (address.addr() / size_of::<i64>()) as i64;
    list::collect(counts.flat_map(|count| {
        let of_input = addresses.split_off(..count).expect("each hash has an output");
        of_input.iter().map(move |address| position(address) - position(&of_input[0]))
    }))
}

/// The parameters have the shape `[columns, hashes]`, and each hash has `output_stride` results.
pub fn multi_hash_packed(
    gpu: i32,
    columns: &InputColumns,
    parameters: [&Tensor; 3],
    output_stride: usize,
    results: &mut [Tensor],
) -> Result<()> {
    let [muls, primes, bucket_nums] = parameters.map(Tensor::as_ptr);
    let (size, output_shifts) = (parameters[0].sizes()[1], ptr::null());
    let hashes = |_| ColumnHashes { muls, primes, bucket_nums, size, output_stride, output_shifts };
    // SAFETY: the parameters are contiguous int64, with a row for each column.
    unsafe { launch(gpu, serrate_multi_hash, columns, targets(results, hashes)) }
}

/// Writes the offset at the end of each tile, and waits for each column's number of bytes.
pub fn measure_decimals(
    gpu: i32,
    columns: &InputColumns,
    offsets: &mut [Tensor],
) -> Result<Vec<usize>> {
    let mut totals = Tensor::empty(&[offsets.len()], DType::I64, columns.device)?;
    let first = totals.as_mut_ptr();
    let targets = targets(offsets, |input| ColumnTotal {
        num_bytes: first.wrapping_add(input * size_of::<i64>()),
        num_values: columns.inputs[input].1.size,
    });
    // SAFETY: each column has a total, and one more offset than values.
    unsafe { launch(gpu, serrate_measure_decimals, columns, targets) }?;
    Ok(totals.to_host()?.elements::<i64>().iter().map(|&total| total as usize).collect())
}

/// Writes the bytes, and the offsets that [`measure_decimals`] has left out.
pub fn print_decimals(
    gpu: i32,
    columns: &InputColumns,
    offsets: &mut [Tensor],
    bytes: &mut [Tensor],
) -> Result<()> {
    let [offsets, bytes] = [offsets, bytes].map(|list| list.iter_mut().map(Tensor::as_mut_ptr));
    // SAFETY: the offsets have been measured, and each column has as many bytes as they say.
    unsafe { launch(gpu, serrate_print_decimals, columns, offsets.zip(bytes)) }
}

impl Text {
    /// The tensor must be contiguous.
    fn of(tensor: &Tensor) -> Self {
        Self { bytes: tensor.as_ptr(), size: tensor.numel() * tensor.dtype().size() }
    }
}

impl Strings {
    fn of(strings: &StringColumns, input: usize) -> Self {
        let has_int64_offsets = strings.columns.inputs[input].0.dtype() == DType::I64;
        Self { text: Text::of(&strings.texts[input]), has_int64_offsets }
    }
}

pub fn string_mask(
    gpu: i32,
    strings: &StringColumns,
    masks: &SortedLists,
    mask_text: &Tensor,
    kept: &mut [Tensor],
) -> Result<()> {
    let targets = targets(kept, |input| StringMasks {
        strings: Strings::of(strings, input),
        mask_text: Text::of(mask_text),
        masks: SortedList::of(masks, input),
    });
    // SAFETY: the texts are contiguous, and one more offset follows the last column's masks.
    unsafe { launch(gpu, serrate_string_mask, &strings.columns, targets) }
}

/// The launcher of one hash function.
pub struct HashLauncher(Launcher<Strings>);

pub const FARM: HashLauncher = HashLauncher(serrate_farm);
pub const EV_FARM: HashLauncher = HashLauncher(serrate_ev_farm);
pub const MURMUR: HashLauncher = HashLauncher(serrate_murmur);
pub const DJB2: HashLauncher = HashLauncher(serrate_djb2);
pub const SDBM: HashLauncher = HashLauncher(serrate_sdbm);

pub fn hash(
    gpu: i32,
    HashLauncher(launcher): HashLauncher,
    strings: &StringColumns,
    hashes: &mut [Tensor],
) -> Result<()> {
    let targets = targets(hashes, |input| Strings::of(strings, input));
    // SAFETY: the columns are a list, and their texts are contiguous.
    unsafe { launch(gpu, launcher, &strings.columns, targets) }
}
