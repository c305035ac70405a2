//! The sparse ops on `tch::Tensor`.

#![expect(clippy::too_many_arguments, reason = "the functions follow FBGEMM's")]

use std::slice;

use tch::Tensor;

use super::{bucketize, columns, invert, regroup, reorder, rows, segments, sums, unique};
use crate::error::{Result, ensure};
use crate::torch::{self, tch::expose};

expose! {
    /// Segment `j` of the output is segment `permute[j]` of the input. Returns the lengths, the
    /// values and the weights. Without the sum of the new lengths, it waits for the GPU.
    #[doc(alias = "permute_1D_sparse_data")]
    fn permute_1d_sparse_data(
        permute: &Tensor,
        lengths: &Tensor,
        values: &Tensor,
        weights: Option<&Tensor>,
        permuted_lengths_sum: Option<i64>,
    ) -> (Tensor, Tensor, Option<Tensor>) =
        segments::permute_segments(values, weights, permute, lengths, permuted_lengths_sum)
            .map(|(lengths, values, weights, ..)| (lengths, values, weights));

    /// As [`permute_1d_sparse_data`], for `lengths [T, B]`. A feature's `B` bags move together.
    ///
    /// ```
    /// use serrate::sparse::permute_2d_sparse_data;
    /// use tch::Tensor;
    ///
    /// let lengths = Tensor::from_slice2(&[[1, 0], [2, 1]]);
    /// let (permute, ids) = (Tensor::from_slice(&[1, 0]), Tensor::from_slice(&[10, 20, 21, 22]));
    /// let (lengths, ids, _) = permute_2d_sparse_data(&permute, &lengths, &ids, None, None)?;
    /// assert_eq!(lengths, Tensor::from_slice2(&[[2, 1], [1, 0]]));
    /// assert_eq!(ids, Tensor::from_slice(&[20, 21, 22, 10]));
    /// # Ok::<(), serrate::Error>(())
    /// ```
    #[doc(alias = "permute_2D_sparse_data")]
    #[doc(alias = "permute_sequence_embeddings")]
    #[doc(alias = "permute_sparse_features")]
    fn permute_2d_sparse_data(
        permute: &Tensor,
        lengths: &Tensor,
        values: &Tensor,
        weights: Option<&Tensor>,
        permuted_lengths_sum: Option<i64>,
    ) -> (Tensor, Tensor, Option<Tensor>) =
        segments::permute_features(values, weights, permute, lengths, permuted_lengths_sum)
            .map(|(lengths, values, weights, ..)| (lengths, values, weights));

    /// [`permute_2d_sparse_data`] for flat lengths, with `stride` bags to a feature.
    #[doc(alias = "permute_2D_sparse_data_input1D")]
    fn permute_2d_sparse_data_input1d(
        permute: &Tensor,
        lengths: &Tensor,
        values: &Tensor,
        stride: i64,
        weights: Option<&Tensor>,
        permuted_lengths_sum: Option<i64>,
    ) -> (Tensor, Tensor, Option<Tensor>) = segments::permute_flat_features(
        values, weights, permute, lengths, stride, permuted_lengths_sum,
    ).map(|(lengths, values, weights, ..)| (lengths, values, weights));

    /// Keeps the bags `indices` of every key. Returns the values, the lengths and the weights.
    /// Without the sum of the new lengths, it waits for the GPU.
    fn keyed_jagged_index_select_dim1(
        values: &Tensor,
        lengths: &Tensor,
        offsets: &Tensor,
        indices: &Tensor,
        batch_size: i64,
        weights: Option<&Tensor>,
        selected_lengths_sum: Option<i64>,
    ) -> (Tensor, Tensor, Option<Tensor>) = segments::select_by_key(
        values, weights, lengths, offsets, indices, batch_size, selected_lengths_sum,
    ).map(|(lengths, values, weights, ..)| (values, lengths, weights));

    /// Concatenates the rows of the segments `indices`. Both lists of offsets are the *ends* of
    /// their segments. Without the number of rows, it waits for the GPU.
    fn jagged_index_select_2d_forward_v2(
        values: &Tensor,
        indices: &Tensor,
        input_offsets: &Tensor,
        output_offsets: &Tensor,
        num_dense_output_rows: Option<i64>,
    ) -> Tensor = segments::select_by_offsets(
        values, indices, input_offsets, output_offsets, num_dense_output_rows,
    );

    /// Expands a permutation of segments into one of their elements: `out[output_offset[j] + i] =
    /// input_offset[permute[j]] + i`.
    fn expand_into_jagged_permute(
        permute: &Tensor, input_offset: &Tensor, output_offset: &Tensor, output_size: i64,
    ) -> Tensor = segments::expand(permute, input_offset, output_offset, output_size);

    /// Splits every bag among `my_size` ranks, and keeps the order within it.
    ///
    /// Returns the lengths rank by rank, and the ids and the weights in the same order. With
    /// `bucketize_pos`, the fourth output has each id's old position in its bag. With `sequence`,
    /// the fifth has each old id's new index. `docs/reference/sparse.md` has the rules for ranks
    /// and new ids.
    fn block_bucketize_sparse_features(
        lengths: &Tensor,
        indices: &Tensor,
        bucketize_pos: bool,
        sequence: bool,
        block_sizes: &Tensor,
        my_size: i64,
        weights: Option<&Tensor>,
        batch_size_per_feature: Option<&Tensor>,
        block_bucketize_pos: Option<&[&Tensor]>,
        keep_orig_idx: bool,
        total_num_blocks: Option<&Tensor>,
        keep_orig_idx_per_feature: Option<&Tensor>,
    ) -> (Tensor, Tensor, Option<Tensor>, Option<Tensor>, Option<Tensor>) = bucketize::bucketize(
        lengths, indices, bucketize_pos, sequence, block_sizes, my_size, weights,
        batch_size_per_feature, -1, block_bucketize_pos, keep_orig_idx, total_num_blocks,
        keep_orig_idx_per_feature,
    );

    /// Reorders the lengths of bags from request, feature and ad to feature, request and ad. Unless
    /// `max_batch_size` is 0, empty bags pad each feature to that many.
    fn reorder_batched_ad_lengths(
        cat_ad_lengths: &Tensor, batch_offsets: &Tensor, num_ads_in_batch: i64,
        broadcast_lengths: bool, max_batch_size: i64,
    ) -> Tensor = reorder::lengths(
        cat_ad_lengths, batch_offsets, num_ads_in_batch, broadcast_lengths, max_batch_size,
    );

    /// Reorders the values or rows of those bags. With a size, a request has one bag of each
    /// feature for all its ads.
    #[doc(alias = "reorder_batched_sequence_embeddings")]
    fn reorder_batched_ad_indices(
        cat_ad_offsets: &Tensor, cat_ad_indices: &Tensor, reordered_cat_ad_offsets: &Tensor,
        batch_offsets: &Tensor, num_ads_in_batch: i64, num_indices_after_broadcast: Option<i64>,
    ) -> Tensor = reorder::values(
        cat_ad_indices, cat_ad_offsets, reordered_cat_ad_offsets, batch_offsets, num_ads_in_batch,
        num_indices_after_broadcast,
    ).map(|(values, ..)| values);

    /// Inverts a permutation: `out[permute[i]] = i`.
    fn invert_permute(permute: &Tensor) -> Tensor = invert::invert(permute);

    /// The sum of `values` from `csr_seg[j] * batch_size` to `csr_seg[j + 1] * batch_size`.
    fn segment_sum_csr(batch_size: i64, csr_seg: &Tensor, values: &Tensor) -> Tensor =
        sums::segment_sums(batch_size, csr_seg, values);

    /// Builds a batch of the same shape that has each table's distinct ids in order. Returns its
    /// lengths, offsets and ids, and each old id's index in it. It waits for the GPU twice.
    ///
    /// `hash_size_cumsum` has each feature's first row, and `hash_size_offsets` each table's first
    /// feature.
    fn jagged_unique_indices(
        hash_size_cumsum: &Tensor, hash_size_offsets: &Tensor, offsets: &Tensor, indices: &Tensor,
    ) -> (Tensor, Tensor, Tensor, Tensor) =
        unique::unique(hash_size_cumsum, hash_size_offsets, offsets, indices);

    /// Feature `j` of the output is feature `permute_list[j]` of a `[B, sum of widths]` input.
    ///
    /// The offsets are the prefix sums of the widths before and after. With the two pairs of lists
    /// swapped, this is its own gradient.
    #[doc(alias = "permute_pooled_embs_split")]
    #[doc(alias = "permute_pooled_embs_auto_grad")]
    #[doc(alias = "permute_pooled_embs_auto_grad_split")]
    fn permute_pooled_embs(
        pooled_embs: &Tensor,
        offset_dim_list: &Tensor,
        permute_list: &Tensor,
        inv_offset_dim_list: &Tensor,
        inv_permute_list: &Tensor,
    ) -> Tensor = {
        let lists = [offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list];
        columns::permute_pooled(pooled_embs, lists, false)
    };

    /// Builds a matrix for each of the `groups` of keys. `keys` and `lengths` have the names and
    /// the widths of each input's features.
    ///
    /// It calls [`kt_regroup_arguments`], which need only run once, and
    /// [`permute_multi_embedding`].
    fn regroup_keyed_tensor(
        pooled_embs: &[&Tensor], keys: &[&[&str]], lengths: &[&[i64]], groups: &[&[&str]],
    ) -> Vec<Tensor> = {
        check_widths(pooled_embs, lengths)?;
        let (permutes, in_shapes, out_shapes, widths) =
            regroup::regroup_arguments(&pooled_embs[0], keys, lengths, groups)?;
        columns::permute_multi(pooled_embs, [&permutes, &in_shapes, &out_shapes], &widths, false)
    };

    /// The last four arguments of [`permute_multi_embedding`], on the device of `embs`.
    fn kt_regroup_arguments(
        embs: &Tensor, keys: &[&[&str]], lengths: &[&[i64]], groups: &[&[&str]],
    ) -> (Tensor, Tensor, Tensor, Vec<i64>) =
        regroup::regroup_arguments(embs, keys, lengths, groups);

    /// Moves features between matrices, as [`kt_regroup_arguments`] has planned it.
    fn permute_multi_embedding(
        pooled_embs: &[&Tensor],
        permutes: &Tensor,
        in_shapes: &Tensor,
        out_shapes: &Tensor,
        out_lengths: &[i64],
    ) -> Vec<Tensor> =
        columns::permute_multi(pooled_embs, [permutes, in_shapes, out_shapes], out_lengths, false);

    /// The gradients of [`permute_multi_embedding`], for inputs of the widths `in_lengths`.
    fn permute_multi_embedding_backward(
        grad_outputs: &[&Tensor],
        permutes: &Tensor,
        in_shapes: &Tensor,
        out_shapes: &Tensor,
        in_lengths: &[i64],
    ) -> Vec<Tensor> =
        columns::permute_multi(grad_outputs, [permutes, in_shapes, out_shapes], in_lengths, true);

    /// An `index_select` on dim 0 for each of many tensors of one dtype.
    #[doc(alias = "index_select_dim0")]
    fn group_index_select_dim0(input_group: &[&Tensor], indices_group: &[&Tensor]) -> Vec<Tensor> =
        rows::select_in_group(input_group, indices_group, &[], false);

    /// The gradients of [`group_index_select_dim0`], for inputs with `num_rows` rows each.
    fn group_index_select_dim0_backward(
        grad_outputs: &[&Tensor], indices_group: &[&Tensor], num_rows: &[i64],
    ) -> Vec<Tensor> = rows::select_in_group(grad_outputs, indices_group, num_rows, true);

    /// An `index_select` on dim 0 for each of the matrices that lie back to back in `inputs`.
    ///
    /// The results also lie one after the other. With `permute_output_dim_0_1` they lie side by
    /// side, as a flattened `[n, sum of columns]`.
    fn batch_index_select_dim0(
        inputs: &Tensor,
        indices: &Tensor,
        input_num_indices: &[i64],
        input_rows: &[i64],
        input_columns: &[i64],
        permute_output_dim_0_1: bool,
    ) -> Tensor = rows::select_in_batch(
        slice::from_ref(inputs), slice::from_ref(indices), input_num_indices, input_rows,
        input_columns, permute_output_dim_0_1, false,
    ).map(|mut only| only.remove(0));

    /// The gradient of [`batch_index_select_dim0`].
    fn batch_index_select_dim0_backward(
        grad_output: &Tensor,
        indices: &Tensor,
        input_num_indices: &[i64],
        input_rows: &[i64],
        input_columns: &[i64],
        permute_output_dim_0_1: bool,
    ) -> Tensor = rows::select_in_batch(
        slice::from_ref(grad_output), slice::from_ref(indices), input_num_indices, input_rows,
        input_columns, permute_output_dim_0_1, true,
    ).map(|mut only| only.remove(0));
}

fn check_widths(matrices: &[torch::Tensor], lengths: &[Vec<i64>]) -> Result<()> {
    let sum = |lengths: &Vec<i64>| lengths.iter().copied().fold(0, i64::saturating_add);
    let widths: Vec<_> = lengths.iter().map(sum).collect();
    let shapes: Vec<_> = matrices.iter().map(torch::Tensor::shape).collect();
    let rows = shapes.iter().map(|shape| shape.get(1..));
    ensure!(
        !shapes.is_empty() && rows.eq(widths.chunks(1).map(Some)),
        "pooled_embs must be one or more matrices whose widths are the sums of lengths, \
         {widths:?}, got shapes {shapes:?}"
    );
    Ok(())
}
