//! The embedding ops on `tch::Tensor`. The row cache's are in `cache.rs`.

#![expect(clippy::too_many_arguments, reason = "the functions follow FBGEMM's")]

use tch::Tensor;

use crate::embedding::index::{bounds, sorts, transpose, unique};
use crate::embedding::keyed::zch::{self, PolicyArgs, WindowsArgs};
use crate::embedding::lookup::{FbgemmLookup, SplitTensors};
use crate::embedding::quantize;
use crate::embedding::tables::host_memory;
use crate::torch::tch::expose;

expose! {
    /// Pools the bags of `T` features and `B` samples into `[B, total_dim]`.
    ///
    /// `pooling_mode` is 0 for the sum and 1 for the mean. `output_dtype` is 0 for float32, 1 for
    /// float16, 2 for INT8 rows and 5 for bfloat16.
    #[doc(alias = "dense_embedding_codegen_forward_unweighted_cuda")]
    #[doc(alias = "dense_embedding_codegen_forward_weighted_cuda")]
    fn dense_embedding_forward(
        dev_weights: &Tensor,
        weights_offsets: &Tensor,
        dim_offsets: &Tensor,
        total_dim: i64,
        indices: &Tensor,
        offsets: &Tensor,
        pooling_mode: i64,
        indice_weights: Option<&Tensor>,
        output_dtype: i64,
    ) -> Tensor = {
        let split = None;
        FbgemmLookup { dev_weights, split, weights_offsets, ids: indices, offsets, output_dtype }
            .pool(dim_offsets, total_dim, pooling_mode, indice_weights)
    };

    /// Returns the row of each id, `[N, dim]`.
    #[doc(alias = "dense_embedding_nobag_codegen_forward_unweighted_cuda")]
    fn dense_embedding_nobag_forward(
        dev_weights: &Tensor,
        weights_offsets: &Tensor,
        dim: i64,
        indices: &Tensor,
        offsets: &Tensor,
        output_dtype: i64,
    ) -> Tensor = {
        let split = None;
        FbgemmLookup { dev_weights, split, weights_offsets, ids: indices, offsets, output_dtype }
            .gather(dim)
    };

    /// Pools as [`dense_embedding_forward`] does, with rows on the device, on the host or in the row cache.
    #[doc(alias = "split_embedding_codegen_forward_unweighted_cuda")]
    #[doc(alias = "split_embedding_codegen_forward_weighted_cuda")]
    fn split_embedding_forward(
        dev_weights: &Tensor,
        uvm_weights: &Tensor,
        lxu_cache_weights: &Tensor,
        weights_placements: &Tensor,
        weights_offsets: &Tensor,
        dim_offsets: &Tensor,
        total_dim: i64,
        indices: &Tensor,
        offsets: &Tensor,
        pooling_mode: i64,
        indice_weights: Option<&Tensor>,
        lxu_cache_locations: &Tensor,
        output_dtype: i64,
    ) -> Tensor = {
        let split = Some(SplitTensors {
            uvm_weights,
            placements: weights_placements,
            cache_weights: lxu_cache_weights,
            cache_locations: lxu_cache_locations,
        });
        FbgemmLookup { dev_weights, split, weights_offsets, ids: indices, offsets, output_dtype }
            .pool(dim_offsets, total_dim, pooling_mode, indice_weights)
    };

    /// Returns the row of each id, from wherever [`split_embedding_forward`] has it.
    #[doc(alias = "split_embedding_nobag_codegen_forward_unweighted_cuda")]
    fn split_embedding_nobag_forward(
        dev_weights: &Tensor,
        uvm_weights: &Tensor,
        lxu_cache_weights: &Tensor,
        weights_placements: &Tensor,
        weights_offsets: &Tensor,
        dim: i64,
        indices: &Tensor,
        offsets: &Tensor,
        lxu_cache_locations: &Tensor,
        output_dtype: i64,
    ) -> Tensor = {
        let split = Some(SplitTensors {
            uvm_weights,
            placements: weights_placements,
            cache_weights: lxu_cache_weights,
            cache_locations: lxu_cache_locations,
        });
        FbgemmLookup { dev_weights, split, weights_offsets, ids: indices, offsets, output_dtype }
            .gather(dim)
    };

    /// Turns rows of `D` floats into uint8 rows of `D` codes, a float32 scale and a float32 bias.
    #[doc(alias = "FloatToFused8BitRowwiseQuantized")]
    #[doc(alias = "HalfToFused8BitRowwiseQuantized")]
    #[doc(alias = "FloatOrHalfToFused8BitRowwiseQuantized")]
    fn float_to_fused_8bit_rowwise_quantized(t: &Tensor) -> Tensor = quantize::quantize(t);

    /// Turns INT8 rows back into float32 (`output_dtype` 0), float16 (1) or bfloat16 (5).
    #[doc(alias = "Fused8BitRowwiseQuantizedToFloat")]
    #[doc(alias = "Fused8BitRowwiseQuantizedToHalf")]
    #[doc(alias = "Fused8BitRowwiseQuantizedToBfloat16")]
    fn fused_8bit_rowwise_quantized_to_float(input: &Tensor, output_dtype: i64) -> Tensor =
        quantize::dequantize(input, output_dtype, true, true);

    /// Decodes INT8 rows that may begin with their scale and bias, as two float32 or two float16.
    #[doc(alias = "Fused8BitRowwiseQuantizedToFloatOrHalf")]
    fn fused_8bit_rowwise_quantized_to_float_or_half(
        input: &Tensor,
        output_dtype: i64,
        scale_bias_last: bool,
        quant_padding_float_type: bool,
    ) -> Tensor = quantize::dequantize(input, output_dtype, scale_bias_last, quant_padding_float_type);

    /// Decodes a pooled INT8 output. `dim_offsets` counts each feature's scale and bias too.
    #[doc(alias = "Fused8BitRowwiseQuantizedToFloatMixedDim")]
    fn fused_8bit_rowwise_quantized_to_float_mixed_dim(
        input: &Tensor,
        dim_offsets: &Tensor,
        output_dtype: i64,
    ) -> Tensor = quantize::dequantize_features(input, dim_offsets, output_dtype);

    /// Allocates a tensor with the dtype and the device of `like`, in pinned host memory.
    #[doc(alias = "new_managed_tensor")]
    #[doc(alias = "new_vanilla_managed_tensor")]
    fn new_host_mapped_tensor(like: &Tensor, sizes: &[i64]) -> Tensor =
        host_memory::new_mapped(like, sizes);

    /// Returns the distinct ids in order and padded with zeros, their number, and if they are asked
    /// for, their counts and the stable argsort of the input.
    #[doc(alias = "get_unique_indices_with_inverse")]
    fn get_unique_indices(
        linear_indices: &Tensor,
        max_indices: i64,
        compute_count: bool,
        compute_inverse_indices: bool,
    ) -> (Tensor, Tensor, Option<Tensor>, Option<Tensor>) = unique::unique_with_positions(
        linear_indices, max_indices, compute_count, compute_inverse_indices,
    );

    /// Sorts a batch's ids by their rows among all tables. Returns those rows; the rows and the
    /// infos in sorted order; and the runs' rows, lengths, number and starts.
    ///
    /// An info is `feature * B + sample`, or with `nobag`, `position * T + feature`.
    fn transpose_embedding_input(
        hash_size_cumsum: &Tensor,
        total_hash_size_bits: i64,
        indices: &Tensor,
        offsets: &Tensor,
        nobag: bool,
    ) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor) =
        transpose::transpose_with_bag_numbers(
            hash_size_cumsum, total_hash_size_bits, indices, offsets, nobag,
        );

    /// Sorts stably on the keys' bits from `begin_bit` to `end_bit`, or to their last.
    fn radix_sort_pairs(keys: &Tensor, values: &Tensor, begin_bit: i64, end_bit: Option<i64>)
        -> (Tensor, Tensor) = sorts::radix_sort(keys, values, begin_bit, end_bit);

    /// Sorts each row of 32 keys, stably.
    fn warp_bitonic_sort(keys: &Tensor, values: &Tensor, ascending: bool) -> (Tensor, Tensor) =
        sorts::warp_sort(keys, values, ascending);

    /// Fails on a bad id or offset (mode 0), or repairs it (mode 2) and counts it too (mode 1).
    ///
    /// `b_offsets` has each feature's first bag, if their batch sizes differ.
    fn bounds_check_indices(
        rows_per_table: &Tensor,
        indices: &mut Tensor,
        offsets: &mut Tensor,
        bounds_check_mode: i64,
        warning: &mut Tensor,
        b_offsets: Option<&Tensor>,
    ) -> () = bounds::check_bounds(
        rows_per_table, indices, offsets, bounds_check_mode, warning, b_offsets,
    );

    /// Finds each id's slot, and gives new ids free slots in the batch's order. It also returns the
    /// evicted slots, for which it waits if there is `metadata`. Both tables begin full of -1.
    fn zero_collision_hash(
        input: &Tensor,
        identities: &mut Tensor,
        max_probe: i64,
        local_sizes: Option<&Tensor>,
        offsets: Option<&Tensor>,
        metadata: Option<&mut Tensor>,
        disable_fallback: bool,
        input_metadata: Option<&Tensor>,
        eviction_threshold: i64,
        eviction_policy: i64,
        opt_in_prob: i64,
        num_reserved_slots: i64,
        opt_in_rands: Option<&Tensor>,
        runtime_meta: Option<&mut Tensor>,
    ) -> (Tensor, Tensor) = {
        let windows = WindowsArgs {
            input, max_probe, local_sizes, offsets, disable_fallback, opt_in_prob,
            num_reserved_slots,
        };
        let policy = PolicyArgs {
            exp_hours: -1, input_metadata, eviction_threshold, eviction_policy, opt_in_rands,
        };
        zch::insert(windows, policy, identities, metadata, runtime_meta, None)
    };

    /// Only searches, as [`zero_collision_hash`] does in Python with `readonly`.
    fn zero_collision_hash_readonly(
        input: &Tensor,
        identities: &Tensor,
        max_probe: i64,
        local_sizes: Option<&Tensor>,
        offsets: Option<&Tensor>,
        disable_fallback: bool,
        opt_in_prob: i64,
        num_reserved_slots: i64,
    ) -> Tensor = {
        let windows = WindowsArgs {
            input, max_probe, local_sizes, offsets, disable_fallback, opt_in_prob,
            num_reserved_slots,
        };
        zch::find(windows, identities)
    };

    /// Hashes the one id in `input`, as [`zero_collision_hash`] does with 0 for `y` and `seed`.
    fn murmur_hash3(input: &Tensor, y: i64, seed: i64) -> Tensor =
        zch::murmur_hash3(input, y, seed);
}
