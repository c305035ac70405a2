//! The twins of the structs in `csrc/embedding/cache/moves.cu`.

use std::ptr;

use super::{Moves, Store};
use crate::cuda::{self, Indices, Status, Stream};
use crate::embedding::backward::{NUM_PARTS, Storage};
use crate::error::Result;
use crate::torch::Tensor;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct CachedPart<'a> {
    tables: Storage<'a>,
    starts: Indices,
    cache: Storage<'a>,
}

#[repr(C)]
struct MovesArgs<'a> {
    locations: Indices,
    leaving: Indices,
    arriving: Indices,
    num_moves: Indices,
    features: Indices,
    first_rows: Indices,
    dim_offsets: Indices,
    parts: [CachedPart<'a>; NUM_PARTS],
    seed: *const u8,
    num_parts: u32,
    width: u32,
}

const _: () = assert!(size_of::<MovesArgs>() == 576);

unsafe extern "C" {
    fn serrate_cache_moves(args: &MovesArgs, stream: Stream) -> Status;
}

pub fn apply(gpu: i32, store: &Store, moves: Moves) -> Result<()> {
    let [locations, leaving, arriving, num_moves] = match moves {
        Moves::Exchange { locations, evicted, rows, num_rows } => {
            [locations, evicted, rows, num_rows].map(Some)
        }
        Moves::WriteBack(tags) => [None, Some(tags.rows()), None, None],
    }
    .map(Indices::optional);
    let mut parts = [CachedPart::default(); NUM_PARTS];
    for (number, part) in store.parts.iter().enumerate() {
        parts[number] =
            CachedPart { tables: part.tables, starts: Indices::of(part.starts), cache: part.cache };
    }
    let args = MovesArgs {
        locations,
        leaving,
        arriving,
        num_moves,
        features: Indices::of(&store.directory.features),
        first_rows: Indices::of(store.directory.first_rows),
        dim_offsets: Indices::of(store.directory.dim_offsets),
        parts,
        seed: store.seed.map_or(ptr::null(), Tensor::as_ptr),
        num_parts: store.parts.len() as u32,
        width: store.width as u32,
    };
    // SAFETY: each part has a row for every location, and the kernel checks the directory's contents.
    unsafe { cuda::launch(gpu, serrate_cache_moves, &args) }
}
