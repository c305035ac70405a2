//! Joins the ids and offsets of many features, as `csrc/embedding/batch/join.cu` describes.

#[allow(unsafe_code)]
mod cuda;

use std::borrow::Cow;
use std::iter;

use super::{IdRule, IdRules, PADDING};
use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::{DType, Device, InPlace, MaybeCopied, Op, Tensor, op, parallel};

pub const JOIN: Op = op!(
    "_embedding_forward__join(Tensor[] ids, Tensor?[] offsets, int[] bases, SymInt batch_size, \
     int? padding, Tensor(a!) flag, Tensor? id_rules) -> (Tensor, Tensor, Tensor?)",
    join,
);

/// The compiler cannot trace an op that writes and has an optional result.
pub const JOIN_ROWS: Op = op!(
    "_quantized_lookup__join(Tensor[] ids, Tensor?[] offsets, SymInt[] bases, SymInt batch_size, \
     int? padding, Tensor(a!) flag) -> (Tensor, Tensor)",
    |ids: &[Tensor],
     offsets: &[Option<Tensor>],
     bases: &[i64],
     size: i64,
     padding: Option<i64>,
     flag: &InPlace| {
        join(ids, offsets, bases, size, padding, flag, None).map(|(ids, offsets, _)| (ids, offsets))
    },
);

/// One feature's part of a batch, once it is checked.
struct Feature<'a> {
    /// They are one stride apart.
    ids: MaybeCopied<'a>,
    offsets: Option<&'a Tensor>,
    base: i64,
    /// Without offsets, every bag has this many ids.
    bag_length: usize,
    first_id: usize,
}

struct Join<'a> {
    features: Vec<Feature<'a>>,
    batch_size: usize,
    padding: Option<i64>,
    rules: IdRules<'a>,
    flag: &'a InPlace,
}

/// The ids and the offsets. With rules, it also tells which features' ids must be dropped.
type Joined = (Tensor, Tensor, Option<Tensor>);

/// Each feature's offsets begin at its base. Unsound ones set `flag` to their feature plus 1.
fn join(
    ids: &[Tensor],
    offsets: &[Option<Tensor>],
    bases: &[i64],
    batch_size: i64,
    padding: Option<i64>,
    flag: &InPlace,
    id_rules: Option<&Tensor>,
) -> Result<Joined> {
    let (device, batch_size) = (flag.device(), check::below("batch_size", batch_size, 1 << 32)?);
    check::counter("flag", flag, device)?;
    check::same_length(("ids", ids.len()), ("offsets", offsets.len()))?;
    check::same_length(("ids", ids.len()), ("bases", bases.len()))?;
    let (mut features, mut num_ids) = (list::with_capacity(ids.len())?, 0);
    for (number, ((ids, offsets), &base)) in iter::zip(ids, offsets).zip(bases).enumerate() {
        let feature = Feature::new(number, ids, offsets.as_ref(), batch_size, device)?;
        features.push(Feature { base, first_id: num_ids, ..feature });
        num_ids += ids.numel();
    }

    let are_narrow = ids.iter().all(|each| each.dtype() == DType::I32);
    let dtype = if are_narrow { DType::I32 } else { DType::I64 };
    let rules = IdRules::new(id_rules, features.len(), device)?;
    // Without samples, no thread of a GPU has a feature.
    let allocate = if batch_size == 0 { Tensor::zeros } else { Tensor::empty };
    let mut joined = (
        Tensor::empty(&[num_ids], dtype, device)?,
        Tensor::empty(&[features.len() * batch_size + 1], DType::I64, device)?,
        id_rules.map(|_| allocate(&[features.len()], DType::Bool, device)).transpose()?,
    );
    let join = Join { features, batch_size, padding, rules, flag };
    match device {
        Device::Cpu => join.on_cpu(&mut joined)?,
        Device::Cuda(gpu) => cuda::join(gpu, &join, &mut joined)?,
    }
    Ok(joined)
}

impl<'a> Feature<'a> {
    fn new(
        number: usize,
        ids: &'a Tensor,
        offsets: Option<&'a Tensor>,
        batch_size: usize,
        on: Device,
    ) -> Result<Self> {
        let (name, count) = (Item("ids", number), ids.numel());
        check::device(name, ids, on)?;
        check::dtype(name, ids, DType::INDICES)?;
        let bag_length = count.checked_div(batch_size).unwrap_or(0);
        match offsets {
            Some(offsets) if batch_size > 0 => {
                let (name, len) = (Item("offsets", number), offsets.numel());
                check::indices(name, offsets, on)?;
                ensure!(
                    len == batch_size || len == batch_size + 1,
                    "{name} must have {batch_size} entries or one more, got {len}"
                );
            }
            _ => ensure!(
                bag_length * batch_size == count,
                "{name} must have as many ids for each of {batch_size} samples, got {count}"
            ),
        }
        let offsets = offsets.filter(|_| batch_size > 0);
        Ok(Self { ids: ids.flattened()?.0, offsets, base: 0, bag_length, first_id: 0 })
    }
}

impl Join<'_> {
    #[allow(unsafe_code)]
    fn on_cpu(&self, (ids, offsets, are_unsound): &mut Joined) -> Result<()> {
        let offsets = offsets.elements_mut::<i64>();
        let mut joined = list::with_capacity(ids.numel())?;
        let mut first_unsound = None;
        for (number, feature) in self.features.iter().enumerate() {
            let starts = &mut offsets[number * self.batch_size..][..self.batch_size];
            let rule = self.rules.of(number, self.padding);
            let is_unsound = !self.append(feature, rule, &mut joined, starts)?;
            if is_unsound {
                first_unsound.get_or_insert(number);
            }
            if let Some(flags) = are_unsound {
                flags.bytes_mut()[number] = (is_unsound && !feature.ids.is_empty()).into();
            }
        }
        offsets[offsets.len() - 1] = joined.len() as i64;
        parallel::fill_indices(ids, 2 * size_of::<i64>(), |position| joined[position]);
        if let Some(number) = first_unsound {
            // SAFETY: no slice of an argument is in use any more.
            unsafe { self.flag.store_index(&[0], number as i64 + 1) };
        }
        Ok(())
    }

    /// Returns whether the feature's offsets are sound.
    fn append(
        &self,
        feature: &Feature,
        rule: IdRule,
        joined: &mut Vec<i64>,
        starts: &mut [i64],
    ) -> Result<bool> {
        let (ids, stated) =
            (feature.ids.indices()?, feature.offsets.map(Tensor::indices).transpose()?);
        let start_of = |sample: usize| match stated.as_ref().map(|all: &Cow<[i64]>| all.get(sample))
        {
            None => sample * feature.bag_length,
            Some(Some(offset)) => offset.wrapping_sub(feature.base) as usize,
            Some(None) => ids.len(),
        };
        for (sample, start) in starts.iter_mut().enumerate() {
            let own = if sample == 0 { 0 } else { start_of(sample).min(ids.len()) };
            *start = (feature.first_id + own) as i64;
        }

        let (end, is_padding) = (start_of(self.batch_size), |id: i64| rule.is_padding(id));
        let is_sound = start_of(0) == 0
            && (0..=self.batch_size).map(start_of).is_sorted()
            && end <= ids.len()
            && ids.get(end).is_none_or(|&id| is_padding(id));
        let (in_bags, rest) = ids.split_at(if is_sound { end } else { 0 });
        if rule.is_raw() {
            joined.extend_from_slice(&ids);
        } else {
            joined.extend(in_bags.iter().map(|&id| match id {
                _ if is_padding(id) => PADDING,
                PADDING => cuda::BAD_ID,
                _ => id,
            }));
            joined.extend(iter::repeat_n(PADDING, rest.len()));
        }
        Ok(is_sound && rest.iter().all(|&id| is_padding(id)))
    }
}
