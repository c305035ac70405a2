//! Launches `csrc/common/sort.cu`.

use super::Sort;
use crate::cuda::{self, Facts, Indices, WithScratch};
use crate::error::Result;
use crate::torch::Tensor;

cuda::declarations!("common/sort.cu");

/// Lists up to this long count as short on an H100.
const MAX_SHORT_LIST: usize = 1 << 19;

/// How many keys count as fitting the L2 cache: 2^23 on an H100 or an H200.
fn max_cached_keys(facts: Facts) -> usize {
    1 << (facts.l2_bytes / size_of::<i32>()).max(1).ilog2()
}

pub fn sort(
    gpu: i32,
    sort: &Sort,
    values: Option<&Tensor>,
    sorted_keys: &mut Tensor,
    sorted_values: Option<&mut Tensor>,
) -> Result<()> {
    let is_wide = |tensor: &Tensor| tensor.dtype().size() == 8;
    let (facts, num_keys) = (Facts::of(gpu), sort.keys.numel());
    let args = SortArgs {
        keys: Indices::of(sort.keys),
        values: cuda::optional_input(values),
        begin_bit: sort.bits.start,
        end_bit: sort.bits.end,
        has_wide_keys: is_wide(sorted_keys),
        has_wide_values: sorted_values.as_deref().is_some_and(is_wide),
        is_short: num_keys <= facts.scale(MAX_SHORT_LIST),
        fits_l2: num_keys <= max_cached_keys(facts),
        sorted_keys: sorted_keys.as_mut_ptr(),
        sorted_values: cuda::optional_output(sorted_values),
    };
    // SAFETY: `Sort` has checked that all are on `gpu`, and have an entry for each key.
    unsafe { cuda::launch_with_scratch(gpu, serrate_sort, args) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cached_keys_follow_the_size_of_the_l2_cache() {
        let keys =
            |mebibytes: usize| max_cached_keys(Facts { l2_bytes: mebibytes << 20, ..Facts::H100 });
        assert_eq!([keys(6), keys(50), keys(60)], [1 << 20, 1 << 23, 1 << 23]);
    }
}
