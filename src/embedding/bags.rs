//! How a call's ids are divided among its features, and a pooled row's columns.

use std::fmt::Display;
use std::ops::Range;

use crate::check;
use crate::cuda::Indices;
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

    /// Where batch sizes vary, all bags count as one feature's, and another tensor tells them apart.
    pub fn of_any_features(ids: &'a Tensor, offsets: &'a Tensor, on: Device) -> Result<Self> {
        ensure!(!offsets.is_empty(), "offsets must have at least one entry, got none");
        Self::new(ids, offsets, 1, on)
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

/// Feature `t` has the columns `dim_offsets[t]..dim_offsets[t + 1]`, less `padding` for each.
#[derive(Clone, Copy)]
pub struct FeatureColumns<'a> {
    pub dim_offsets: &'a Tensor,
    pub total_dim: usize,
    pub padding: usize,
}

/// The twin of `FeatureColumns` in `csrc/embedding/columns.cuh`.
#[repr(C)]
#[derive(Default)]
pub struct DeviceColumns {
    dim_offsets: Indices,
    total_dim: u32,
    padding: u32,
}

impl FeatureColumns<'_> {
    pub fn num_features(&self) -> usize {
        self.dim_offsets.numel() - 1
    }

    pub fn on_device(&self) -> DeviceColumns {
        DeviceColumns {
            dim_offsets: Indices::of(self.dim_offsets),
            total_dim: self.total_dim as u32,
            padding: self.padding as u32,
        }
    }

    pub fn on_host(&self) -> Result<Vec<Range<usize>>> {
        let stated = self.dim_offsets.indices()?;
        let unpadded =
            |(t, &offset): (usize, &i64)| (offset as usize).wrapping_sub(t * self.padding);
        let starts: Vec<_> = stated.iter().enumerate().map(unpadded).collect();
        let end = || match self.padding {
            0 => format!("total_D = {}", self.total_dim),
            step => format!("the input's width, by at least {step} at a time"),
        };
        ensure!(
            starts[0] == 0 && starts.is_sorted() && starts.ends_with(&[self.total_dim]),
            "D_offsets must rise from 0 to {}, got {stated:?}",
            end()
        );
        Ok(starts.windows(2).map(|ends| ends[0]..ends[1]).collect())
    }
}

/// The number of columns of a row, which the kernels count in 32 bits.
pub fn row_width(name: impl Display, value: i64) -> Result<usize> {
    ensure!(value <= i32::MAX.into(), "{name} must be below 2^31, got {value}");
    check::size(name, value)
}
