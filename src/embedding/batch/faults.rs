//! Makes the repairs of `csrc/embedding/batch/faults.cuh` on copies, and describes the first fault.
//!
//! An offset below an earlier one is increased to it. The GPU only makes such a bag empty.

use std::borrow::Cow;

use super::rows::{BadIds, PADDING, RowMap};
use super::{Bags, Batch, Block, on_host};
use crate::embedding::tables::Table;
use crate::error::Result;
use crate::list;
use crate::torch::Tensor;

crate::cuda::declarations!("embedding/batch/faults.cuh");

/// A batch on the host, whose offsets rise inside its ids, and whose ids have become rows.
pub struct Repaired<'a> {
    pub ids: Cow<'a, [i64]>,
    pub offsets: Cow<'a, [i64]>,
    pub features: Cow<'a, [Table]>,
    pub blocks: Vec<Block>,
    pub faults: Faults,
}

#[derive(Default)]
pub struct Faults {
    pub count: usize,
    pub first: Option<String>,
    /// The feature that has the first fault.
    pub feature: usize,
}

impl Faults {
    fn add(&mut self, feature: impl FnOnce() -> usize, describe: impl FnOnce() -> String) {
        self.count += 1;
        if self.first.is_none() {
            (self.first, self.feature) = (Some(describe()), feature());
        }
    }
}

impl<'a> Repaired<'a> {
    pub fn of(batch: &Batch<'a>) -> Result<Self> {
        let features = batch.tables.features_on_host()?;
        Self::new(batch.bags, batch.blocks(&features)?, features, batch.bad_ids)
    }

    /// Serves tables without descriptors. Each feature has so many valid ids.
    pub fn of_counts(bags: Bags<'a>, num_ids: &Tensor, bad_ids: BadIds) -> Result<Self> {
        let table = |&count: &i64| Table { num_rows: count.max(0) as usize, ..Table::default() };
        let features = list::of(on_host(num_ids)?.iter().map(table))?;
        Self::new(bags, Block::of_features(&features, bags.batch_size)?, features.into(), bad_ids)
    }

    fn new(
        bags: Bags<'a>,
        blocks: Vec<Block>,
        features: Cow<'a, [Table]>,
        bad_ids: BadIds,
    ) -> Result<Self> {
        let (ids, offsets) = (on_host(bags.ids)?, on_host(bags.offsets)?);
        let mut repaired = Self { ids, offsets, features, blocks, faults: Faults::default() };
        repaired.repair_offsets()?;
        repaired.map_ids(bad_ids)?;
        Ok(repaired)
    }

    fn repair_offsets(&mut self) -> Result<()> {
        let Self { ids, offsets, blocks, faults, .. } = self;
        let feature_at = |bag: usize| {
            let owner = blocks.iter().find(|block| bag < block.bags.end).or(blocks.last());
            owner.map_or(0, |block| block.feature)
        };
        let (num_ids, last, mut end) = (ids.len() as i64, offsets.len() - 1, 0);
        for bag in 0..=last {
            let (stated, earlier) = (offsets[bag], end);
            end = stated.clamp(earlier, num_ids);
            if bag == last && bag > 0 && ids.get(end as usize).is_some_and(|&id| id != PADDING) {
                end = num_ids;
            }
            if stated != end {
                list::to_mut(offsets)?[bag] = end;
                faults.add(
                    || feature_at(bag),
                    || match bag == last {
                        true => format!(
                            "the last offset must be the number of indices, {end}, got {stated}"
                        ),
                        false => {
                            format!("offsets[{bag}] must be in {earlier}..={num_ids}, got {stated}")
                        }
                    },
                );
            }
        }
        for (position, id) in ids.iter().enumerate().skip(end as usize) {
            if *id != PADDING {
                faults.add(
                    || feature_at(last),
                    || {
                        format!(
                            "indices[{position}] is after the last bag, so it must be -1, got {id}"
                        )
                    },
                );
            }
        }
        Ok(())
    }

    fn map_ids(&mut self, bad_ids: BadIds) -> Result<()> {
        let Self { ids, offsets, features, blocks, faults } = self;
        for Block { feature, bags, start, .. } in blocks.iter() {
            if start.is_none() {
                faults.add(
                    || *feature,
                    || format!("vbe_output_offsets puts feature {feature} outside vbe_output"),
                );
            }
            let map @ RowMap { num_rows, .. } = RowMap::of(&features[*feature], bad_ids);
            let positions = offsets[bags.start] as usize..offsets[bags.end] as usize;
            if !ids[positions.clone()].iter().any(|&id| map.is_fault(id)) {
                continue;
            }
            for (position, id) in positions.clone().zip(&mut list::to_mut(ids)?[positions]) {
                if map.is_fault(*id) {
                    faults.add(|| *feature, || {
                        format!("indices[{position}] is {id}, but the table of feature {feature} has {num_rows} rows")
                    });
                    *id = map.row_of(*id);
                }
            }
        }
        Ok(())
    }
}
