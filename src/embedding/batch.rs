//! A batch as the modules hand it to their private ops, with the layout of their features.
//!
//! Ids, offsets and output starts are the user's, and may hold anything. The layout is trusted:
//! `python/serrate/_tbe/layout.py` and `training/layout.rs` make it from checked sizes, and show
//! it to nobody.

use std::borrow::Cow;
use std::ops::Range;

use super::bags::Bags;
use super::columns::row_width;
use super::segments::Segments;
use crate::common::check;
use crate::common::list;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Tensor, View};

/// The twin of the enum in `csrc/embedding/backward/entries.cu`.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
pub enum Pooling {
    Sum,
    Mean,
    None,
}

/// What an id outside its table stands for. The twin of the enum in `csrc/embedding/faults.cuh`.
#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum BadIds {
    #[default]
    Padding,
    /// As in FBGEMM, for the modes that report no fault.
    RowZero,
}

impl BadIds {
    pub fn of(are_reported: bool) -> Self {
        if are_reported { Self::Padding } else { Self::RowZero }
    }
}

/// What the host knows of the layout.
#[derive(Clone, Copy)]
pub struct Shape {
    pub total_dim: usize,
    pub max_dim: usize,
    /// Of all tables.
    pub num_rows: usize,
    /// Whether 4 divides every width, and every start in the output.
    pub is_in_fours: bool,
    pub pooling: Pooling,
}

/// The rows of the `features` matrix. Only the first has use for the last column.
#[derive(Clone, Copy)]
pub enum Field {
    DimOffsets,
    Placements,
    WeightsOffsets,
    RowsPerTable,
    FirstRows,
}

pub const NUM_FIELDS: usize = 5;

pub struct Batch<'a> {
    pub device: Device,
    pub shape: Shape,
    pub num_features: usize,
    /// With segments, these count as one feature's.
    pub bags: Bags<'a>,
    pub segments: Option<Segments<'a>>,
    pub bad_ids: BadIds,
    features: &'a Tensor,
}

/// Consecutive bags of one feature, whose results are one stride apart.
pub struct Block {
    pub feature: usize,
    pub bags: Range<usize>,
    pub dim: usize,
    /// In the output. `None` if the user has placed the block outside it.
    pub start: Option<usize>,
}

impl<'a> Batch<'a> {
    pub fn new(
        (features, shape): (&'a Tensor, &[i64]),
        (ids, offsets): (&'a Tensor, &'a Tensor),
        segments: Option<Segments<'a>>,
        bad_ids: BadIds,
    ) -> Result<Self> {
        let device = features.device();
        check::dtype("features", features, &[DType::I64])?;
        let (&[NUM_FIELDS, num_columns @ (2..)], Some(shape)) =
            (features.sizes(), Shape::of(shape))
        else {
            return Err(invalid!("features and shape must come from an embedding module"));
        };
        let num_features = num_columns - 1;
        let bags = match &segments {
            Some(segments) => {
                segments.check(num_features, device)?;
                Bags::of_any_features(ids, offsets, device)?
            }
            None => Bags::new(ids, offsets, num_features, device)?,
        };
        ensure!(
            segments.is_none() || shape.pooling != Pooling::None,
            "batch sizes can vary only where bags are pooled"
        );
        Ok(Self { device, shape, num_features, bags, segments, bad_ids, features })
    }

    pub fn field(&self, field: Field) -> Result<View<'a>> {
        let len = self.num_features + usize::from(matches!(field, Field::DimOffsets));
        self.features.front_of_row(field as usize, len)
    }

    pub fn field_on_host(&self, field: Field) -> Result<Vec<i64>> {
        on_host(&*self.field(field)?).map(Cow::into_owned)
    }

    pub fn output_sizes(&self) -> Vec<usize> {
        match (&self.segments, self.shape.pooling) {
            (Some(segments), _) => vec![segments.output_size],
            (None, Pooling::None) => vec![self.bags.ids.numel(), self.shape.max_dim],
            (None, _) => vec![self.bags.batch_size, self.shape.total_dim],
        }
    }

    /// In the order of the bags. From a GPU, this waits for the stream.
    pub fn blocks(&self) -> Result<Vec<Block>> {
        let dim_offsets = self.field_on_host(Field::DimOffsets)?;
        let dims: Vec<_> =
            dim_offsets.windows(2).map(|ends| (ends[1] - ends[0]) as usize).collect();
        if let Some(segments) = &self.segments {
            return segments.blocks(&dims);
        }
        let batch_size = self.bags.batch_size;
        let block = |(feature, dim)| Block {
            feature,
            bags: feature * batch_size..(feature + 1) * batch_size,
            dim,
            start: Some(dim_offsets[feature] as usize),
        };
        Ok(dims.into_iter().enumerate().map(block).collect())
    }
}

impl Block {
    /// Of a segment, in an output of that dtype.
    pub fn bytes(&self, dtype: DType) -> Option<Range<usize>> {
        let start = self.start.filter(|_| !self.bags.is_empty())?;
        Some(start * dtype.size()..(start + self.bags.len() * self.dim) * dtype.size())
    }
}

impl Shape {
    fn of(words: &[i64]) -> Option<Self> {
        let &[total_dim, max_dim, num_rows, is_in_fours, pooling] = words else { return None };
        Some(Self {
            total_dim: row_width("", total_dim).ok()?,
            max_dim: row_width("", max_dim).ok()?,
            num_rows: num_rows.try_into().ok()?,
            is_in_fours: is_in_fours != 0,
            pooling: *[Pooling::Sum, Pooling::Mean, Pooling::None].get(pooling as usize)?,
        })
    }
}

/// Ids or offsets from any device.
pub fn on_host(tensor: &Tensor) -> Result<Cow<'_, [i64]>> {
    match tensor.device() {
        Device::Cpu => tensor.indices(),
        Device::Cuda(_) => list::of(tensor.to_host()?.indices()?.iter().copied()).map(Cow::Owned),
    }
}
