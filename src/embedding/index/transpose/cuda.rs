//! Launches `csrc/embedding/index/transpose.cu`.

use super::Origins;
use crate::common::divisor::Divisor;
use crate::cuda::{self, Facts, Indices, MutableIndices};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/index/transpose.cu");

pub(super) fn linearize(
    gpu: i32,
    origins: &Origins,
    rows: &mut Tensor,
    infos: &mut Tensor,
) -> Result<()> {
    let args = LinearizeArgs {
        ids: Indices::of(origins.bags.ids),
        offsets: Indices::of(origins.bags.offsets),
        first_rows: Indices::of(origins.first_rows),
        bag_infos: Indices::optional(origins.bag_infos.map(|(infos, _)| infos)),
        rows: MutableIndices::of(rows),
        infos: MutableIndices::of(infos),
        batch_size: origins.bags.batch_size.into(),
        info_stride: origins.info_stride,
        feature_shift: origins.bag_infos.map_or(0, |(_, shift)| shift),
        num_multiprocessors: Facts::of(gpu).multiprocessors as u32,
        info: origins.info,
    };
    // SAFETY: lengths, dtypes and devices have been checked, and the kernel checks the contents.
    unsafe { cuda::launch(gpu, serrate_linearize, &args) }
}
