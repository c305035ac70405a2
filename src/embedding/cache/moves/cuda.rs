//! The twins of the structs in `csrc/embedding/cache/moves.cu`.

use super::{Part, Store};
use crate::common::sort::Sort;
use crate::cuda::{self, Indices, Status, Stream};
use crate::embedding::backward::Storage;
use crate::embedding::cache::assign::Exchanges;
use crate::embedding::cache::tags::Tags;
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

/// Of the rows that wait to leave. Further ones leave before any arrives, at half the bus's rate.
const MAX_BYTES_ASIDE: usize = 64 << 20;

#[repr(C)]
struct CachedPart<'a> {
    features: Indices,
    first_rows: Indices,
    dim_offsets: Indices,
    starts: Indices,
    tables: Storage<'a>,
    cache: Storage<'a>,
    seed: *const u8,
    width: u32,
}

#[repr(C)]
struct WriteBackArgs<'a> {
    part: CachedPart<'a>,
    rows: Indices,
}

#[repr(C)]
struct ExchangeArgs<'a> {
    part: CachedPart<'a>,
    locations: Indices,
    rows: Indices,
    origins: *const u8,
    aside: Storage<'a>,
    next: *mut u8,
}

const _: () = assert!(size_of::<WriteBackArgs>() == 256 && size_of::<ExchangeArgs>() == 344);

unsafe extern "C" {
    fn serrate_cache_write_back(args: &WriteBackArgs, stream: Stream) -> Status;
    fn serrate_cache_exchange(args: &ExchangeArgs, stream: Stream) -> Status;
}

impl<'a> CachedPart<'a> {
    fn of(store: &Store, part: &Part<'a>) -> Self {
        Self {
            features: Indices::of(&store.directory.features),
            first_rows: Indices::of(store.directory.first_rows),
            dim_offsets: Indices::of(store.directory.dim_offsets),
            starts: Indices::of(part.starts),
            tables: part.tables,
            cache: part.cache,
            seed: cuda::optional_input(store.seed),
            width: store.width as u32,
        }
    }
}

pub fn write_back(gpu: i32, store: &Store, tags: &Tags) -> Result<()> {
    store.parts.iter().try_for_each(|part| {
        let args =
            WriteBackArgs { part: CachedPart::of(store, part), rows: Indices::of(tags.rows()) };
        // SAFETY: the kernel checks the directory's contents, and that each row is in its buffer.
        unsafe { cuda::launch(gpu, serrate_cache_write_back, &args) }
    })
}

pub fn exchange(
    gpu: i32,
    store: &Store,
    exchanges: &Exchanges,
    commit: impl Fn() -> Result<()>,
) -> Result<()> {
    // `NO_ROW` has every bit set, and so comes last.
    let (rows, origins) = Sort::up_to(&exchanges.rows, store.num_rows() as u64).with_positions()?;
    let num_aside =
        (exchanges.locations.numel() * store.width).min(MAX_BYTES_ASIDE / size_of::<f32>());
    let mut aside = Tensor::empty(&[num_aside], DType::F32, Device::Cuda(gpu))?;
    let aside = Storage::of_output(&mut aside)?;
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
        };
        // SAFETY: as above, and the origin of each row is an exchange with a location.
        unsafe { cuda::launch(gpu, serrate_cache_exchange, &args) }
    })
}
