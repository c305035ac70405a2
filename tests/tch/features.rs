use serrate::{Error, features};
use tch::{Device, Tensor};

use crate::support::{assert_holds, on_each_device, vectors_on};

on_each_device!(floats, ids, strings);

fn floats(device: Device) -> Result<(), Error> {
    let (_, floats) = vectors_on(device);
    let values = &[&floats(&[1, 2, 3, 4])];
    assert_holds(&features::fused_bucketized(values, &[&floats(&[2, 4])])?[0], &[0, 1, 1, 2]);
    assert_holds(&features::fused_number_mask(values, &[&[3.0, 1.0]])?[0], &[0, 1, 0, 1]);
    Ok(())
}

fn ids(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let column = &[&ints(&[13, -1])];
    assert_holds(&features::fused_uint64_mod(column, &[10])?[0], &[3, 5]);
    assert_eq!(features::ids_encode(column, &[1])?, ints(&[(1 << 52) + 13, (1 << 53) - 1]));
    let hashes = features::fused_multi_hash(
        column,
        &[&ints(&[1, 3])],
        &[&ints(&[5, 7])],
        &[&ints(&[9, 3])],
    )?;
    assert_holds(&Tensor::cat(&hashes, 0), &[3, 4, 1, 1]);
    Ok(())
}

fn strings(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (texts, cuts) = features::fused_int64_to_string_int8(&[&ints(&[13, -1])])?;
    assert_holds(&texts[0], &[49, 51, 45, 49]);
    let (texts, cuts) = (&[&texts[0]], &[&cuts[0]]);
    assert_holds(&features::fused_string_mask(texts, cuts, &[&["-1", "1"]])?[0], &[1, 0]);
    assert_holds(
        &features::fused_hash(texts, cuts, "sdbm")?[0],
        &[49 * 65599 + 51, 45 * 65599 + 49],
    );
    Ok(())
}
