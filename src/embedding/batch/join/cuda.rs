//! Launches `csrc/embedding/batch/join.cu`.

use super::{Join, Joined};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices};
use crate::embedding::batch::IdRule;
use crate::error::Result;
use crate::list;

cuda::declarations!("embedding/batch/join.cu");

pub(super) fn join(gpu: i32, join: &Join, (ids, offsets, are_unsound): &mut Joined) -> Result<()> {
    let features = list::of(join.features.iter().map(|feature| JoinedFeature {
        ids: Indices::of(&feature.ids),
        offsets: Indices::optional(feature.offsets),
        base: feature.base as usize,
        bag_length: feature.bag_length,
        first_id: feature.first_id,
        is_unsound: false,
    }))?;
    let mut uploaded = cuda::upload_structs(&features, gpu)?;
    let args = JoinArgs {
        features: uploaded.as_mut_ptr().cast(),
        num_features: features.len(),
        batch_size: join.batch_size.into(),
        ids: MutableIndices::of(ids),
        offsets: offsets.as_mut_ptr(),
        flag: join.flag.as_target(),
        padding: join.padding.unwrap_or_default(),
        has_padding: join.padding.is_some(),
        rules: join.rules.on_device(),
        are_unsound: cuda::optional_output(are_unsound.as_mut()),
    };
    // SAFETY: all are on `gpu`, the outputs have room for every feature, and the kernels check the
    // offsets.
    unsafe { cuda::launch(gpu, serrate_join, &args) }
}
