//! The inverse of a permutation.

use super::cuda;
use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Element, Op, Tensor, op};

pub const INVERT: Op = op!("invert_permute(Tensor permute) -> Tensor", invert);

pub fn invert(permute: &Tensor) -> Result<Tensor> {
    let (dtype, device) = (permute.dtype(), permute.device());
    check::indices("permute", permute, device)?;
    if dtype == DType::I32 {
        check::countable("permute", permute)?;
    }
    let mut inverse = Tensor::empty(permute.sizes(), dtype, device)?;
    match device {
        _ if inverse.is_empty() => {}
        Device::Cpu if dtype == DType::I32 => scatter(permute, &mut inverse, |i| i as i32)?,
        Device::Cpu => scatter(permute, &mut inverse, |i| i)?,
        Device::Cuda(gpu) => cuda::invert(gpu, permute, &mut inverse)?,
    }
    Ok(inverse)
}

fn scatter<T>(permute: &Tensor, inverse: &mut Tensor, cast: impl Fn(i64) -> T) -> Result<()>
where
    T: Element + PartialEq + Into<i64>,
{
    let (permute, inverse) = (permute.contiguous()?, inverse.elements_mut::<T>());
    let targets = (0..).zip(permute.elements::<T>().iter().map(|&target| target.into()));
    let unset = cast(-1);
    inverse.fill(unset);
    for (i, target) in targets.clone() {
        inverse[check::below(Item("permute", i as usize), target, inverse.len())?] = cast(i);
    }
    // A repeated entry leaves a gap. Looking for gaps is cheaper than reading before each store.
    if inverse.contains(&unset) {
        for (i, target) in targets {
            let is_last = inverse[target as usize] == cast(i);
            ensure!(is_last, "permute must not repeat an entry, got {target} twice");
        }
    }
    Ok(())
}
