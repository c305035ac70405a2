//! Launches the sorts of `csrc/common/sort/`.

use super::{ByTable, Sort};
use crate::cuda::{self, Facts, Indices, MutableIndices, WithScratch};
use crate::error::Result;
use crate::torch::{DType, Tensor};

cuda::declarations!("common/sort/radix.cu");
cuda::declarations!("common/sort/ranks.cu");
cuda::declarations!("common/sort/segments.cuh");
cuda::declarations!("common/sort/starts.cu");

/// Lists up to this long count as short on an H100.
const MAX_SHORT_LIST: usize = 1 << 19;

/// How many keys count as fitting the L2 cache: 2^23 on an H100 or an H200.
fn max_cached_keys(facts: Facts) -> usize {
    1 << (facts.l2_bytes / size_of::<i32>()).max(1).ilog2()
}

impl ByTable {
    /// Whether ranking is sooner done than two passes of the radix sort.
    fn are_few(&self, num_keys: usize) -> bool {
        const MAX_COMPARISONS: usize = 1 << 25;
        num_keys <= MAX_RANKED_KEYS && num_keys * num_keys / self.starts.len() <= MAX_COMPARISONS
    }

    /// Returns the segments and their bits, if those save a pass. This ignores the GPU's facts,
    /// because it decides where each `no_key` goes, and so the order of the backward pass's sums.
    fn segments(&self, num_keys: usize, all_bits: u32) -> Option<(SortSegments, u32)> {
        /// For fewer keys, a pass takes little longer than it takes to make the tiles.
        const MIN_KEYS: usize = 1 << 20;
        /// With fewer keys in each, most of a segment's tile would be empty.
        const MIN_MEAN_SIZE: usize = 4096;
        let (count, bits) = (self.starts.len(), usize::BITS - self.max_rows.leading_zeros());
        let pays = bits.div_ceil(MAX_DIGIT_BITS) < all_bits.div_ceil(MAX_DIGIT_BITS)
            && num_keys >= MIN_KEYS
            && count <= MAX_SORT_SEGMENTS.min(num_keys / MIN_MEAN_SIZE);
        let (starts, lowest_keys, missing_key) = (self.starts, self.first_keys, self.no_key as u32);
        pays.then_some((SortSegments { starts, lowest_keys, missing_key }, bits))
    }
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
    let tables = sort.tables.filter(|_| sort.keys.dtype() == DType::I32);
    let are_packed = sort.keys.is_contiguous() && sort.keys.as_ptr().addr().is_multiple_of(16);
    let sorted_values = match (values, sorted_values) {
        (Some(values), Some(sorted))
            if are_packed && tables.is_some_and(|it| it.are_few(num_keys)) =>
        {
            return rank(gpu, (sort.keys, values), (sorted_keys, sorted));
        }
        (_, sorted_values) => sorted_values,
    };
    let segments = tables.and_then(|tables| tables.segments(num_keys, sort.bits.end));
    let (segments, end_bit) = segments.unwrap_or((SortSegments::default(), sort.bits.end));
    let args = SortArgs {
        keys: Indices::of(sort.keys),
        values: cuda::optional_input(values),
        segments,
        begin_bit: sort.bits.start,
        end_bit,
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

fn rank(
    gpu: i32,
    (keys, values): (&Tensor, &Tensor),
    (sorted_keys, sorted_values): (&mut Tensor, &mut Tensor),
) -> Result<()> {
    let args = RankSortArgs {
        keys: keys.as_ptr(),
        values: values.as_ptr(),
        size: keys.numel() as u32,
        has_wide_values: values.dtype().size() == 8,
        sorted_keys: sorted_keys.as_mut_ptr(),
        sorted_values: sorted_values.as_mut_ptr(),
    };
    // SAFETY: all are contiguous on `gpu`, with an entry for each key. No rank reaches their number.
    unsafe { cuda::launch(gpu, serrate_rank_sort, &args) }
}

pub fn find_starts(gpu: i32, keys: &Tensor, starts: &mut Tensor) -> Result<()> {
    let args = StartsArgs { keys: Indices::of(keys), starts: MutableIndices::of(starts) };
    // SAFETY: both lists are on `gpu`.
    unsafe { cuda::launch(gpu, serrate_find_starts, &args) }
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
