use serrate::{Error, features, jagged};
use tch::{Device, Tensor};

use crate::support::{assert_holds, on_each_device, vectors_on};

on_each_device!(cutoffs, ids, conversions, pooling, tiles);

fn cutoffs(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (values, limits) = (&[&ints(&[1, 2, 3, 4, 5, 6])], Tensor::from_slice(&[2]));
    let (left, right) = (Tensor::from_slice(&[true]), Tensor::from_slice(&[false]));
    let cut = features::fused_ragged_cutoff_2d(values, &[&ints(&[0, 5, 6])], &limits, &left)?;
    assert_holds(&Tensor::cat(&cut, 0), &[4, 5, 6, 0, 2, 3, 3, 0, 0, 1]);
    let (outer, inner) = (&[&ints(&[0, 3, 4])], &[&ints(&[0, 1, 3, 4, 6])]);
    let cut = features::fused_ragged_cutoff_3d(values, outer, inner, &limits, &right, &left)?;
    assert_holds(&Tensor::cat(&cut, 0), &[1, 2, 3, 5, 6, 0, 2, 4, 0, 1, 3, 3, 5]);
    Ok(())
}

fn ids(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (one, weight) = (ints(&[0, 1]), floats(&[3]));
    let (ids, _, weights) =
        features::feature_cross_ragged(&ints(&[2]), &one, &weight, &ints(&[1]), &one, &weight)?;
    assert_eq!(ids, ints(&[-1274954391096260390]));
    assert_holds(&weights, &[9]);
    assert_holds(&features::merge_offsets(&[&one, &ints(&[0, 2])], &ints(&[1, 2]))?, &[0, 1, 3]);
    let (unique, counts, _) = features::ids_partition(&ints(&[65541, -1, 5, 21846, 5]), 3)?;
    assert_holds(&unique, &[5, 65541, 21846, -1]);
    assert_holds(&counts, &[2, 1, 1]);
    Ok(())
}

fn conversions(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let dense = jagged::ragged_to_dense(&ints(&[1, 2, 3]), &[&ints(&[0, 1, 3])], -1.0)?;
    assert_holds(&dense, &[1, -1, 2, 3]);
    let (values, offsets) = jagged::dense_to_ragged(&dense, &ints(&[-1]))?;
    assert_holds(&values, &[1, 2, 3]);
    assert_holds(&jagged::gen_segment_indices_by_offset(&offsets, None)?, &[0, 1, 1]);
    Ok(())
}

fn pooling(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (table, picks, offsets) =
        (floats(&[4, 6]).view([2, 1]), ints(&[0, 1, 1]), ints(&[0, 2, 3]));
    assert_holds(&jagged::gather(&picks, &table)?, &[4, 6, 6]);
    let means = jagged::segment_reduce_forward(&table, None, &picks, &offsets, "mean")?;
    assert_holds(&means, &[5, 6]);
    assert_holds(
        &jagged::segment_reduce_backward(&means, None, &picks, &offsets, 2, "sum")?,
        &[5, 11],
    );
    let segments = ints(&[1, 1, 0]);
    let shares = jagged::segment_mean(&table, None, &segments, 2)?;
    assert_holds(&jagged::segment_sum(&table, Some(&shares), Some(&picks), &segments, 2)?, &[6, 5]);
    Ok(())
}

fn tiles(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (table, picks, offsets) =
        (floats(&[4, 6]).view([2, 1]), ints(&[0, 1, 1]), ints(&[0, 2, 3]));
    let (rows, batch_seq) = jagged::ragged_tile(&[2], &[2], &picks, &offsets, &table, None)?;
    assert_holds(&rows, &[4, 6, 6, 0]);
    assert_holds(
        &jagged::ragged_tile_back(&batch_seq, 2, &picks, &offsets, &rows, None)?,
        &[4, 12],
    );
    Ok(())
}
