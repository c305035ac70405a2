//! Launches `csrc/embedding/index/runs.cu`.

use super::Runs;
use crate::cuda::{self, Indices, MutableIndices, WithScratch};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/index/runs.cu");

pub fn find_runs(gpu: i32, keys: &Tensor, runs: &mut Runs) -> Result<()> {
    let args = RunsArgs {
        keys: Indices::of(keys),
        widened_keys: cuda::optional_output(runs.keys.as_mut()),
        values: MutableIndices::of(&mut runs.values),
        lengths: cuda::optional_output(runs.lengths.as_mut()),
        starts: cuda::optional_output(runs.starts.as_mut()),
        num_runs: runs.count.as_mut_ptr(),
    };
    // SAFETY: `Runs::of` has given every output its size and dtype, on `gpu`.
    unsafe { cuda::launch_with_scratch(gpu, serrate_runs, args) }
}
