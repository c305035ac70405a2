//! Checks how a call's ids are divided among its features and samples.

use crate::common::check;
use crate::error::{Result, ensure};
use crate::torch::{Device, Tensor};

/// Bag `(feature, sample)` is `ids[offsets[i]..offsets[i + 1]]`, `i = feature * batch_size + sample`.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    pub ids: &'a Tensor,
    pub offsets: &'a Tensor,
    pub num_features: usize,
    pub batch_size: usize,
}

impl<'a> Bags<'a> {
    pub fn new(
        ids: &'a Tensor,
        offsets: &'a Tensor,
        num_features: usize,
        on: Device,
    ) -> Result<Self> {
        check::indices("indices", ids, on)?;
        check::indices("offsets", offsets, on)?;
        let len = offsets.numel();
        ensure!(
            len > 0 && (len - 1).is_multiple_of(num_features),
            "offsets must have T * B + 1 entries for the T = {num_features} features, got {len}"
        );
        Ok(Self { ids, offsets, num_features, batch_size: (len - 1) / num_features })
    }

    /// In a variable batch, all bags count as one feature's, and another tensor tells them apart.
    pub fn of_any_features(ids: &'a Tensor, offsets: &'a Tensor, on: Device) -> Result<Self> {
        ensure!(!offsets.is_empty(), "offsets must have at least one entry, got none");
        Self::new(ids, offsets, 1, on)
    }

    /// `first_bags`, FBGEMM's `B_offsets`, tells the features apart if their batch sizes vary.
    pub fn with_first_bags(
        ids: &'a Tensor,
        offsets: &'a Tensor,
        first_bags: Option<&Tensor>,
        num_features: usize,
        on: Device,
    ) -> Result<Self> {
        let Some(first_bags) = first_bags else { return Self::new(ids, offsets, num_features, on) };
        check::indices("B_offsets", first_bags, on)?;
        check::sizes("B_offsets", first_bags, &[num_features + 1])?;
        Self::of_any_features(ids, offsets, on)
    }

    pub fn count(&self) -> usize {
        self.num_features * self.batch_size
    }
}

/// Checks a tensor that has an entry for each feature, and `extra` more. Returns their number.
pub fn count_features(name: &str, tensor: &Tensor, extra: usize, on: Device) -> Result<usize> {
    check::indices(name, tensor, on)?;
    let len = tensor.numel();
    let fewest = ["one entry", "two entries"][extra];
    ensure!(len > extra, "{name} must have at least {fewest}, got {len}");
    Ok(len - extra)
}
