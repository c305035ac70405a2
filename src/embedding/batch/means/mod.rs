//! Makes the weights with which one summing lookup gives some features their means.

#[allow(unsafe_code)]
mod cuda;

use super::{Bags, IdRules, PADDING, count_features};
use crate::error::Result;
use crate::torch::{DType, Device, Op, Tensor, op};

pub const FACTORS: Op = op!(
    "_embedding_forward__mean_factors(Tensor indices, Tensor offsets, Tensor is_mean, \
     Tensor? id_rules) -> Tensor",
    factors,
);

/// A mean does not count padding. An id outside every bag has the factor 0.
fn factors(
    ids: &Tensor,
    offsets: &Tensor,
    is_mean: &Tensor,
    id_rules: Option<&Tensor>,
) -> Result<Tensor> {
    let device = ids.device();
    let bags = Bags::new(ids, offsets, count_features("is_mean", is_mean, 0, device)?, device)?;
    let rules = IdRules::new(id_rules, is_mean.numel(), device)?;
    let mut factors = Tensor::zeros(ids.sizes(), DType::F32, device)?;
    match device {
        _ if ids.is_empty() || bags.count() == 0 => {}
        Device::Cpu => on_cpu(bags, &is_mean.indices()?, &rules, factors.elements_mut())?,
        Device::Cuda(gpu) => cuda::factors(gpu, bags, is_mean, &rules, &mut factors)?,
    }
    Ok(factors)
}

fn on_cpu(bags: Bags, is_mean: &[i64], rules: &IdRules, factors: &mut [f32]) -> Result<()> {
    let (ids, offsets) = (bags.ids.indices()?, bags.offsets.indices()?);
    for (bag, ends) in offsets.windows(2).enumerate() {
        let end = ends[1].clamp(0, ids.len() as i64);
        let positions = ends[0].clamp(0, end) as usize..end as usize;
        let feature = bag / bags.batch_size;
        let rule = rules.of(feature, Some(PADDING));
        let count = match is_mean[feature] {
            0 => 1,
            _ => ids[positions.clone()].iter().filter(|&&id| !rule.is_padding(id)).count().max(1),
        };
        factors[positions].fill(1.0 / count as f32);
    }
    Ok(())
}
