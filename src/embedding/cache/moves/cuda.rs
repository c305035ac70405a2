//! Launches `csrc/embedding/cache/moves.cu`.

use super::{Part, Store};
use crate::common::sort::Sort;
use crate::cuda::{self, Facts, Indices};
use crate::embedding::cache::Exchanges;
use crate::embedding::cache::tags::Tags;
use crate::embedding::tables::{Buffer, Format, RowSlots, Slots};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("embedding/cache/moves.cu");

/// This many bytes of leaving rows are set aside. Further rows leave before any arrives, at half
/// the bus's rate.
const MAX_BYTES_ASIDE: usize = 64 << 20;

/// The moves take half of the GPU, so that a training step on another stream goes on.
fn max_threads(gpu: i32) -> usize {
    Facts::of(gpu).scale(1 << 17)
}

impl CachedPart {
    fn of(store: &Store, part: &Part) -> Self {
        Self {
            features: Indices::of(&store.directory.features),
            first_rows: Indices::of(store.directory.first_rows),
            dim_offsets: Indices::of(store.directory.dim_offsets),
            starts: Indices::of(part.starts),
            tables: part.tables.buffers.device,
            cache: part.cache.matrix,
            seed: cuda::optional_input(store.seed),
            format: part.format,
        }
    }
}

pub fn write_back(gpu: i32, store: &Store, tags: &Tags) -> Result<()> {
    store.parts.iter().try_for_each(|part| {
        let args = WriteBackArgs {
            part: CachedPart::of(store, part),
            rows: Indices::of(tags.rows()),
            max_threads: max_threads(gpu),
        };
        // SAFETY: the kernel checks the directory's contents, and that each row is in its buffer.
        unsafe { cuda::launch(gpu, serrate_cache_write_back, &args) }
    })
}

pub(super) fn exchange(
    gpu: i32,
    store: &Store,
    exchanges: &Exchanges,
    commit: impl Fn() -> Result<()>,
) -> Result<()> {
    // `NO_ROW` has every bit set, and so comes last.
    let (rows, origins) = Sort::up_to(&exchanges.rows, store.num_rows() as u64).with_positions()?;
    let max_aside = MAX_BYTES_ASIDE / size_of::<f32>() / store.width.max(1);
    let sizes = [exchanges.locations.numel().min(max_aside), store.width];
    let mut aside = Tensor::empty(&sizes, DType::F32, Device::Cuda(gpu))?;
    let aside = Slots::of_output(&mut aside).matrix;
    let mut next = Tensor::empty(&[], DType::I64, Device::Cuda(gpu))?;
    commit()?;
    store.parts.iter().try_for_each(|part| {
        let args = ExchangeArgs {
            part: CachedPart::of(store, part),
            locations: Indices::of(&exchanges.locations),
            rows: Indices::of(&rows),
            origins: origins.as_ptr(),
            aside,
            next: next.as_mut_ptr(),
            max_threads: max_threads(gpu),
        };
        // SAFETY: the kernel checks as for a write-back, and the origin of each row is an exchange
        // with a location.
        unsafe { cuda::launch(gpu, serrate_cache_exchange, &args) }
    })
}
