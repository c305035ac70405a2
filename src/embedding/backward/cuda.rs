//! The twins of the structs in `update.cu`, `weight_gradients.cu` and `kept_rows.cu`.

use super::cached::CachedRows;
use super::entries::{DeviceEntries, Entries};
use super::optimizers::Optimizer;
use super::plan::Plan;
use super::storage::{NUM_PARTS, Storage};
use super::{Backward, Lookup, Update};
use crate::cuda::{self, Indices, Status, Stream};
use crate::embedding::format::Format;
use crate::error::Result;
use crate::torch::{DType, Tensor};

#[repr(C)]
struct Gradient {
    data: *const u8,
    step: *const u8,
    format: Format,
}

#[repr(C)]
pub struct Layout {
    tables: *const u8,
    num_tables: usize,
    num_rows: usize,
}

#[repr(C)]
struct DeviceCachedRows<'a> {
    locations: *const u8,
    parts: [Storage<'a>; NUM_PARTS],
    width: usize,
}

#[repr(C)]
struct Summer {
    entries: DeviceEntries,
    gradient: Gradient,
    chunk_sums: *mut u8,
    stride: u32,
    chunk_shift: u32,
    num_levels: u32,
}

#[repr(C)]
struct UpdateArgs<'a> {
    summer: Summer,
    layout: Layout,
    parts: [Storage<'a>; NUM_PARTS],
    cache: DeviceCachedRows<'a>,
    run_starts: Indices,
    alarm: *mut u8,
    seed: *const u8,
    tile_size: u32,
    num_threads: u32,
    piece_width: u32,
    optimizer: Optimizer,
    prefetches: bool,
}

#[repr(C)]
struct WeightGradientsArgs<'a> {
    entries: DeviceEntries,
    gradient: Gradient,
    layout: Layout,
    weights: Storage<'a>,
    cache: DeviceCachedRows<'a>,
    results: *mut u8,
    piece_width: u32,
}

#[repr(C)]
struct KeptRowsArgs<'a> {
    keys: Indices,
    layout: Layout,
    weights: Storage<'a>,
    cache: DeviceCachedRows<'a>,
    rows: *mut u8,
    width: usize,
}

const _: () = assert!(size_of::<UpdateArgs>() == 440 && size_of::<WeightGradientsArgs>() == 288);
const _: () = assert!(size_of::<KeptRowsArgs>() == 248);

unsafe extern "C" {
    fn serrate_update(args: &UpdateArgs, stream: Stream) -> Status;
    fn serrate_weight_gradients(args: &WeightGradientsArgs, stream: Stream) -> Status;
    fn serrate_kept_rows(args: &KeptRowsArgs, stream: Stream) -> Status;
}

pub fn update(
    gpu: i32,
    call: &Backward,
    entries: &Entries,
    update: &Update,
    cached: &CachedRows,
) -> Result<()> {
    let stride = call.lookup.batch.shape.max_dim;
    let plan = Plan::new(entries.keys.numel(), stride);
    let num_chunks = entries.keys.numel() >> plan.chunk_shift;
    let mut sums = Tensor::empty(&[num_chunks, stride], DType::F32, call.lookup.batch.device)?;
    let args = UpdateArgs {
        summer: Summer {
            entries: entries.on_device(),
            gradient: Gradient::of(call),
            chunk_sums: sums.as_mut_ptr(),
            stride: stride as u32,
            chunk_shift: plan.chunk_shift,
            num_levels: plan.num_levels,
        },
        layout: Layout::of(&call.lookup),
        parts: update.parts,
        cache: DeviceCachedRows::of(cached),
        run_starts: Indices::optional(update.run_starts),
        alarm: cuda::optional_in_place(update.alarm),
        seed: cuda::optional_input(update.seed),
        tile_size: plan.tile_size as u32,
        num_threads: plan.num_threads as u32,
        piece_width: call.pieces.width as u32,
        optimizer: update.optimizer,
        prefetches: plan.prefetches
            && update.optimizer != Optimizer::None
            && !update.parts.iter().any(Storage::has_host_buffer),
    };
    // SAFETY: `Backward` has checked devices, sizes and alignment, the entries point into the
    // gradient, and the kernel checks each row against its buffer.
    unsafe { cuda::launch(gpu, serrate_update, &args) }
}

pub fn weight_gradients(
    gpu: i32,
    call: &Backward,
    entries: &Entries,
    weights: Storage,
    cached: &CachedRows,
    results: &mut Tensor,
) -> Result<()> {
    let args = WeightGradientsArgs {
        entries: entries.on_device(),
        gradient: Gradient::of(call),
        layout: Layout::of(&call.lookup),
        weights,
        cache: DeviceCachedRows::of(cached),
        results: results.as_mut_ptr(),
        piece_width: call.pieces.width as u32,
    };
    // SAFETY: as above, and there is a result for each entry.
    unsafe { cuda::launch(gpu, serrate_weight_gradients, &args) }
}

pub fn kept_rows(
    gpu: i32,
    lookup: &Lookup,
    keys: &Tensor,
    weights: Storage,
    cached: &CachedRows,
    rows: &mut Tensor,
) -> Result<()> {
    let args = KeptRowsArgs {
        keys: Indices::of(keys),
        layout: Layout::of(lookup),
        weights,
        cache: DeviceCachedRows::of(cached),
        rows: rows.as_mut_ptr(),
        width: lookup.batch.shape.max_dim,
    };
    // SAFETY: as above, and there is a row of that width for each key.
    unsafe { cuda::launch(gpu, serrate_kept_rows, &args) }
}

impl Gradient {
    fn of(call: &Backward) -> Self {
        let step = cuda::optional_input(call.step);
        Self { data: call.gradient.as_ptr(), step, format: call.gradient_format }
    }
}

impl<'a> DeviceCachedRows<'a> {
    fn of(cached: &CachedRows<'a>) -> Self {
        let locations = cuda::optional_input(cached.locations.as_ref());
        Self { locations, parts: cached.parts, width: cached.width }
    }
}

impl Layout {
    pub fn of(lookup: &Lookup) -> Self {
        let (tables, num_rows) = (lookup.tables, lookup.batch.shape.num_rows);
        Self { tables: tables.as_ptr(), num_tables: tables.sizes()[0], num_rows }
    }
}
