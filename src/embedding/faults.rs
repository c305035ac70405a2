//! The repairs of `csrc/embedding/faults.cuh`, made on copies, and the words for the first fault.
//!
//! An offset below an earlier one is raised to it. The GPU only makes such a bag empty.

use std::borrow::Cow;

use super::batch::{BadIds, Batch, Block, Field, on_host};
use crate::common::list;
use crate::error::Result;

pub const PADDING: i64 = -1;

/// Offsets rise inside the ids, and the ids of a bag are in range or padding.
pub struct Repaired<'a> {
    pub ids: Cow<'a, [i64]>,
    pub offsets: Cow<'a, [i64]>,
    pub blocks: Vec<Block>,
    pub faults: Faults,
}

#[derive(Default)]
pub struct Faults {
    pub count: usize,
    pub first: Option<String>,
}

impl Faults {
    fn add(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        self.first.get_or_insert_with(describe);
    }
}

impl<'a> Repaired<'a> {
    pub fn of(batch: &Batch<'a>) -> Result<Self> {
        let (ids, offsets) = (on_host(batch.bags.ids)?, on_host(batch.bags.offsets)?);
        let mut repaired =
            Self { ids, offsets, blocks: batch.blocks()?, faults: Faults::default() };
        repaired.repair_offsets()?;
        repaired.repair_ids(&batch.field_on_host(Field::RowsPerTable)?, batch.bad_ids)?;
        Ok(repaired)
    }

    fn repair_offsets(&mut self) -> Result<()> {
        let Self { ids, offsets, faults, .. } = self;
        let (num_ids, last, mut end) = (ids.len() as i64, offsets.len() - 1, 0);
        for bag in 0..=last {
            let (stated, earlier) = (offsets[bag], end);
            end = stated.clamp(earlier, num_ids);
            if bag == last && bag > 0 && ids.get(end as usize).is_some_and(|&id| id != PADDING) {
                end = num_ids;
            }
            if stated != end {
                list::to_mut(offsets)?[bag] = end;
                faults.add(|| match bag == last {
                    true => format!(
                        "the last offset must be the number of indices, {end}, got {stated}"
                    ),
                    false => {
                        format!("offsets[{bag}] must be in {earlier}..={num_ids}, got {stated}")
                    }
                });
            }
        }
        for (position, id) in ids.iter().enumerate().skip(end as usize) {
            if *id != PADDING {
                faults.add(|| {
                    format!("indices[{position}] is after the last bag, so it must be -1, got {id}")
                });
            }
        }
        Ok(())
    }

    fn repair_ids(&mut self, rows_per_table: &[i64], bad_ids: BadIds) -> Result<()> {
        let Self { ids, offsets, blocks, faults } = self;
        for Block { feature, bags, start, .. } in blocks.iter() {
            if start.is_none() {
                faults.add(|| {
                    format!("vbe_output_offsets puts feature {feature} outside vbe_output")
                });
            }
            let num_rows = rows_per_table[*feature];
            let is_bad = |id: &i64| !(PADDING..num_rows).contains(id);
            let positions = offsets[bags.start] as usize..offsets[bags.end] as usize;
            if !ids[positions.clone()].iter().any(is_bad) {
                continue;
            }
            for (position, id) in positions.clone().zip(&mut list::to_mut(ids)?[positions]) {
                if is_bad(id) {
                    faults.add(|| {
                        format!("indices[{position}] is {id}, but the table of feature {feature} has {num_rows} rows")
                    });
                    *id = if bad_ids == BadIds::RowZero && num_rows > 0 { 0 } else { PADDING };
                }
            }
        }
        Ok(())
    }
}
