//! Launches `csrc/embedding/batch/means.cu`.

use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices};
use crate::embedding::batch::{Bags, IdRule, IdRules};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("embedding/batch/means.cu");

pub fn factors(
    gpu: i32,
    bags: Bags,
    is_mean: &Tensor,
    rules: &IdRules,
    factors: &mut Tensor,
) -> Result<()> {
    let args = MeansArgs {
        ids: Indices::of(bags.ids),
        offsets: Indices::of(bags.offsets),
        is_mean: Indices::of(is_mean),
        rules: rules.on_device(),
        batch_size: bags.batch_size.into(),
        factors: factors.as_mut_ptr(),
    };
    // SAFETY: all are on `gpu`, each id has a factor, and the kernel clamps the offsets.
    unsafe { cuda::launch(gpu, serrate_means, &args) }
}
