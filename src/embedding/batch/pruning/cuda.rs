//! Launches `csrc/embedding/batch/pruned_rows.cu`.

use super::{Bags, Pruning};
use crate::cuda::{self, Indices, MutableIndices};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/batch/pruned_rows.cu");

pub fn rows(gpu: i32, pruning: Pruning, bags: Bags, rows: &mut Tensor) -> Result<()> {
    let args = PrunedRowsArgs {
        ids: Indices::of(bags.ids),
        feature_offsets: Indices::of(bags.offsets).every(bags.batch_size, bags.num_features + 1),
        pruning,
        rows: MutableIndices::of(rows),
    };
    // SAFETY: all is on `gpu`, each feature has its bounds, and the kernel checks the contents.
    unsafe { cuda::launch(gpu, serrate_pruned_rows, &args) }
}
