//! A batch of ids: its bags, its faults, and the rows that its ids become.
//!
//! Ids, offsets and output starts are the user's, and may hold anything.

mod bags;
mod columns;
mod entries;
mod faults;
mod id_rules;
mod join;
mod means;
pub mod pruning;
mod rows;
pub mod variable;

use std::borrow::Cow;
use std::ops::Range;

pub use self::bags::{Bags, count_features};
pub use self::columns::{FeatureColumns, PooledColumns, PoolingMode, row_width};
pub use self::entries::{Entries, EntryList, GradientLayout, GradientSource};
pub use self::faults::{FaultCounter, Faults, Repaired};
pub use self::id_rules::{IdRule, IdRules};
pub use self::rows::{BadIds, NO_ROW, PADDING};
pub use self::variable::{Segments, VariableBatch};
use super::tables::{Format, LayoutArgs, Table, TableSet};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::list;
use crate::torch::{DType, Device, MaybeCopied, Op, SymInt, Tensor, structure};

pub const OPS: &[Op] = &[
    variable::LAY_OUT,
    join::JOIN,
    join::JOIN_ROWS,
    means::FACTORS,
    pruning::LOOK_UP_IN_ARRAY,
    pruning::LOOK_UP_HASHED,
    pruning::INSERT,
];

structure! {
    /// One call of a module.
    pub struct BatchArgs<'a> {
        pub indices: &'a Tensor,
        pub offsets: &'a Tensor,
        pub per_sample_weights: Option<&'a Tensor>,
        /// A variable batch has these two, from [`variable::lay_out`], and its output's size.
        pub first_bags: Option<&'a Tensor>,
        pub output_starts: Option<&'a Tensor>,
        pub output_size: SymInt,
        /// Whether the user has chosen the starts, so that the host cannot know their alignment.
        pub is_placed: bool,
        pub pooling_mode: i64,
        /// Whether faults are reported. If they are not, an id outside its table means row 0.
        pub reports_faults: bool,
    }
}

/// A module's call, once it is checked.
pub struct Batch<'a> {
    pub device: Device,
    pub tables: TableSet<'a>,
    /// In a variable batch, these count as one feature's.
    pub bags: Bags<'a>,
    pub segments: Option<Segments<'a>>,
    pub sample_weights: Option<&'a Tensor>,
    pub pooling: PoolingMode,
    pub bad_ids: BadIds,
    /// Whether 4 divides every width, and every start in the output.
    pub is_in_fours: bool,
}

/// Consecutive bags of one feature, whose results are one stride apart.
pub struct Block {
    pub feature: usize,
    pub bags: Range<usize>,
    pub dim: usize,
    /// Its first element in the output, or `None` if the user has placed it outside.
    pub start: Option<usize>,
}

impl<'a> Batch<'a> {
    pub fn new(layout: LayoutArgs<'a>, args: BatchArgs<'a>) -> Result<Self> {
        let (tables, pooling) = (TableSet::of(layout)?, PoolingMode::of(args.pooling_mode)?);
        let (device, segments) = (tables.device(), Segments::of(args, &tables)?);
        let bags = match segments {
            Some(_) => Bags::of_any_features(args.indices, args.offsets, device)?,
            None => Bags::new(args.indices, args.offsets, tables.num_features, device)?,
        };
        ensure!(
            segments.is_none() || pooling != PoolingMode::None,
            "batch sizes can vary only where bags are pooled"
        );
        ensure!(
            pooling != PoolingMode::None
                || tables.max_dim.checked_mul(tables.num_features) == Some(tables.total_dim),
            "features that are not pooled must have one width"
        );
        Ok(Self {
            device,
            tables,
            bags,
            segments,
            sample_weights: args.per_sample_weights,
            pooling,
            bad_ids: if args.reports_faults { BadIds::Padding } else { BadIds::RowZero },
            is_in_fours: tables.is_in_fours && !args.is_placed,
        })
    }

    pub fn output_sizes(&self) -> Vec<usize> {
        match (&self.segments, self.pooling) {
            (Some(segments), _) => vec![segments.output_size],
            (None, PoolingMode::None) => vec![self.bags.ids.numel(), self.tables.max_dim],
            (None, _) => vec![self.bags.batch_size, self.tables.total_dim],
        }
    }

    /// Returns the blocks in the order of their bags. From a GPU, this waits for the stream.
    fn blocks(&self, features: &[Table]) -> Result<Vec<Block>> {
        match &self.segments {
            Some(segments) => segments.blocks(features),
            None => Block::of_features(features, self.bags.batch_size),
        }
    }
}

impl Block {
    /// Returns one for each feature.
    fn of_features(features: &[Table], batch_size: usize) -> Result<Vec<Self>> {
        let mut end = 0;
        list::of(features.iter().map(Table::dim).enumerate().map(|(feature, dim)| {
            end += dim;
            let bags = feature * batch_size..(feature + 1) * batch_size;
            Self { feature, bags, dim, start: Some(end - dim) }
        }))
    }

    /// The bytes that a segment takes in an output of this dtype.
    pub fn bytes(&self, dtype: DType) -> Option<Range<usize>> {
        let start = self.start.filter(|_| !self.bags.is_empty())?;
        Some(start * dtype.size()..(start + self.bags.len() * self.dim) * dtype.size())
    }
}

impl PoolingMode {
    pub(crate) fn of(code: i64) -> Result<Self> {
        let mode =
            [Self::Sum, Self::Mean, Self::None].into_iter().find(|&mode| mode as i64 == code);
        mode.ok_or_else(|| {
            invalid!("pooling_mode must be 0 (SUM), 1 (MEAN) or 2 (NONE), got {code}")
        })
    }
}

/// Checks the ids' weights, and makes them contiguous in the format in which rows are added.
pub fn checked_sample_weights<'a>(
    weights: Option<&'a Tensor>,
    ids: &Tensor,
    table_format: Format,
) -> Result<Option<MaybeCopied<'a>>> {
    let Some(weights) = weights else { return Ok(None) };
    check::device("indice_weights", weights, ids.device())?;
    check::dtype("indice_weights", weights, &[DType::F32, DType::F16, DType::BF16, DType::F64])?;
    check::sizes("indice_weights", weights, ids.sizes())?;
    weights.contiguous_as(table_format.of_sums().dtype()).map(Some)
}

/// Reads ids or offsets from any device.
fn on_host(tensor: &Tensor) -> Result<Cow<'_, [i64]>> {
    match tensor.device() {
        Device::Cpu => tensor.indices(),
        Device::Cuda(_) => list::of(tensor.to_host()?.indices()?.iter().copied()).map(Cow::Owned),
    }
}
