use serrate::{Error, jagged};
use tch::{Device, Tensor};

use crate::support::{assert_holds, on_each_device, vectors_on};

on_each_device!(conversions, elementwise, matmul, selection, offsets);

/// The values and the offsets of `[[1], [2, 3, 4]]`, and the dense `[[10, 20], [30, 40]]`.
fn operands(device: Device) -> [Tensor; 3] {
    let (ints, floats) = vectors_on(device);
    let dense = floats(&[10, 20, 30, 40]).view([2, 2, 1]);
    [floats(&[1, 2, 3, 4]).view([4, 1]), ints(&[0, 1, 4]), dense]
}

fn conversions(device: Device) -> Result<(), Error> {
    let [x, level, y] = operands(device);
    let offsets = &[&level];
    let dense = jagged::jagged_to_padded_dense(&x, offsets, &[2], -1.0)?;
    assert_eq!((dense.size(), dense.device()), (vec![2, 2, 1], device));
    assert_holds(&dense, &[1, -1, 2, 3]);
    assert_holds(&jagged::jagged_2d_to_dense(&x, &level, 2)?, &[1, 0, 2, 3]);
    assert_holds(&jagged::jagged_1d_to_dense(&x.squeeze(), &level, 2, 9)?, &[1, 9, 2, 3]);
    assert_holds(&jagged::dense_to_jagged(&y, offsets, None)?, &[10, 30, 40, 0]);
    assert_holds(&jagged::dense_to_jagged(&y.transpose(0, 1), offsets, Some(2))?, &[10, 20]);

    let expected = Tensor::from_slice(&[10_f32, 30.0, 40.0, 0.0]).to(device);
    assert_eq!(jagged::jagged_to_padded_dense_backward(&y, offsets, 4)?, expected.view([4, 1]));
    assert_eq!(jagged::jagged_to_padded_dense_backward(&y.squeeze(), offsets, 4)?, expected);
    Ok(())
}

fn elementwise(device: Device) -> Result<(), Error> {
    let [x, level, y] = operands(device);
    let offsets = &[&level];
    assert_holds(&jagged::jagged_dense_elementwise_add(&x, offsets, &y)?, &[11, 20, 32, 43]);
    let sums = jagged::jagged_dense_elementwise_add_jagged_output(&x, offsets, &y)?;
    assert_holds(&sums, &[11, 32, 43, 4]);
    let sums =
        jagged::jagged_dense_dense_elementwise_add_jagged_output(&x, offsets, &y, &(&y / 10))?;
    assert_holds(&sums, &[12, 35, 47, 4]);
    assert_holds(&jagged::jagged_dense_elementwise_mul(&x, offsets, &y)?, &[10, 60, 120, 0]);
    let (for_x, for_y) = jagged::jagged_dense_elementwise_mul_backward(&(&x + 1), offsets, &y, &x)?;
    assert_holds(&for_x, &[20, 90, 160, 0]);
    assert_holds(&for_y, &[2, 0, 6, 12]);
    let products = jagged::jagged_to_dense_elementwise(&x, &y, offsets, &[2], 5.0, true)?;
    assert_holds(&products, &[10, 100, 60, 120]);
    assert_holds(&jagged::dense_to_jagged_elementwise(&y, &x, offsets, false)?, &[11, 32, 43, 4]);
    assert_holds(&jagged::jagged_jagged_elementwise(&x, &x, true)?, &[1, 4, 9, 16]);
    Ok(())
}

fn matmul(device: Device) -> Result<(), Error> {
    let [x, level, y] = operands(device);
    let v = y.squeeze();
    let sums = jagged::batched_dense_vec_jagged_2d_mul(&v, &x, &level)?;
    assert_holds(&sums, &[10, 180]);
    let (for_v, for_x) =
        jagged::batched_dense_vec_jagged_2d_mul_backward(&sums.ones_like(), &v, &x, &level)?;
    assert_holds(&for_v, &[1, 0, 2, 3]);
    assert_holds(&for_x, &[10, 30, 40, 0]);
    Ok(())
}

fn selection(device: Device) -> Result<(), Error> {
    let ([x, ..], (ints, _)) = (operands(device), vectors_on(device));
    let (lengths, indices) = (ints(&[1, 3]), ints(&[0, 1, 0]));
    let (rows, selected) = jagged::jagged_index_select(&x, &lengths, &indices, None)?;
    assert_holds(&rows, &[1, 2, 3, 4, 1]);
    assert_holds(&selected, &[1, 3, 1]);
    assert_holds(
        &jagged::jagged_index_select_backward(&rows, &lengths, &indices, 4)?,
        &[2, 2, 3, 4],
    );
    Ok(())
}

fn offsets(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (lengths, level) = (ints(&[1, 3]), ints(&[0, 1, 4]));
    assert_holds(&jagged::asynchronous_inclusive_cumsum(&lengths)?, &[1, 4]);
    assert_holds(&jagged::asynchronous_exclusive_cumsum(&lengths)?, &[0, 1]);
    assert_holds(&jagged::asynchronous_complete_cumsum(&lengths)?, &[0, 1, 4]);
    assert_holds(
        &jagged::asynchronous_batched_complete_cumsum(&lengths.view([2, 1]))?,
        &[0, 1, 0, 3],
    );
    assert_holds(&jagged::offsets_range(&level, 5)?, &[0, 0, 1, 2, 0]);
    Ok(())
}
