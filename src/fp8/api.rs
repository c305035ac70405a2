//! The FP8 op on `tch::Tensor`.

use tch::Tensor;

use crate::torch::tch::expose;

expose! {
    /// Joins bfloat16 `pe [..., P]` and `nope [..., 128 - P]`, and quantises each of the `M` rows.
    ///
    /// Returns `out`, float8_e4m3fn `[M, 128]`, and `scale`, float32 `[M, 1]`, whose product
    /// approximates the input. With `use_ue8m0`, each scale is rounded up to a power of two.
    fn fused_cat_fp8(pe: &Tensor, nope: &Tensor, use_ue8m0: bool) -> (Tensor, Tensor) =
        super::fused_cat(pe, nope, use_ue8m0);
}
