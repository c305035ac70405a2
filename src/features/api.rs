//! The feature ops on `tch::Tensor`.

use tch::Tensor;

use super::{bucketize, decimal, hash, ids, multi_hash, number_mask, string_mask};
use crate::torch::tch::expose;

expose! {
    /// Counts, for each float value, the sorted boundaries of its column that are not above it.
    fn fused_bucketized(values: &[&Tensor], boundaries: &[&Tensor]) -> Vec<Tensor> =
        bucketize::bucketize(values, boundaries);

    /// Each id modulo its column's modulus, both read as `u64`.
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
}
