use serrate::{Error, embedding};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_holds, on_each_device, vectors_on};

on_each_device!(lookups, int8_rows, bounds_check, index_utilities);

fn lookups(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (table, start, dims) = (&floats(&[1, 256, 3, 4]), &ints(&[0]), &ints(&[0, 2]));
    let (ids, offsets, weights) = (&ints(&[1, 0, 1]), &ints(&[0, 2, 3]), &floats(&[2, 0, -1]));

    let pool = |weights, dtype| {
        embedding::dense_embedding_forward(table, start, dims, 2, ids, offsets, 0, weights, dtype)
    };
    assert_holds(&pool(Some(weights), 0)?, &[6, 8, -3, -4]);
    let rows = embedding::dense_embedding_nobag_forward(table, start, 2, ids, offsets, 1)?;
    assert_eq!(rows.kind(), Kind::Half);
    assert_holds(&rows, &[3, 4, 1, 256, 3, 4]);

    let (coded, bytes) = (&pool(None, 2)?, &ints(&[0, 10]));
    let sums = embedding::fused_8bit_rowwise_quantized_to_float_mixed_dim(coded, bytes, 1)?;
    assert_holds(&sums, &[4, 260, 3, 4]);

    let mut host = embedding::new_host_mapped_tensor(table, &[4])?;
    host.copy_(table);
    let (none, cache) = (&floats(&[]), &floats(&[10, 20]).view([1, 2]));
    let (places, hits) = (&ints(&[2]), &ints(&[0, -1, -1]));
    let sums = embedding::split_embedding_forward(
        none, &host, cache, places, start, dims, 2, ids, offsets, 0, None, hits, 0,
    )?;
    assert_holds(&sums, &[11, 276, 3, 4]);
    let rows = embedding::split_embedding_nobag_forward(
        none, &host, cache, places, start, 2, ids, offsets, hits, 0,
    )?;
    assert_holds(&rows, &[10, 20, 1, 256, 3, 4]);
    Ok(())
}

fn int8_rows(device: Device) -> Result<(), Error> {
    let (_, floats) = vectors_on(device);
    let coded = embedding::float_to_fused_8bit_rowwise_quantized(&floats(&[1, 256]))?;
    assert_holds(&coded.narrow(0, 0, 2), &[0, 255]);
    assert_holds(&embedding::fused_8bit_rowwise_quantized_to_float(&coded, 0)?, &[1, 256]);
    let range_first = coded.roll([-2], [0]);
    let row =
        embedding::fused_8bit_rowwise_quantized_to_float_or_half(&range_first, 1, false, true)?;
    assert_eq!(row.kind(), Kind::Half);
    assert_holds(&row, &[1, 256]);
    Ok(())
}

fn bounds_check(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (mut ids, mut offsets, mut warning) = (ints(&[4, 9, 4]), ints(&[0, 2, 5]), ints(&[0]));
    embedding::bounds_check_indices(&ints(&[5]), &mut ids, &mut offsets, 1, &mut warning, None)?;
    assert_holds(&Tensor::cat(&[&ids, &offsets, &warning], 0), &[4, 0, 4, 0, 2, 3, 2]);

    let (rows, first_bags) = (ints(&[5, 3]), ints(&[0, 2, 2]));
    embedding::bounds_check_indices(
        &rows,
        &mut ids,
        &mut offsets,
        0,
        &mut warning,
        Some(&first_bags),
    )?;
    embedding::bounds_check_indices(&rows, &mut ids, &mut offsets, 2, &mut warning, None)?;
    assert_holds(&ids, &[4, 0, 0]);
    Ok(())
}

fn index_utilities(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (ids, offsets) = (ints(&[4, 0, 4]), ints(&[0, 2, 3]));
    let (distinct, count, counts, positions) = embedding::get_unique_indices(&ids, 5, true, false)?;
    assert_holds(&distinct, &[0, 4, 0]);
    assert_holds(&count, &[2]);
    assert_holds(&counts.unwrap(), &[1, 2, 0]);
    assert!(positions.is_none());
    let (_, rows, bags, ..) =
        embedding::transpose_embedding_input(&ints(&[0, 5]), 3, &ids, &offsets, false)?;
    assert_holds(&rows, &[0, 4, 4]);
    assert_holds(&bags, &[0, 0, 1]);

    let lanes = Tensor::arange(32, (Kind::Int64, device));
    assert_holds(&embedding::radix_sort_pairs(&ids, &offsets, 0, None)?.1, &[2, 0, 3]);
    assert_eq!(embedding::warp_bitonic_sort(&lanes, &lanes, false)?.1, lanes.flip(0));
    Ok(())
}
