//! Reorders a batch of requests, each of which has its ads' features one after the other, into
//! features, each of which has the ads of all requests.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::segments::{SegmentMoves, SourceRows};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

struct Reorder<'a> {
    /// The first ad of each request, and then the number of ads.
    batch_offsets: &'a Tensor,
    num_ads: usize,
    num_features: usize,
    /// The bags of the input.
    num_bags: usize,
    /// Whether a request has one bag of each feature, for all its ads.
    is_broadcast: bool,
}

impl<'a> Reorder<'a> {
    fn new(
        batch_offsets: &'a Tensor,
        num_ads: i64,
        num_bags: usize,
        is_broadcast: bool,
        on: Device,
    ) -> Result<Self> {
        check::indices("batch_offsets", batch_offsets, on)?;
        ensure!(!batch_offsets.is_empty(), "batch_offsets must have at least one entry, got none");
        let num_ads = check::size("num_ads_in_batch", num_ads)?;
        let (per_feature, what) =
            if is_broadcast { (batch_offsets.numel() - 1, "requests") } else { (num_ads, "ads") };
        ensure!(
            num_bags.is_multiple_of(per_feature),
            "the {per_feature} {what} must divide the {num_bags} bags"
        );
        if on == Device::Cpu {
            let offsets = batch_offsets.indices()?;
            check::ascending("batch_offsets", &offsets)?;
            let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
            ensure!(
                (first, last as usize) == (0, num_ads),
                "batch_offsets must run from 0 to the {num_ads} ads, got {first} to {last}"
            );
        }
        let num_features = num_bags.checked_div(per_feature).unwrap_or(0);
        Ok(Self { batch_offsets, num_ads, num_features, num_bags, is_broadcast })
    }

    /// Gives each feature `width` bags. Each gets its length, or else the number of the bag that
    /// is broadcast to it.
    fn bags(&self, lengths: Option<&Tensor>, width: usize) -> Result<Tensor> {
        let (dtype, device) =
            (lengths.map_or(DType::I32, Tensor::dtype), self.batch_offsets.device());
        let mut output = Tensor::empty(&[self.num_features.saturating_mul(width)], dtype, device)?;
        match device {
            _ if output.is_empty() => {}
            Device::Cuda(gpu) => cuda::reorder(gpu, self, lengths, width, &mut output)?,
            Device::Cpu => cpu::reorder(self, lengths, width, &mut output)?,
        }
        Ok(output)
    }

    /// Takes the offsets of the bags, before and after.
    fn groups(&self, offsets: [&Tensor; 2]) -> Result<Groups> {
        let count = self.num_features.saturating_mul(self.batch_offsets.numel() - 1);
        let list = |count, dtype| Tensor::empty(&[count], dtype, self.batch_offsets.device());
        let picks = list(count, DType::I32)?;
        check::countable("the features of all requests", &picks)?;
        let mut groups = Groups {
            picks,
            offsets: list(count + 1, DType::I64)?,
            new_offsets: list(count + 1, DType::I64)?,
        };
        match self.batch_offsets.device() {
            Device::Cpu => cpu::groups(self, offsets, &mut groups)?,
            Device::Cuda(gpu) => cuda::groups(gpu, self, offsets, &mut groups)?,
        }
        Ok(groups)
    }
}

/// The bags of one request and one feature move together.
struct Groups {
    /// The old number of each new group.
    picks: Tensor,
    offsets: Tensor,
    new_offsets: Tensor,
}

pub const LENGTHS: Op = op!(
    "reorder_batched_ad_lengths(Tensor cat_ad_lengths, Tensor batch_offsets, \
     SymInt num_ads_in_batch, bool broadcast_lengths=False, SymInt max_batch_size=0) -> Tensor",
    lengths,
);

pub fn lengths(
    lengths: &Tensor,
    batch_offsets: &Tensor,
    num_ads: i64,
    is_broadcast: bool,
    max_batch_size: i64,
) -> Result<Tensor> {
    let lengths = check::flat_indices("cat_ad_lengths", lengths, lengths.device())?;
    let reorder =
        Reorder::new(batch_offsets, num_ads, lengths.numel(), is_broadcast, lengths.device())?;
    ensure!(
        max_batch_size == 0 || max_batch_size >= num_ads,
        "max_batch_size must be 0, or at least the {num_ads} ads, got {max_batch_size}"
    );
    reorder.bags(Some(&lengths), max_batch_size.max(num_ads) as usize)
}

pub const VALUES: Op = op!(
    "_reorder_batched_ad_indices(Tensor cat_ad_indices, Tensor cat_ad_offsets, \
     Tensor reordered_cat_ad_offsets, Tensor batch_offsets, SymInt num_ads_in_batch, \
     SymInt? num_indices_after_broadcast) -> (Tensor, Tensor, Tensor?, Tensor?)",
    values,
);

/// Returns the values, and for the gradient the picks, with their offsets unless those are given.
pub fn values(
    values: &Tensor,
    offsets: &Tensor,
    new_offsets: &Tensor,
    batch_offsets: &Tensor,
    num_ads: i64,
    broadcast_size: Option<i64>,
) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>)> {
    let rows = match values.rank() {
        1 => SourceRows::of_elements(values),
        2 => SourceRows::of_matrix(values),
        _ => Err(invalid!("the values must be 1-D or 2-D, got shape {:?}", values.sizes())),
    }?;
    check::indices("cat_ad_offsets", offsets, values.device())?;
    check::indices("reordered_cat_ad_offsets", new_offsets, values.device())?;
    check::countable("cat_ad_offsets", offsets)?;
    ensure!(!offsets.is_empty(), "cat_ad_offsets must have at least one entry, got none");
    let reorder = Reorder::new(
        batch_offsets,
        num_ads,
        offsets.numel() - 1,
        broadcast_size.is_some(),
        values.device(),
    )?;
    let count = reorder.num_features.saturating_mul(reorder.num_ads).saturating_add(1);
    check::count(
        "reordered_cat_ad_offsets",
        new_offsets.numel(),
        count,
        "one more than the features of all ads",
    )?;
    check::offsets("cat_ad_offsets", offsets, Some((rows.count, "values")))?;
    check::offsets("reordered_cat_ad_offsets", new_offsets, None)?;

    let apply = |picks: &Tensor, offsets: &Tensor, new_offsets: &Tensor, size| {
        let moves = SegmentMoves::new("batch_offsets", picks, offsets, new_offsets);
        moves.apply(
            &rows,
            moves.output_size("num_indices_after_broadcast", Some(size), Some(rows.count))?,
        )
    };
    if let Some(size) = broadcast_size {
        let picks = reorder.bags(None, reorder.num_ads)?;
        return Ok((apply(&picks, offsets, new_offsets, size)?, picks, None, None));
    }
    let Groups { picks, offsets, new_offsets } = reorder.groups([offsets, new_offsets])?;
    Ok((
        apply(&picks, &offsets, &new_offsets, rows.count as i64)?,
        picks,
        Some(offsets),
        Some(new_offsets),
    ))
}
