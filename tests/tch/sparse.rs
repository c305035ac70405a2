use serrate::{Error, sparse};
use tch::{Device, Tensor};

use crate::support::{assert_holds, on_each_device, vectors_on};

on_each_device!(permutations, selections, bucketize, ids, pooled_columns, regrouping, rows);

#[track_caller]
fn assert_all_hold(tensors: impl IntoIterator<Item = Tensor>, expected: &[&[i32]]) {
    let tensors: Vec<_> = tensors.into_iter().collect();
    assert_eq!(tensors.len(), expected.len());
    for (tensor, expected) in tensors.iter().zip(expected) {
        assert_holds(tensor, expected);
    }
}

fn permutations(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (lengths, ids, weights) =
        (&ints(&[1, 0, 2, 1]), &ints(&[10, 20, 21, 22]), &floats(&[1, 2, 3, 4]));
    let all = |(lengths, ids, weights)| [lengths, ids].into_iter().chain(weights);

    let permuted = sparse::permute_1d_sparse_data(&ints(&[2, 0, 2]), lengths, ids, None, None)?;
    assert_all_hold(all(permuted), &[&[2, 1, 2], &[20, 21, 10, 20, 21]]);

    let (swap, matrix) = (&ints(&[1, 0]), &lengths.view([2, 2]));
    let permuted = sparse::permute_2d_sparse_data(swap, matrix, ids, Some(weights), None)?;
    assert_eq!(permuted.0.size(), [2, 2]);
    assert_all_hold(all(permuted), &[&[2, 1, 1, 0], &[20, 21, 22, 10], &[2, 3, 4, 1]]);
    let permuted = sparse::permute_2d_sparse_data_input1d(swap, lengths, ids, 2, None, Some(5))?;
    assert_all_hold(all(permuted), &[&[2, 1, 1, 0], &[20, 21, 22, 10, 0]]);

    let elements =
        sparse::expand_into_jagged_permute(swap, &ints(&[0, 1, 4]), &ints(&[0, 3, 4]), 4)?;
    assert_holds(&elements, &[1, 2, 3, 0]);
    assert_holds(&sparse::invert_permute(&elements)?, &[3, 0, 1, 2]);
    Ok(())
}

fn selections(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (lengths, offsets) = (&ints(&[1, 0, 2, 1]), &ints(&[0, 1, 1, 3, 4]));
    let (ids, weights, swap) = (&ints(&[10, 20, 21, 22]), &floats(&[1, 2, 3, 4]), &ints(&[1, 0]));
    let (values, lengths, picked) = sparse::keyed_jagged_index_select_dim1(
        ids,
        lengths,
        offsets,
        swap,
        2,
        Some(weights),
        None,
    )?;
    assert_holds(&values, &[10, 22, 20, 21]);
    assert_holds(&lengths, &[0, 1, 1, 2]);
    assert_holds(&picked.unwrap(), &[1, 4, 2, 3]);

    let (matrix, ends, new_ends) = (&weights.view([4, 1]), &ints(&[1, 4]), &ints(&[3, 4]));
    let rows = sparse::jagged_index_select_2d_forward_v2(matrix, swap, ends, new_ends, None)?;
    assert_holds(&rows, &[2, 3, 4, 1]);
    Ok(())
}

fn bucketize(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (lengths, ids, block_sizes) = (&ints(&[3, 1]), &ints(&[7, 2, 5, 11]), &ints(&[5]));
    let split = |wants_places, weights, bounds, keeps_ids| {
        let (lengths, ids, weights, positions, places) = sparse::block_bucketize_sparse_features(
            lengths,
            ids,
            wants_places,
            wants_places,
            block_sizes,
            2,
            weights,
            None,
            bounds,
            keeps_ids,
            None,
            None,
        )?;
        Ok([Some(lengths), Some(ids), weights, positions, places].into_iter().flatten())
    };
    let weights = floats(&[1, 2, 3, 4]);
    assert_all_hold(
        split(true, Some(&weights), None, false)?,
        &[&[1, 0, 2, 1], &[2, 2, 0, 5], &[2, 1, 3, 4], &[1, 0, 2, 0], &[1, 0, 2, 3]],
    );
    let bounds = ints(&[0, 6, 12]);
    let bounds = [&bounds];
    assert_all_hold(split(false, None, Some(&bounds), true)?, &[&[2, 0, 1, 1], &[2, 5, 7, 11]]);
    Ok(())
}

fn ids(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (offsets, ids) = (&ints(&[0, 3, 4]), &ints(&[7, 2, 7, 5]));
    let distinct = sparse::jagged_unique_indices(&ints(&[0, 10]), &ints(&[0, 1]), offsets, ids)?;
    assert_all_hold(<[_; 4]>::from(distinct), &[&[2, 1], &[0, 2, 3], &[2, 5, 7], &[2, 0, 2, 1]]);
    assert_holds(&sparse::segment_sum_csr(2, &ints(&[0, 1, 1, 2]), ids)?, &[9, 0, 12]);
    Ok(())
}

fn pooled_columns(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let embeddings = floats(&[1, 2, 2, 3, 3, 3]).view([1, 6]);
    let (offsets, permute) = (&ints(&[0, 1, 3, 6]), &ints(&[2, 0, 1]));
    let (new_offsets, inverse) = (&ints(&[0, 3, 4, 6]), &ints(&[1, 2, 0]));
    let moved = sparse::permute_pooled_embs(&embeddings, offsets, permute, new_offsets, inverse)?;
    assert_holds(&moved, &[3, 3, 3, 1, 2, 2]);
    assert_eq!(
        sparse::permute_pooled_embs(&moved, new_offsets, inverse, offsets, permute)?,
        embeddings
    );
    Ok(())
}

fn regrouping(device: Device) -> Result<(), Error> {
    let (_, floats) = vectors_on(device);
    let matrices = [&floats(&[1, 2, 3]).view([1, 3]), &floats(&[4]).view([1, 1])];
    let (keys, widths): (&[&[_]], &[&[_]]) = (&[&["a", "b"], &["c"]], &[&[1, 2], &[1]]);
    let groups: &[&[_]] = &[&["c", "a"], &["a"]];
    assert_all_hold(
        sparse::regroup_keyed_tensor(&matrices, keys, widths, groups)?,
        &[&[4, 1], &[1]],
    );
    for wrong in [&matrices[..1], &[matrices[1], matrices[0]], &[]] {
        let error = sparse::regroup_keyed_tensor(wrong, keys, widths, groups).unwrap_err();
        assert!(error.to_string().contains("the sums of lengths, [3, 1], got shapes"), "{error}");
    }

    let (plan, before, after, new_widths) =
        &sparse::kt_regroup_arguments(matrices[0], keys, widths, groups)?;
    assert_eq!(new_widths, &[2, 1]);
    let moved = sparse::permute_multi_embedding(&matrices, plan, before, after, new_widths)?;
    let grads = [&moved[0], &moved[1]];
    let grads = sparse::permute_multi_embedding_backward(&grads, plan, before, after, &[3, 1])?;
    assert_all_hold(moved, &[&[4, 1], &[1]]);
    assert_all_hold(grads, &[&[2, 0, 0], &[4]]);
    Ok(())
}

fn rows(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let matrices = [&floats(&[1, 2, 3, 4]).view([2, 2]), &floats(&[5, 6]).view([2, 1])];
    let picks = [&ints(&[1, 1]), &ints(&[1, 0])];
    let rows = sparse::group_index_select_dim0(&matrices, &picks)?;
    let grads = sparse::group_index_select_dim0_backward(&[&rows[0], &rows[1]], &picks, &[2, 2])?;
    assert_all_hold(rows, &[&[3, 4, 3, 4], &[6, 5]]);
    assert_all_hold(grads, &[&[0, 0, 6, 8], &[5, 6]]);

    let (flat, picks) = (&floats(&[1, 2, 3, 4, 5, 6]), &Tensor::cat(&picks, 0));
    let (counts, heights, widths) = (&[2, 2], &[2, 2], &[2, 1]);
    for (is_side_by_side, expected) in [(false, [3, 4, 3, 4, 6, 5]), (true, [3, 4, 6, 3, 4, 5])] {
        let rows =
            sparse::batch_index_select_dim0(flat, picks, counts, heights, widths, is_side_by_side)?;
        assert_holds(&rows, &expected);
        let grad = sparse::batch_index_select_dim0_backward(
            &rows,
            picks,
            counts,
            heights,
            widths,
            is_side_by_side,
        )?;
        assert_holds(&grad, &[0, 0, 6, 8, 5, 6]);
    }
    Ok(())
}
