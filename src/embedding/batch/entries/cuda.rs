//! Launches `csrc/embedding/batch/entries.cu`.

use super::{Entries, GradientLayout};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Facts, Indices};
use crate::embedding::batch::{BadIds, Batch, PoolingMode, Segments, VariableBatch};
use crate::embedding::tables::Table;
use crate::error::Result;
use crate::torch::{DType, Tensor};

cuda::declarations!("embedding/batch/entries.cu");

pub fn entries(
    gpu: i32,
    batch: &Batch,
    gradient: GradientLayout,
    sample_weights: Option<&Tensor>,
    wanted: Option<&Tensor>,
    entries: &mut Entries,
) -> Result<()> {
    let args = EntriesArgs {
        ids: Indices::of(batch.bags.ids),
        offsets: Indices::of(batch.bags.offsets),
        dim_offsets: Indices::of(batch.tables.dim_offsets),
        tables: batch.tables.feature_list(),
        wanted: Indices::optional(wanted),
        variable: batch.segments.map(Segments::on_device).unwrap_or_default(),
        batch_size: batch.bags.batch_size.into(),
        sample_weights: cuda::optional_input(sample_weights),
        has_factors: entries.borrowed().has_factors(),
        has_wide_keys: entries.keys.dtype() == DType::I64,
        keys: entries.keys.as_mut_ptr(),
        sources: entries.sources.as_mut_ptr(),
        no_key: batch.tables.no_key,
        gradient_stride: gradient.stride,
        vector_shift: gradient.vector_width.ilog2(),
        num_multiprocessors: Facts::of(gpu).multiprocessors as u32,
        pooling: batch.pooling,
        bad_ids: batch.bad_ids,
    };
    // SAFETY: all are on `gpu`, with an entry for each id or feature. The kernel checks contents.
    unsafe { cuda::launch(gpu, serrate_entries, &args) }
}
