//! The twins of the structs in `csrc/embedding/pooled.cu`, `unpooled.cu` and `tables.cuh`.

use std::ptr;

use super::plan::Workload;
use super::{Lookup, Pooling};
use crate::cuda::{self, Indices, Status, Stream};
use crate::divisor::Divisor;
use crate::embedding::bags::{DeviceColumns, FeatureColumns};
use crate::embedding::format::{DeviceFloats, Format};
use crate::error::Result;
use crate::torch::Tensor;

#[repr(C)]
#[derive(Default)]
struct Buffer {
    data: *const u8,
    size: usize,
}

#[repr(C)]
#[derive(Default)]
struct DeviceCache {
    data: *const u8,
    locations: Indices,
    num_rows: usize,
    width: usize,
    format: Format,
}

#[repr(C)]
struct DeviceTables {
    device: Buffer,
    host: Buffer,
    placements: Indices,
    weights_offsets: Indices,
    ids: Indices,
    sample_weights: *const u8,
    cache: DeviceCache,
    format: Format,
}

#[repr(C)]
struct DeviceBags {
    offsets: Indices,
    batch_size: usize,
    blocks_per_part: Divisor,
    bags_per_block: u32,
    parts_shift: u32,
    are_few: bool,
    take_mean: bool,
}

#[repr(C)]
struct PooledArgs {
    tables: DeviceTables,
    bags: DeviceBags,
    columns: DeviceColumns,
    output: DeviceFloats,
}

#[repr(C)]
struct UnpooledArgs {
    tables: DeviceTables,
    feature_offsets: Indices,
    output: DeviceFloats,
    dim: Divisor,
    rows_per_block: u32,
}

const _: () = assert!(size_of::<PooledArgs>() == 336);
const _: () = assert!(size_of::<UnpooledArgs>() == 280);

unsafe extern "C" {
    fn serrate_pooled_lookup(args: &PooledArgs, stream: Stream) -> Status;
    fn serrate_unpooled_lookup(args: &UnpooledArgs, stream: Stream) -> Status;
}

pub fn pool(
    gpu: i32,
    lookup: &Lookup,
    columns: FeatureColumns,
    pooling: Pooling,
    output: &mut Tensor,
) -> Result<()> {
    let Lookup { tables, bags, .. } = lookup;
    let total_bytes = columns.total_dim * tables.format.dtype().size();
    let workload = Workload {
        num_bags: bags.count(),
        num_ids: bags.ids.numel(),
        mean_row_bytes: total_bytes.div_ceil(bags.num_features),
    };
    let bags_per_block = workload.bags_per_block();
    let args = PooledArgs {
        tables: DeviceTables::of(lookup),
        bags: DeviceBags {
            offsets: Indices::of(bags.offsets),
            batch_size: bags.batch_size,
            blocks_per_part: bags.batch_size.div_ceil(bags_per_block).into(),
            bags_per_block: bags_per_block as u32,
            parts_shift: workload.parts_shift(),
            are_few: workload.are_few(),
            take_mean: pooling == Pooling::Mean,
        },
        columns: columns.on_device(),
        output: DeviceFloats::of(output, lookup.float_format()),
    };
    // SAFETY: `Lookup` has checked lengths, dtypes and devices, and the kernel checks the contents.
    unsafe { cuda::launch(gpu, serrate_pooled_lookup, &args) }
}

pub fn gather(gpu: i32, lookup: &Lookup, output: &mut Tensor) -> Result<()> {
    let (bags, dim) = (&lookup.bags, output.sizes()[1]);
    let args = UnpooledArgs {
        tables: DeviceTables::of(lookup),
        feature_offsets: Indices::of(bags.offsets).every(bags.batch_size, bags.num_features + 1),
        output: DeviceFloats::of(output, lookup.float_format()),
        dim: dim.into(),
        rows_per_block: super::plan::rows_per_block(bags.ids.numel(), dim) as u32,
    };
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_unpooled_lookup, &args) }
}

impl DeviceTables {
    fn of(Lookup { tables, bags, .. }: &Lookup) -> Self {
        let buffer = |rows: &Tensor| Buffer { data: rows.as_ptr(), size: rows.numel() };
        let cache = tables.cache.as_ref().map(|cache| DeviceCache {
            data: cache.rows.as_ptr(),
            locations: Indices::of(cache.locations),
            num_rows: cache.rows.sizes()[0],
            width: cache.rows.sizes()[1],
            format: cache.format,
        });
        Self {
            device: buffer(&tables.device),
            host: tables.host.as_deref().map(buffer).unwrap_or_default(),
            placements: tables.placements.map(Indices::of).unwrap_or_default(),
            weights_offsets: Indices::of(tables.weights_offsets),
            ids: Indices::of(bags.ids),
            sample_weights: tables.sample_weights.as_deref().map_or(ptr::null(), Tensor::as_ptr),
            cache: cache.unwrap_or_default(),
            format: tables.format,
        }
    }
}
