//! The indexer's ops on `tch::Tensor`.

use tch::Tensor;

use crate::torch::tch::expose;

expose! {
    /// Joins bfloat16 `pe [..., P]` and `nope [..., 128 - P]`, and quantises each of the `M` rows.
    ///
    /// Returns `out`, float8_e4m3fn `[M, 128]`, and `scale`, float32 `[M, 1]`, whose product
    /// approximates the input. With `use_ue8m0`, each scale is rounded up to a power of two.
    fn fused_cat_fp8(pe: &Tensor, nope: &Tensor, use_ue8m0: bool) -> (Tensor, Tensor) =
        super::to_fp8(pe, nope, use_ue8m0);

    /// The same for FP4: int8 `[M, 64]` with two codes in each byte, and int32 `[M, 1]` with the
    /// exponent of each 32 columns' scale in each byte.
    fn fused_cat_fp4(pe: &Tensor, nope: &Tensor) -> (Tensor, Tensor) = super::to_fp4(pe, nope);

    /// Copies the first tokens' keys and scales to their slots, which count the cache's bytes. It
    /// skips a token with a negative slot.
    fn indexer_k_cache_scatter_op(
        k_fp8: &Tensor, k_scale: &Tensor, k_cache: &mut Tensor, slot_mapping_fp8: &Tensor,
        slot_mapping_scale: &Tensor, num_tokens: i64,
    ) -> () = super::scatter::scatter(
        k_fp8, k_scale, k_cache, slot_mapping_fp8, slot_mapping_scale, num_tokens,
    );
}
