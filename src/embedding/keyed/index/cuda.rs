//! Launches `csrc/embedding/keyed/index.cu`.

use super::{Index, KeyIndex, Slot};
use crate::cuda::{self, Indices};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/keyed/index.cu");

pub fn find(gpu: i32, index: Index, ids: &Tensor, rows: &mut Tensor) -> Result<()> {
    let args = FindArgs { index: index.raw, ids: Indices::of(ids), rows: rows.as_mut_ptr() };
    // SAFETY: all are on `gpu`, and each id has a row.
    unsafe { cuda::launch(gpu, serrate_keyed_find, &args) }
}

pub fn insert(gpu: i32, index: Index, entries: &Tensor) -> Result<()> {
    let (index, num_entries) = (index.raw, entries.sizes()[0]);
    let args = InsertArgs { index, entries: entries.as_ptr().cast(), num_entries };
    // SAFETY: both are aligned slots on `gpu`.
    unsafe { cuda::launch(gpu, serrate_keyed_insert, &args) }
}
