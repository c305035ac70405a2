//! Divides the columns of a pooled output among the features.

use std::fmt::Display;
use std::ops::Range;

use crate::common::check;
use crate::cuda::{self, Indices};
use crate::error::{Result, ensure};
use crate::list;
use crate::torch::Tensor;

cuda::declarations!("embedding/batch/columns.cuh");

/// Feature `t` has the columns `dim_offsets[t]..dim_offsets[t + 1]`, less `padding` for each.
#[derive(Clone, Copy)]
pub struct PooledColumns<'a> {
    pub dim_offsets: &'a Tensor,
    pub total_dim: usize,
    pub padding: usize,
}

impl PooledColumns<'_> {
    pub fn num_features(&self) -> usize {
        self.dim_offsets.numel() - 1
    }

    pub fn on_device(&self) -> FeatureColumns {
        FeatureColumns {
            dim_offsets: Indices::of(self.dim_offsets),
            total_dim: self.total_dim as u32,
            padding: self.padding as u32,
        }
    }

    pub fn on_host(&self) -> Result<Vec<Range<usize>>> {
        let stated = self.dim_offsets.indices()?;
        let unpadded =
            |(t, &offset): (usize, &i64)| (offset as usize).wrapping_sub(t * self.padding);
        let starts = list::of(stated.iter().enumerate().map(unpadded))?;
        let end = || match self.padding {
            0 => format!("total_D = {}", self.total_dim),
            step => format!("the input's width, by at least {step} at a time"),
        };
        ensure!(
            starts[0] == 0 && starts.is_sorted() && starts.ends_with(&[self.total_dim]),
            "D_offsets must rise from 0 to {}, got {stated:?}",
            end()
        );
        list::of(starts.windows(2).map(|ends| ends[0]..ends[1]))
    }
}

/// Checks the number of columns of a row, which the kernels count in 32 bits.
pub fn row_width(name: impl Display, value: i64) -> Result<usize> {
    ensure!(value <= i32::MAX.into(), "{name} must be below 2^31, got {value}");
    check::size(name, value)
}
