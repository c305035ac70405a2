//! Launches the kernels of `csrc/embedding/lookup/`.

use super::Lookup;
use super::plan::{self, BagAssignment, Depth, Plan, Tuning, Workload};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Facts, Indices};
use crate::embedding::batch::pruning::Pruning;
use crate::embedding::batch::{
    BadIds, FaultCounter, FeatureColumns, PooledColumns, PoolingMode, Segments,
};
use crate::embedding::tables::{
    FeatureTables, OutputMatrix, RowSlots, ServedLayout, ServedTables, Slots,
};
use crate::error::{Result, ensure};
use crate::torch::{InPlace, Tensor};

cuda::declarations!("embedding/lookup/pooled.cu");
cuda::declarations!("embedding/lookup/pooled.cuh");
cuda::declarations!("embedding/lookup/pooled_served.cu");
cuda::declarations!("embedding/lookup/sources.cuh");
cuda::declarations!("embedding/lookup/unpooled.cu");

/// A block of the unpooled kernel copies about this many.
const UNPOOLED_ELEMENTS_PER_BLOCK: usize = 2048;

/// Clears the caller's count. The kernel counts there, unless the op has a zeroed count of its own.
pub fn fault_counter(
    gpu: i32,
    own_count: Option<&mut Tensor>,
    count: Option<&InPlace>,
    flag: Option<&InPlace>,
) -> Result<FaultCounter> {
    if let Some(count) = count {
        // SAFETY: it is one int64 on this GPU.
        unsafe { cuda::clear(gpu, count.as_target(), size_of::<i64>()) }?;
    }
    let flag = cuda::optional_in_place(count.and(flag));
    Ok(FaultCounter {
        count: own_count.map_or(cuda::optional_in_place(count), Tensor::as_mut_ptr),
        flag,
    })
}

pub(super) fn pool(
    gpu: i32,
    lookup: &Lookup,
    columns: PooledColumns,
    pooling: PoolingMode,
    output: OutputMatrix,
    faults: FaultCounter,
) -> Result<()> {
    let (Lookup { bags, segments, .. }, num_features) = (lookup, columns.num_features());
    let is_served = lookup.weights.served.is_some();
    let workload = Workload {
        num_features,
        batch_size: bags.count().div_ceil(num_features),
        num_segments: segments.map(|segments| segments.count()),
        num_ids: bags.ids.numel(),
        total_dim: columns.total_dim,
        // A thread adds eight columns of a served row, as it does of float16.
        element_bytes: if is_served { 2 } else { lookup.weights.format.dtype().size() },
        is_general: !is_served && (lookup.sample_weights.is_some() || lookup.cache.is_some()),
    };
    let Plan {
        bags_per_block,
        blocks_per_tile,
        tiles_shift,
        depth,
        num_extra_blocks,
        max_even_cost,
    } = workload.plan(&Tuning::H200, Facts::of(gpu), plan::forced());
    let num_blocks = blocks_per_tile << tiles_shift;
    ensure!(i32::try_from(num_blocks).is_ok(), "{} bags are too many for one call", bags.count());
    let args = PooledArgs {
        sources: Sources::of(lookup),
        bags: BagAssignment {
            offsets: Indices::of(bags.offsets),
            variable: segments.map(Segments::on_device).unwrap_or_default(),
            batch_size: bags.batch_size,
            bags_per_block: bags_per_block.into(),
            blocks_per_feature: workload.batch_size.div_ceil(bags_per_block).into(),
            num_features: num_features as u32,
            num_extra_blocks: num_extra_blocks as u32,
            max_even_cost,
        },
        columns: columns.on_device(),
        output,
        faults,
        blocks_per_tile: blocks_per_tile.into(),
        tiles_shift,
        depth,
        take_mean: pooling == PoolingMode::Mean,
    };
    let launcher = if is_served { serrate_pooled_served_lookup } else { serrate_pooled_lookup };
    // SAFETY: `Lookup` has checked lengths, dtypes and devices, the plan covers the batch, and the
    // kernel checks the contents.
    unsafe { cuda::launch(gpu, launcher, &args) }
}

pub(super) fn gather(
    gpu: i32,
    lookup: &Lookup,
    output: &mut Tensor,
    faults: FaultCounter,
) -> Result<()> {
    let (bags, dim) = (&lookup.bags, output.sizes()[1]);
    let args = UnpooledArgs {
        sources: Sources::of(lookup),
        feature_offsets: Indices::of(bags.offsets).every(bags.batch_size, bags.num_features + 1),
        offsets: Indices::of(bags.offsets),
        output: OutputMatrix::of(output, lookup.float_format()),
        faults,
        dim: dim.into(),
        rows_per_block: (UNPOOLED_ELEMENTS_PER_BLOCK / dim).clamp(1, MAX_ROWS_PER_BLOCK) as u32,
    };
    // SAFETY: `Lookup` has checked lengths, dtypes and devices, and the kernel checks the contents.
    unsafe { cuda::launch(gpu, serrate_unpooled_lookup, &args) }
}

impl Sources {
    fn of(lookup: &Lookup) -> Self {
        let (cache, (maps, num_ids)) =
            (lookup.cache.as_ref(), lookup.pruning.as_ref().map(|it| (&it.0, it.1)).unzip());
        Self {
            tables: lookup.weights.on_device(),
            ids: Indices::of(lookup.bags.ids),
            sample_weights: cuda::optional_input(lookup.sample_weights.as_deref()),
            cache: cache
                .map(|cache| Slots::to_read(&cache.rows, cache.format).matrix)
                .unwrap_or_default(),
            cache_locations: Indices::optional(cache.map(|cache| cache.locations)),
            bad_ids: lookup.bad_ids,
            repairs_faults: lookup.repairs_faults,
            served: lookup.weights.served.as_ref().map(ServedTables::on_device).unwrap_or_default(),
            pruning: maps.map(|maps| maps.on_device(lookup.bags.num_features)).unwrap_or_default(),
            num_ids: Indices::optional(num_ids),
        }
    }
}
