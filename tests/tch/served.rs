use serrate::Error;
use serrate::embedding::{self, PoolingMode, QuantizedTable, QuantizedTables, ServedFormat};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_fails, assert_holds, on_each_device, vectors_on};

on_each_device!(codecs, pruning, tables, refusals);

fn codecs(device: Device) -> Result<(), Error> {
    let row = &vectors_on(device).1(&[-2, 0, 2, 4]);
    let decoded = [
        embedding::fused_nbit_rowwise_to_float(
            &embedding::float_to_fused_nbit_rowwise(row, 2)?,
            2,
            1,
            true,
        )?,
        embedding::hfp8_to_float(&embedding::float_to_hfp8(row, 4, 7, 240.0)?, 4, 7)?,
        embedding::fp8_rowwise_to_float(&embedding::float_to_fp8_rowwise(row, true)?, true, 0)?,
        embedding::mx4_to_float(&embedding::float_to_mx4(row, 4, 2)?, 4, 0)?,
    ];
    decoded.iter().for_each(|each| assert_holds(each, &[-2, 0, 2, 4]));
    Ok(())
}

fn pruning(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (ids, offsets, rows) = (&ints(&[0, 1, 2]), &ints(&[0, 3]), &ints(&[1, -1, 0]));
    assert_holds(&embedding::pruned_array_lookup(ids, offsets, rows, offsets)?, &[1, -1, 0]);
    let mut slots = Tensor::full([3, 2], -1, (Kind::Int, device));
    embedding::pruned_hashmap_insert(ids, rows, offsets, &mut slots, offsets)?;
    assert_holds(&embedding::pruned_hashmap_lookup(ids, offsets, &slots, offsets)?, &[1, -1, 0]);
    Ok(())
}

fn two_tables(device: Device) -> Result<QuantizedTables, Error> {
    let floats = vectors_on(device).1(&[0, 15, 3, 3]).view([2, 2]);
    let rows = floats.to_kind(Kind::Half).view_dtype(Kind::Uint8);
    let halves = QuantizedTable { rows, dim: 2, format: ServedFormat::F16 };
    let tables = [QuantizedTable::of_floats(&(floats * 2), ServedFormat::Int4)?, halves];
    QuantizedTables::new(&tables, &[1, 0], device)
}

fn tables(device: Device) -> Result<(), Error> {
    let ((ints, floats), tables) = (vectors_on(device), two_tables(device)?);
    let (ids, offsets) = (&ints(&[0, 1, -1, 0]), &ints(&[0, 2, 4]));
    assert_holds(&tables.forward(ids, offsets, None, PoolingMode::Sum)?, &[3, 18, 0, 30]);
    let weights = floats(&[2, 1, 9, -1]);
    assert_holds(
        &tables.forward(ids, offsets, Some(&weights), PoolingMode::Sum)?,
        &[3, 33, 0, -30],
    );
    assert_holds(
        &tables.forward(ids, offsets, None, PoolingMode::None)?,
        &[0, 15, 3, 3, 0, 0, 0, 30],
    );
    Ok(())
}

fn refusals(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let beyond =
        two_tables(device)?.forward(&ints(&[2]), &ints(&[0, 1, 1]), None, PoolingMode::Sum);
    assert_fails(beyond, "indices[0] is 2, but the table of feature 0 has 2 rows");
    let vast = floats(&[-1_000_000, 0]).view([1, 2]);
    assert_fails(QuantizedTable::of_floats(&vast, ServedFormat::Int8), "beyond float16's range");
    let rows = Tensor::zeros([2, 7], (Kind::Uint8, device));
    let truncated = QuantizedTable { rows, dim: 4, format: ServedFormat::Int8 };
    assert_fails(QuantizedTables::new(&[truncated], &[0], device), "rows of at least 8 bytes");
    Ok(())
}
