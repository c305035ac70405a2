use serrate::{Error, fp8};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_holds, on_each_device};

on_each_device!(fused_cat);

fn fused_cat(device: Device) -> Result<(), Error> {
    let half = |value| Tensor::full([1, 64], value, (Kind::BFloat16, device));
    let (codes, scale) = fp8::fused_cat_fp8(&half(896), &half(2), false)?;
    assert_eq!(codes.kind(), Kind::Float8e4m3fn);
    assert_holds(&codes, &[[448; 64], [1; 64]].concat());
    assert_holds(&scale, &[2]);
    Ok(())
}
