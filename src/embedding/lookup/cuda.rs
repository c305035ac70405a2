//! The twins of the structs in `csrc/embedding/pooled.cu`, `unpooled.cu` and `tables.cuh`.

use super::plan::{self, DealByIds, Depth, Plan, Workload};
use super::{Lookup, Pooling};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, Status, Stream};
use crate::embedding::batch::BadIds;
use crate::embedding::buffer::Buffer;
use crate::embedding::columns::{DeviceColumns, FeatureColumns};
use crate::embedding::format::{DeviceFloats, Format};
use crate::embedding::segments::{DeviceSegments, Segments};
use crate::error::{Result, ensure};
use crate::torch::Tensor;

/// What only the modules' lookup has.
#[derive(Default)]
pub struct Extras<'a> {
    pub rows_per_table: Option<&'a Tensor>,
    pub segments: Option<Segments<'a>>,
    pub bad_ids: BadIds,
    pub faults: Faults,
}

/// Each is one int64 on the GPU, or null.
#[repr(C)]
#[derive(Default)]
pub struct Faults {
    pub count: *mut u8,
    pub alarm: *mut u8,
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
    rows_per_table: Indices,
    ids: Indices,
    sample_weights: *const u8,
    cache: DeviceCache,
    format: Format,
    bad_ids: BadIds,
}

#[repr(C)]
#[derive(Default)]
struct DeviceDealByIds {
    bag_multiple: Divisor,
    max_even_ids: usize,
    num_blocks: u32,
    min_blocks: u32,
    max_halvings: u32,
    blocks_per_id: f32,
}

#[repr(C)]
struct DeviceBags {
    offsets: Indices,
    segments: DeviceSegments,
    batch_size: usize,
    bags_per_block: Divisor,
    blocks_per_feature: Divisor,
    by_ids: DeviceDealByIds,
    num_features: u32,
    group_size: u32,
}

#[repr(C)]
struct PooledArgs {
    tables: DeviceTables,
    bags: DeviceBags,
    columns: DeviceColumns,
    output: DeviceFloats,
    faults: Faults,
    blocks_per_part: Divisor,
    parts_shift: u32,
    max_piece_bytes: u8,
    depth: Depth,
    take_mean: bool,
}

#[repr(C)]
struct UnpooledArgs {
    tables: DeviceTables,
    feature_offsets: Indices,
    offsets: Indices,
    output: DeviceFloats,
    faults: Faults,
    dim: Divisor,
    rows_per_block: u32,
}

const _: () = assert!(size_of::<PooledArgs>() == 552);
const _: () = assert!(size_of::<UnpooledArgs>() == 360);

unsafe extern "C" {
    fn serrate_pooled_lookup(args: &PooledArgs, stream: Stream) -> Status;
    fn serrate_unpooled_lookup(args: &UnpooledArgs, stream: Stream) -> Status;
}

pub fn pool(
    gpu: i32,
    lookup: &Lookup,
    columns: FeatureColumns,
    pooling: Pooling,
    output: DeviceFloats,
    Extras { rows_per_table, segments, bad_ids, faults }: Extras,
) -> Result<()> {
    let (Lookup { tables, bags, .. }, num_features) = (lookup, columns.num_features());
    let workload = Workload {
        num_features,
        batch_size: bags.count().div_ceil(num_features),
        num_segments: segments.map(|segments| segments.count()),
        num_ids: bags.ids.numel(),
        total_dim: columns.total_dim,
        element_bytes: tables.format.dtype().size(),
        is_general: tables.sample_weights.is_some() || tables.cache.is_some(),
    };
    let plan = workload.plan();
    let blocks_per_part = workload.blocks_per_part(&plan);
    let Plan { bags_per_block, by_ids, parts_shift, max_piece_bytes, depth } = plan;
    let num_blocks = blocks_per_part << parts_shift;
    ensure!(i32::try_from(num_blocks).is_ok(), "{} bags are too many for one call", bags.count());
    let args = PooledArgs {
        tables: DeviceTables::of(lookup, rows_per_table, bad_ids),
        bags: DeviceBags {
            offsets: Indices::of(bags.offsets),
            segments: segments.map(|segments| segments.on_device(num_features)).unwrap_or_default(),
            batch_size: bags.batch_size,
            bags_per_block: bags_per_block.into(),
            blocks_per_feature: workload.batch_size.div_ceil(bags_per_block).into(),
            by_ids: by_ids.map(DeviceDealByIds::of).unwrap_or_default(),
            num_features: num_features as u32,
            group_size: workload.group_size() as u32,
        },
        columns: columns.on_device(),
        output,
        faults,
        blocks_per_part: blocks_per_part.into(),
        parts_shift,
        max_piece_bytes: max_piece_bytes as u8,
        depth,
        take_mean: pooling == Pooling::Mean,
    };
    // SAFETY: `Lookup` has checked lengths, dtypes and devices, the plan covers the batch, and the
    // kernel checks the contents.
    unsafe { cuda::launch(gpu, serrate_pooled_lookup, &args) }
}

pub fn gather(gpu: i32, lookup: &Lookup, output: &mut Tensor, extras: Extras) -> Result<()> {
    let (bags, dim) = (&lookup.bags, output.sizes()[1]);
    let args = UnpooledArgs {
        tables: DeviceTables::of(lookup, extras.rows_per_table, extras.bad_ids),
        feature_offsets: Indices::of(bags.offsets).every(bags.batch_size, bags.num_features + 1),
        offsets: Indices::of(bags.offsets),
        output: DeviceFloats::of(output, lookup.float_format()),
        faults: extras.faults,
        dim: dim.into(),
        rows_per_block: plan::rows_per_block(dim) as u32,
    };
    // SAFETY: as above.
    unsafe { cuda::launch(gpu, serrate_unpooled_lookup, &args) }
}

impl DeviceDealByIds {
    fn of(deal: DealByIds) -> Self {
        Self {
            bag_multiple: deal.bag_multiple.into(),
            max_even_ids: deal.max_even_ids,
            num_blocks: deal.num_blocks as u32,
            min_blocks: deal.min_blocks as u32,
            max_halvings: deal.max_halvings,
            blocks_per_id: deal.blocks_per_id,
        }
    }
}

impl DeviceTables {
    fn of(
        Lookup { tables, bags, .. }: &Lookup,
        rows_per_table: Option<&Tensor>,
        bad_ids: BadIds,
    ) -> Self {
        let cache = tables.cache.as_ref().map(|cache| DeviceCache {
            data: cache.rows.as_ptr(),
            locations: Indices::of(cache.locations),
            num_rows: cache.rows.sizes()[0],
            width: cache.rows.sizes()[1],
            format: cache.format,
        });
        Self {
            device: Buffer::of(&tables.device),
            host: tables.host.as_deref().map(Buffer::of).unwrap_or_default(),
            placements: Indices::optional(tables.placements),
            weights_offsets: Indices::of(tables.weights_offsets),
            rows_per_table: Indices::optional(rows_per_table),
            ids: Indices::of(bags.ids),
            sample_weights: cuda::optional_input(tables.sample_weights.as_deref()),
            cache: cache.unwrap_or_default(),
            format: tables.format,
            bad_ids,
        }
    }
}
