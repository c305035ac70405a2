use serrate::{Error, jagged, sparse};
use tch::Device;

use crate::support::{assert_holds, on_each_device, vectors_on};

on_each_device!(joins, cuts, reductions, products, padding, requests);

fn joins(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let offsets = [&ints(&[0, 2, 3]), &ints(&[0, 1, 2])];
    let (values, joined) =
        jagged::jagged_concat(&[&floats(&[1, 2, 3]), &floats(&[8, 9])], &offsets, None)?;
    assert_holds(&values, &[1, 2, 8, 3, 9]);
    assert_holds(&joined, &[0, 3, 5]);
    assert_holds(&jagged::jagged_split(&values, &offsets, Some(&[3, 3]))?[1], &[8, 9, 0]);
    Ok(())
}

fn cuts(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (values, lengths, starts) = (floats(&[1, 2, 3, 4, 5]), ints(&[4, 1]), ints(&[1, 0]));
    assert_holds(
        &jagged::jagged_truncate(&values, &ints(&[0, 4, 5]), 2, "last", None)?.0,
        &[3, 4, 5],
    );
    let (kept, kept_lengths) = jagged::jagged_slice(&values, &lengths, Some(&starts), 2)?;
    assert_holds(&kept, &[2, 3, 5]);
    let back = jagged::jagged_slice_forward(
        &kept,
        &kept_lengths,
        &ints(&[0, 0]),
        &lengths,
        &starts,
        5,
        2,
    )?;
    assert_holds(&back, &[0, 2, 3, 0, 5]);
    assert_holds(&jagged::masked_select_jagged_1d(&values, &lengths, &values.gt(2))?.1, &[2, 1]);
    assert_holds(&jagged::lengths_range(&lengths, None)?, &[0, 1, 2, 3, 0]);
    Ok(())
}

fn reductions(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (values, offsets) = (floats(&[4, 4, 9]), ints(&[0, 2, 2, 3]));
    let sums = jagged::jagged_reduce(&values, &offsets, "sum")?;
    assert_holds(&sums, &[8, 0, 9]);
    assert_holds(&jagged::jagged_broadcast(&sums, &offsets, None)?, &[8, 8, 9]);
    let shares = jagged::jagged_softmax(&values, &offsets, 3)?;
    assert_holds(&(&shares * 2), &[1, 1, 2]);
    assert_holds(
        &jagged::jagged_softmax_backward(&floats(&[4, 0, 4]), &shares, &offsets, 3)?,
        &[1, -1, 0],
    );
    Ok(())
}

fn products(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (x, offsets) = (floats(&[1, 2, 3]).view([3, 1]), ints(&[0, 2, 3]));
    let squares = jagged::jagged_jagged_bmm(&x, &x, &offsets, 3, false)?;
    assert_holds(&squares, &[5, 9]);
    assert_holds(&jagged::jagged_dense_bmm(&x, &offsets, &squares, 1, false)?, &[5, 0, 27]);
    Ok(())
}

fn padding(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (values, lengths) = (floats(&[1, 2, 3, 4]), ints(&[3, 1]));
    let packed = jagged::pack_segments(&values, &lengths, 2)?;
    assert_holds(&packed, &[1, 2, 4, 0]);
    assert_holds(&jagged::pack_segments_backward(&packed, &lengths, 4, 2)?, &[1, 2, 0, 4]);
    let dense =
        jagged::stacked_jagged_2d_to_dense(&values, &lengths.view([2, 1]), &[0, 3, 4], &[1, 2], 9)?;
    assert_eq!(dense.len(), 2);
    assert_holds(&dense[1], &[4, 9]);
    Ok(())
}

fn requests(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let requests = ints(&[0, 2]);
    assert_holds(
        &sparse::reorder_batched_ad_lengths(&ints(&[1, 2]), &requests, 2, true, 0)?,
        &[1, 1, 2, 2],
    );
    let (before, after) = (ints(&[0, 1, 3]), ints(&[0, 1, 2, 4, 6]));
    let ids = sparse::reorder_batched_ad_indices(
        &before,
        &ints(&[7, 8, 9]),
        &after,
        &requests,
        2,
        Some(6),
    )?;
    assert_holds(&ids, &[7, 7, 8, 9, 8, 9]);
    Ok(())
}
