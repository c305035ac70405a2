use serrate::{Error, fp8};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_holds, on_each_device};

on_each_device!(fused_cat, fp4_into_a_cache);

fn fused_cat(device: Device) -> Result<(), Error> {
    let half = |value| Tensor::full([1, 64], value, (Kind::BFloat16, device));
    let (codes, scale) = fp8::fused_cat_fp8(&half(896), &half(2), false)?;
    assert_eq!(codes.kind(), Kind::Float8e4m3fn);
    assert_holds(&codes, &[[448; 64], [1; 64]].concat());
    assert_holds(&scale, &[2]);
    Ok(())
}

fn fp4_into_a_cache(device: Device) -> Result<(), Error> {
    let half = |value| Tensor::full([1, 64], value, (Kind::BFloat16, device));
    let (codes, scales) = fp8::fused_cat_fp4(&half(6), &half(2))?;
    let mut cache = Tensor::zeros([1, 1, 1, 68], (Kind::Uint8, device));
    let [key_slots, scale_slots] = [0_i64, 64].map(|slot| Tensor::from_slice(&[slot]).to(device));
    fp8::indexer_k_cache_scatter_op(&codes, &scales, &mut cache, &key_slots, &scale_slots, 1)?;
    assert_holds(&cache, &[&[0x77; 32][..], &[0x66; 32], &[127, 127, 126, 126]].concat());
    Ok(())
}
