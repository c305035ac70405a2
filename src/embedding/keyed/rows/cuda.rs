//! Launches `csrc/embedding/keyed/rows.cu`.

use std::iter;

use super::Search;
use crate::cuda::{self, Facts, Indices, MutableIndices, WARP_SIZE};
use crate::embedding::batch::IdRule;
use crate::embedding::keyed::misses::{Misses, Scratch};
use crate::embedding::keyed::tables::KeyedTable;
use crate::error::Result;
use crate::list;
use crate::torch::Tensor;

cuda::declarations!("embedding/keyed/rows.cu");

pub(super) fn rows(gpu: i32, search: &Search, rows: &mut Tensor) -> Result<()> {
    let Search { tables, bags, .. } = search;
    // An extra descriptor of zeros begins with the count of the misses, which saves a launch.
    // SAFETY: zeros are valid for its numbers, its pointers and its format.
    let zeros = unsafe { std::mem::zeroed() };
    let descriptors = list::collect(iter::once(zeros).chain(tables.iter().map(|it| it.raw)))?;
    let mut uploaded = cuda::upload_structs::<KeyedTable>(&descriptors, gpu)?;
    let mut args = KeyedRowsArgs {
        ids: Indices::of(bags.ids),
        starts: Indices::of(bags.offsets).every(bags.batch_size, bags.num_features),
        rules: search.rules.on_device(),
        are_unsound: cuda::optional_input(search.are_unsound.as_deref()),
        tables: uploaded.as_ptr().cast::<KeyedTable>().wrapping_add(1),
        num_tables: tables.len(),
        step: cuda::optional_input(search.step),
        rows: MutableIndices::of(rows),
        ..Default::default()
    };

    let (num_ids, num_tallies) = (bags.ids.numel(), bags.num_features.max(tables.len()));
    let (num_words, num_blocks) = (num_ids.div_ceil(WARP_SIZE), Facts::of(gpu).multiprocessors);
    let sizes = [num_tallies * size_of::<Tally>(), 4 * num_words, 4 * num_words, 4 * num_blocks];
    let mut scratch = search.admits.then(|| Scratch::new(gpu, num_ids, &sizes)).transpose()?;
    if let Some(scratch) = &mut scratch {
        args.misses = scratch.misses(gpu, num_ids, uploaded.as_mut_ptr());
        args.tallies = scratch.take(num_tallies);
        [args.marks, args.ranks, args.totals] =
            [num_words, num_words, num_blocks].map(|len| scratch.take::<u32>(len).cast());
    }
    // SAFETY: all are on `gpu`, and have been checked. The kernels trust no word of an index.
    unsafe { cuda::launch(gpu, serrate_keyed_rows, &args) }
}
