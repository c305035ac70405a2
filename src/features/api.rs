//! The feature ops on `tch::Tensor`.

use tch::Tensor;

use super::{
    bucketize, cross, cutoff, decimal, hash, ids, merge, multi_hash, number_mask, partition,
    string_mask,
};
use crate::torch::tch::expose;

expose! {
    /// Counts, for each float value, the sorted boundaries of its column that are not above it.
    #[doc(alias = "bucketize_op")]
    fn fused_bucketized(values: &[&Tensor], boundaries: &[&Tensor]) -> Vec<Tensor> =
        bucketize::bucketize(values, boundaries);

    /// Each id modulo its column's modulus, both read as `u64`.
    #[doc(alias = "uint64_mod")]
    fn fused_uint64_mod(values: &[&Tensor], mods: &[i64]) -> Vec<Tensor> =
        ids::modulo_by_list(values, mods);

    /// Concatenates all ids, and replaces the top 12 bits of each with its column's table id.
    fn ids_encode(ids: &[&Tensor], table_ids: &[i64]) -> Tensor =
        ids::encode_by_list(ids, table_ids);

    /// Computes `id * mul mod prime mod buckets` for each hash of each input, input by input.
    fn fused_multi_hash(
        inputs: &[&Tensor], muls: &[&Tensor], primes: &[&Tensor], bucket_nums: &[&Tensor],
    ) -> Vec<Tensor> = multi_hash::multi_hash::<false>(inputs, muls, primes, bucket_nums);

    /// Prints each column's values as decimal strings, and returns their int8 bytes and offsets.
    fn fused_int64_to_string_int8(inputs: &[&Tensor]) -> (Vec<Tensor>, Vec<Tensor>) =
        decimal::to_string(inputs);

    /// The bits of each string's `"farm"`, `"ev_farm"`, `"murmur"`, `"djb2"` or `"sdbm"` hash.
    ///
    /// ```
    /// use tch::Tensor;
    ///
    /// let (bytes, offsets) = (Tensor::from_slice(&[104_i8, 105]), Tensor::from_slice(&[0, 2]));
    /// let hashes = serrate::features::fused_hash(&[&bytes], &[&offsets], "djb2")?;
    /// assert_eq!(hashes[0].int64_value(&[0]), (5381 * 33 + 104) * 33 + 105);
    /// # Ok::<(), serrate::Error>(())
    /// ```
    fn fused_hash(bytes: &[&Tensor], offsets: &[&Tensor], hash_type: &str) -> Vec<Tensor> =
        hash::hash(bytes, offsets, hash_type);

    /// Gives 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.
    fn fused_string_mask(
        inputs: &[&Tensor], offsets: &[&Tensor], masks: &[&[&str]],
    ) -> Vec<Tensor> = string_mask::mask(inputs, offsets, masks);

    /// Gives 0.0 where a value equals one of its column's masks, and 1.0 elsewhere. The masks are
    /// converted to the values' dtype first.
    fn fused_number_mask(inputs: &[&Tensor], masks: &[&[f64]]) -> Vec<Tensor> =
        number_mask::mask(inputs, masks);

    /// Keeps at most `keep_lengths[i]` values in each row of column `i`, the last if its drop side
    /// is true. Returns every column's values, then their offsets, then how many values each row has
    /// lost, and then how many it lacks. It waits for the GPU.
    #[doc(alias = "fused_ragged_cutoff")]
    #[doc(alias = "fused_ragged_cutoff_2D")]
    fn fused_ragged_cutoff_2d(
        values: &[&Tensor], offsets: &[&Tensor], keep_lengths: &Tensor, drop_sides: &Tensor,
    ) -> Vec<Tensor> = cutoff::one_level(values, offsets, keep_lengths, drop_sides, drop_sides);

    /// Cuts or pads each sequence of column `i` to `keep_lengths[i]` inner rows, on the left where a
    /// side is true. Returns every column's values, then their outer and then their inner offsets.
    /// It waits for the GPU.
    #[doc(alias = "fused_ragged_cutoff_3D")]
    fn fused_ragged_cutoff_3d(
        values: &[&Tensor], outer: &[&Tensor], inner: &[&Tensor], keep_lengths: &Tensor,
        drop_sides: &Tensor, pad_sides: &Tensor,
    ) -> Vec<Tensor> = cutoff::two_levels(values, outer, inner, keep_lengths, drop_sides, pad_sides);

    /// Hashes each pair of a row's distinct ids, and returns the hashes, their offsets and the
    /// products of the weights. It waits for the GPU.
    fn feature_cross_ragged(
        x_value: &Tensor, x_offsets: &Tensor, x_weight: &Tensor, y_value: &Tensor,
        y_offsets: &Tensor, y_weight: &Tensor,
    ) -> (Tensor, Tensor, Tensor) =
        cross::cross(x_value, x_offsets, x_weight, y_value, y_offsets, y_weight);

    /// The offsets of all columns' rows, in values of which column `i` has `max_value[i]`.
    fn merge_offsets(offsets: &[&Tensor], max_value: &Tensor) -> Tensor =
        merge::merge(offsets, max_value);

    /// The distinct ids part by part, each part's count, and each id's place among them. It waits
    /// for the GPU.
    fn ids_partition(ids: &Tensor, num_parts: i64) -> (Tensor, Tensor, Tensor) =
        partition::partition(ids, num_parts);
}
