//! The jagged ops on `tch::Tensor`. Offsets that an op would return unchanged are left out.

use tch::Tensor;

use super::{
    bmm, convert, cumsum, elementwise, fit, matmul, pack, picks, range, reduce, select, splice,
};
use crate::torch::tch::expose;

expose! {
    /// The dense form of `values`. It has no dim for the row if they are 1-D.
    ///
    /// ```
    /// use tch::Tensor;
    ///
    /// let (values, offsets) = (Tensor::from_slice(&[1, 2, 3]), Tensor::from_slice(&[0, 1, 3]));
    /// let dense = serrate::jagged::jagged_to_padded_dense(&values, &[&offsets], &[2], -1.0)?;
    /// assert_eq!(dense, Tensor::from_slice2(&[[1, -1], [2, 3]]));
    /// # Ok::<(), serrate::Error>(())
    /// ```
    #[doc(alias = "jagged_to_padded_dense_forward")]
    fn jagged_to_padded_dense(
        values: &Tensor, offsets: &[&Tensor], max_lengths: &[i64], padding_value: f64,
    ) -> Tensor = convert::to_dense(values, offsets, max_lengths, padding_value);

    /// The gradient of [`jagged_to_padded_dense`], for values of `total_l` rows.
    fn jagged_to_padded_dense_backward(
        grad_output: &Tensor, offsets: &[&Tensor], total_l: i64,
    ) -> Tensor = {
        let were_values_1d = grad_output.rank() == offsets.len() + 1;
        if !were_values_1d {
            return convert::to_jagged(grad_output, offsets, Some(total_l));
        }
        let grad_output = grad_output.expanded(&[grad_output.sizes(), &[1]].concat())?;
        convert::to_jagged(&grad_output, offsets, Some(total_l))?.into_front(&[total_l as usize])
    };

    /// [`jagged_to_padded_dense`] for one level, padded with zeros.
    fn jagged_2d_to_dense(values: &Tensor, offsets: &Tensor, max_sequence_length: i64) -> Tensor =
        convert::matrix_to_dense(values, offsets, max_sequence_length);

    /// [`jagged_to_padded_dense`] for one level of 1-D values, with exact int64 padding.
    fn jagged_1d_to_dense(
        values: &Tensor, offsets: &Tensor, max_sequence_length: i64, padding_value: i64,
    ) -> Tensor = convert::vector_to_dense(values, offsets, max_sequence_length, padding_value);

    /// The first `total_l` jagged rows of `dense`, with zeros in dropped ones. `None` stands for
    /// the last offset, and waits for the GPU. Its gradient is [`jagged_to_padded_dense`].
    #[doc(alias = "dense_to_jagged_forward")]
    fn dense_to_jagged(dense: &Tensor, x_offsets: &[&Tensor], total_l: Option<i64>) -> Tensor =
        convert::to_jagged(dense, x_offsets, total_l);

    /// The dense form of `x_values`, plus `y`. It promotes and broadcasts.
    fn jagged_dense_elementwise_add(
        x_values: &Tensor, x_offsets: &[&Tensor], y: &Tensor,
    ) -> Tensor = elementwise::add_to_dense(x_values, y, x_offsets);

    /// `x_values` plus the jagged rows of `y`.
    fn jagged_dense_elementwise_add_jagged_output(
        x_values: &Tensor, x_offsets: &[&Tensor], y: &Tensor,
    ) -> Tensor = elementwise::add(x_values, y, x_offsets);

    /// `x_values` plus the jagged rows of `y_0`, and then plus those of `y_1`.
    #[doc(alias = "jagged_dense_dense_elementwise_add_jagged_output_forward")]
    fn jagged_dense_dense_elementwise_add_jagged_output(
        x_values: &Tensor, x_offsets: &[&Tensor], y_0: &Tensor, y_1: &Tensor,
    ) -> Tensor = elementwise::add_both(x_values, y_0, y_1, x_offsets);

    /// `x_values` times the jagged rows of `y`.
    #[doc(alias = "jagged_dense_elementwise_mul_forward")]
    fn jagged_dense_elementwise_mul(
        x_values: &Tensor, x_offsets: &[&Tensor], y: &Tensor,
    ) -> Tensor = elementwise::multiply(x_values, y, x_offsets);

    /// The gradients of [`jagged_dense_elementwise_mul`] for `x_values` and `y`.
    fn jagged_dense_elementwise_mul_backward(
        grad_output: &Tensor, x_offsets: &[&Tensor], y: &Tensor, x_values: &Tensor,
    ) -> (Tensor, Tensor) = {
        let for_y = elementwise::padded_product(grad_output, x_values, x_offsets, y.shape())?;
        Ok((elementwise::multiply(grad_output, y, x_offsets)?, for_y))
    };

    /// The dense form of `jagged_values`, plus or times `operation_dense`, in the dtype of
    /// `jagged_values`.
    fn jagged_to_dense_elementwise(
        jagged_values: &Tensor, operation_dense: &Tensor, jagged_offsets: &[&Tensor],
        jagged_max_lengths: &[i64], padding_value: f64, multiply: bool,
    ) -> Tensor = elementwise::to_dense_with(
        jagged_values, operation_dense, jagged_offsets, jagged_max_lengths, padding_value, multiply,
    );

    /// The jagged rows of `dense`, plus or times `jagged_values`, in the dtype of `dense`.
    fn dense_to_jagged_elementwise(
        dense: &Tensor, jagged_values: &Tensor, jagged_offsets: &[&Tensor], multiply: bool,
    ) -> Tensor = elementwise::to_jagged_with(dense, jagged_values, jagged_offsets, multiply);

    /// `x` plus or times `y`, in the dtype of `x`.
    fn jagged_jagged_elementwise(x: &Tensor, y: &Tensor, multiply: bool) -> Tensor =
        elementwise::combine_values(x, y, multiply);

    /// For `v [B * H, N]` and `a_values [R, H * D]`, each segment's first `N` rows, weighted and
    /// summed per head into `[B * H, D]`.
    #[doc(alias = "batched_dense_vec_jagged_2d_mul_forward")]
    fn batched_dense_vec_jagged_2d_mul(v: &Tensor, a_values: &Tensor, a_offsets: &Tensor) -> Tensor =
        matmul::weighted_sums(v, a_values, a_offsets);

    /// The gradients of [`batched_dense_vec_jagged_2d_mul`] for `v` and `a_values`.
    fn batched_dense_vec_jagged_2d_mul_backward(
        grad_output: &Tensor, v: &Tensor, a_values: &Tensor, a_offsets: &Tensor,
    ) -> (Tensor, Tensor) = Ok((
        matmul::dot_products(grad_output, a_values, a_offsets, v.shape())?,
        matmul::outer_products(grad_output, v, a_offsets, a_values.shape())?,
    ));

    /// The rows of the segments `indices`, one after the other, and their lengths. Without the
    /// number of rows, it waits for the GPU.
    fn jagged_index_select(
        values: &Tensor, lengths: &Tensor, indices: &Tensor, num_dense_output_rows: Option<i64>,
    ) -> (Tensor, Tensor) = select::select(values, lengths, indices, num_dense_output_rows)
        .map(|(rows, lengths, _)| (rows, lengths));

    /// The gradient of [`jagged_index_select`], for values of `num_rows` rows.
    fn jagged_index_select_backward(
        grad_output: &Tensor, lengths: &Tensor, indices: &Tensor, num_rows: i64,
    ) -> Tensor = {
        let num_source_rows = crate::common::check::size("num_rows", num_rows)?;
        let (_, selection) =
            select::measure(lengths, indices, num_source_rows, grad_output.device())?;
        select::index_add(grad_output, &selection, num_rows)
    };

    /// The inclusive prefix sums: `[2, 0, 3]` gives `[2, 2, 5]`.
    fn asynchronous_inclusive_cumsum(t_in: &Tensor) -> Tensor = cumsum::inclusive(t_in);

    /// The exclusive prefix sums: `[2, 0, 3]` gives `[0, 2, 2]`.
    fn asynchronous_exclusive_cumsum(t_in: &Tensor) -> Tensor = cumsum::exclusive(t_in);

    /// Turns lengths into offsets: `[2, 0, 3]` gives `[0, 2, 2, 5]`. A 2-D tensor is summed row by
    /// row.
    fn asynchronous_complete_cumsum(t_in: &Tensor) -> Tensor = cumsum::complete(t_in);

    /// [`asynchronous_complete_cumsum`] of a 2-D tensor.
    fn asynchronous_batched_complete_cumsum(values: &Tensor) -> Tensor =
        cumsum::batched_complete(values);

    /// Each element's position in its segment: starts `[0, 2, 2]` and a size of 5 give
    /// `[0, 1, 0, 1, 2]`.
    fn offsets_range(offsets: &Tensor, range_size: i64) -> Tensor =
        range::offsets_range(offsets, range_size);

    /// The same for lengths. Without a `shape` whose product is their sum, it waits for the GPU.
    #[doc(alias = "repeat_arange")]
    fn lengths_range(t_in: &Tensor, shape: Option<&[i64]>) -> Tensor =
        range::lengths_range(t_in, shape);

    /// Joins jagged tensors segment by segment, and returns the values and their offsets. Its
    /// gradient is [`jagged_split`].
    fn jagged_concat(
        values: &[&Tensor], offsets: &[&Tensor], num_rows: Option<i64>,
    ) -> (Tensor, Tensor) = splice::concat(values, offsets, num_rows);

    /// Takes apart what [`jagged_concat`] has joined. Without the parts' numbers of rows, it waits
    /// for the GPU.
    fn jagged_split(values: &Tensor, offsets: &[&Tensor], num_rows: Option<&[i64]>) -> Vec<Tensor> =
        splice::split(values, offsets, num_rows);

    /// The `"first"` or `"last"` rows of each segment, and their offsets. Without the number of
    /// rows, it waits for the GPU.
    fn jagged_truncate(
        values: &Tensor, offsets: &Tensor, max_length: i64, keep: &str, num_rows: Option<i64>,
    ) -> (Tensor, Tensor) = splice::truncate(values, offsets, max_length, keep, num_rows)
        .map(|(values, offsets, _)| (values, offsets));

    /// The `"sum"`, `"mean"` or `"max"` of each segment's rows. An empty one gives zeros.
    fn jagged_reduce(values: &Tensor, offsets: &Tensor, mode: &str) -> Tensor =
        reduce::reduce_by_name(values, offsets, mode);

    /// Row `b` of `dense` for each row of segment `b`. Without the number of rows, it waits for
    /// the GPU.
    fn jagged_broadcast(dense: &Tensor, offsets: &Tensor, num_rows: Option<i64>) -> Tensor =
        splice::broadcast(dense, offsets, num_rows);

    /// The softmax down the first `max_l` rows of each segment, with zeros in all other rows.
    #[doc(alias = "jagged_softmax_forward")]
    fn jagged_softmax(values: &Tensor, x_offsets: &Tensor, max_l: i64) -> Tensor =
        reduce::softmax(values, x_offsets, max_l);

    /// The gradient of [`jagged_softmax`], whose result was `output`.
    fn jagged_softmax_backward(
        grad_output: &Tensor, output: &Tensor, x_offsets: &Tensor, max_l: i64,
    ) -> Tensor = reduce::softmax_gradient(grad_output, output, x_offsets, max_l);

    /// The first `max_l` rows of segment `b` times `y[b]`, with zeros in all other rows.
    #[doc(alias = "jagged_dense_bmm_forward")]
    fn jagged_dense_bmm(
        x_values: &Tensor, x_offsets: &Tensor, y: &Tensor, max_l: i64, allow_tf32: bool,
    ) -> Tensor = bmm::by_dense(x_values, y, x_offsets, max_l, allow_tf32);

    /// For each segment, its first `max_l` rows of `x_values`, transposed, times those of
    /// `y_values`.
    #[doc(alias = "jagged_jagged_bmm_forward")]
    fn jagged_jagged_bmm(
        x_values: &Tensor, y_values: &Tensor, x_offsets: &Tensor, max_l: i64, allow_tf32: bool,
    ) -> Tensor = bmm::by_jagged(x_values, y_values, x_offsets, max_l, allow_tf32);

    /// At most `slice_length` rows of each segment, from its `start` on or else from its first, and
    /// their lengths. It waits for the GPU.
    #[doc(alias = "jagged_1d_to_truncated_values")]
    fn jagged_slice(
        x_values: &Tensor, x_lengths: &Tensor, start: Option<&Tensor>, slice_length: i64,
    ) -> (Tensor, Tensor) = splice::slice(x_values, x_lengths, start, slice_length)
        .map(|(values, lengths, ..)| (values, lengths));

    /// Copies up to `slice_length` rows of each segment from `src_start` to `tgt_start`, among
    /// zeros. With the two sides swapped, it is its own gradient and that of [`jagged_slice`].
    fn jagged_slice_forward(
        x_values: &Tensor, x_lengths: &Tensor, src_start: &Tensor, output_lengths: &Tensor,
        tgt_start: &Tensor, num_output_rows: i64, slice_length: i64,
    ) -> Tensor = splice::slice_into(
        x_values, x_lengths, src_start, output_lengths, tgt_start, num_output_rows, slice_length,
    );

    /// The values whose `mask` is true, and their lengths. It waits for the GPU.
    fn masked_select_jagged_1d(
        values: &Tensor, lengths: &Tensor, mask: &Tensor,
    ) -> (Tensor, Tensor) = splice::masked_select(values, lengths, mask)
        .map(|(values, lengths, _)| (values, lengths));

    /// Pads `[R, ...]` with zeros, or truncates it, to `[B, max_length, ...]`.
    fn pack_segments(t_in: &Tensor, lengths: &Tensor, max_length: i64) -> Tensor =
        pack::pack(t_in, lengths, max_length);

    /// The gradient of [`pack_segments`], and of one key of [`stacked_jagged_2d_to_dense`].
    #[doc(alias = "stacked_jagged_2d_to_dense_backward")]
    fn pack_segments_backward(
        data: &Tensor, lengths: &Tensor, total_length: i64, max_length: i64,
    ) -> Tensor = pack::unpack(data, lengths, total_length, max_length);

    /// The dense form of each key's rows, whose `lengths` are `[T, B]`. The values may be 1-D.
    #[doc(alias = "stacked_jagged_1d_to_dense")]
    #[doc(alias = "stacked_jagged_2d_to_dense_forward")]
    fn stacked_jagged_2d_to_dense(
        values: &Tensor, lengths: &Tensor, offset_per_key: &[i64], max_lengths_per_key: &[i64],
        padding_value: i64,
    ) -> Vec<Tensor> = {
        let mut dense =
            pack::pad_keys(values, lengths, offset_per_key, max_lengths_per_key, padding_value)?;
        dense.pop();
        Ok(dense)
    };

    /// Pads 1-D `values` to the longest segment of each level. It waits for the GPU.
    fn ragged_to_dense(values: &Tensor, offsets: &[&Tensor], default_value: f64) -> Tensor =
        fit::to_dense(values, offsets, default_value, None);

    /// Drops the copies of the one-element `invalid_value` at the end of each row of a matrix, and
    /// returns the values and their offsets. It waits for the GPU.
    fn dense_to_ragged(data: &Tensor, invalid_value: &Tensor) -> (Tensor, Tensor) =
        fit::to_ragged(data, invalid_value);

    /// The rows `ids` of `emb`. Here and in the functions below, an id of -1 is a row of zeros.
    fn gather(ids: &Tensor, emb: &Tensor) -> Tensor = picks::gather(emb, ids);

    /// The segment of each row. Without the number of rows, it waits for the GPU.
    fn gen_segment_indices_by_offset(offset: &Tensor, num_rows: Option<i64>) -> Tensor =
        picks::segment_ids(offset, num_rows);

    /// Adds `weight[k] * data[indices[k]]` to the row `segment_ids[k]` of the result.
    fn segment_sum(
        data: &Tensor, weight: Option<&Tensor>, indices: Option<&Tensor>, segment_ids: &Tensor,
        num_segments: i64,
    ) -> Tensor = picks::segment_sum(data, weight, indices, segment_ids, num_segments);

    /// Each weight's share of its segment's. Without weights, all are ones like `data`.
    fn segment_mean(
        data: &Tensor, weight: Option<&Tensor>, segment_ids: &Tensor, num_segments: i64,
    ) -> Tensor = picks::segment_mean(data, weight, segment_ids, num_segments);

    /// The `"sum"` or `"mean"` of each segment's `weight[k] * emb[reverse_indices[k]]`, or with
    /// `"tile"` all of those rows.
    fn segment_reduce_forward(
        emb: &Tensor, weight: Option<&Tensor>, reverse_indices: &Tensor, offsets: &Tensor,
        mode: &str,
    ) -> Tensor = picks::pool(emb, weight, reverse_indices, offsets, mode);

    /// The gradient of [`segment_reduce_forward`], for an `emb` of `unique_size` rows.
    fn segment_reduce_backward(
        grad: &Tensor, weight: Option<&Tensor>, reverse_indices: &Tensor, offsets: &Tensor,
        unique_size: i64, mode: &str,
    ) -> Tensor = picks::pool_gradient(grad, weight, reverse_indices, offsets, unique_size, mode);

    /// Gives each of the next `batch[f]` segments `seq[f]` rows: those of `table` that its first
    /// indices pick, and zeros. It also returns the `batch_seq` that the gradient takes.
    fn ragged_tile(
        batch: &[i64], seq: &[i64], indices: &Tensor, offset: &Tensor, table: &Tensor,
        left_pad: Option<&Tensor>,
    ) -> (Tensor, Tensor) = picks::tile(table, batch, seq, indices, offset, left_pad)
        .map(|(rows, features, _)| (rows, features));

    /// The gradient of [`ragged_tile`], for a table of `num_rows` rows.
    fn ragged_tile_back(
        batch_seq: &Tensor, num_rows: i64, indices: &Tensor, offset: &Tensor, dy: &Tensor,
        left_pad: Option<&Tensor>,
    ) -> Tensor = picks::tile_gradient(dy, batch_seq, num_rows, indices, offset, left_pad)
        .map(|(gradient, _)| gradient);
}
