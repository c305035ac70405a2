//! The codecs, and the maps of pruned tables, on `tch::Tensor`.

use tch::Tensor;

use crate::embedding::batch::pruning;
use crate::embedding::quantize::codecs;
use crate::torch::tch::expose;

expose! {
    /// Quantises each row to packed codes of 2, 4 or 8 bits, and a float16 scale and bias.
    #[doc(alias = "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf")]
    #[doc(alias = "FloatToFusedNBitRowwiseQuantizedSBHalf")]
    fn float_to_fused_nbit_rowwise(input: &Tensor, bit_rate: i64) -> Tensor =
        codecs::to_integers(input, bit_rate);

    /// Decodes such rows to float32 (`output_dtype` 0), float16 (1) or bfloat16 (5).
    #[doc(alias = "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf")]
    #[doc(alias = "FusedNBitRowwiseQuantizedSBHalfToFloat")]
    fn fused_nbit_rowwise_to_float(input: &Tensor, bit_rate: i64, output_dtype: i64, scale_bias_last: bool)
        -> Tensor = codecs::from_integers(input, bit_rate, output_dtype, scale_bias_last);

    /// Rounds each value to a float of eight bits, whose size is at most `max_pos`.
    #[doc(alias = "FloatToHFP8Quantized")]
    fn float_to_hfp8(input: &Tensor, ebits: i64, exponent_bias: i64, max_pos: f64) -> Tensor =
        codecs::to_hfp8(input, ebits, exponent_bias, max_pos);

    /// Decodes floats of eight bits to float32.
    #[doc(alias = "HFP8QuantizedToFloat")]
    fn hfp8_to_float(input: &Tensor, ebits: i64, exponent_bias: i64) -> Tensor =
        codecs::from_hfp8(input, ebits, exponent_bias);

    /// Scales each row to floats of eight bits, for activations if `forward`, and else gradients.
    #[doc(alias = "FloatToFP8RowwiseQuantized")]
    fn float_to_fp8_rowwise(t: &Tensor, forward: bool) -> Tensor = codecs::to_scaled_fp8(t, forward);

    /// Decodes such rows, whose widths have been padded to a multiple of 4.
    #[doc(alias = "FP8RowwiseQuantizedToFloat")]
    fn fp8_rowwise_to_float(input: &Tensor, forward: bool, output_dtype: i64) -> Tensor =
        codecs::from_scaled_fp8(input, forward, output_dtype);

    /// Rounds to floats of four bits, in groups that share a power of two.
    fn float_to_mx4(input: &Tensor, group_size: i64, rounding_mode: i64) -> Tensor =
        codecs::to_mx4(input, group_size, rounding_mode);

    /// Decodes such groups.
    fn mx4_to_float(input: &Tensor, group_size: i64, output_dtype: i64) -> Tensor =
        codecs::from_mx4(input, group_size, output_dtype);

    /// Returns each id's row in its pruned table, or -1. The maps have the row of every id.
    fn pruned_array_lookup(indices: &Tensor, offsets: &Tensor, maps: &Tensor, map_offsets: &Tensor)
        -> Tensor = pruning::look_up_in_array(indices, offsets, maps, map_offsets);

    /// Does the same with hashed maps, `[slots, 2]`.
    fn pruned_hashmap_lookup(indices: &Tensor, offsets: &Tensor, maps: &Tensor, map_offsets: &Tensor)
        -> Tensor = pruning::look_up_hashed(indices, offsets, maps, map_offsets);

    /// Puts ids with their rows into hashed maps, which begin full of -1. It waits for the GPU.
    fn pruned_hashmap_insert(
        indices: &Tensor,
        rows: &Tensor,
        offsets: &Tensor,
        maps: &mut Tensor,
        map_offsets: &Tensor,
    ) -> () = pruning::insert(indices, rows, offsets, maps, map_offsets);
}
