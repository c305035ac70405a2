//! Lists the faults that `csrc/embedding/index/bounds.cu` finds.

use super::BoundsInput;
use crate::common::offsets::SegmentPosition;
use crate::embedding::batch::PADDING;
use crate::error::{Result, invalid};
use crate::list;
use crate::torch::{InPlace, Tensor, parallel};

struct BadOffset {
    bag: usize,
    value: i64,
    repaired: i64,
}

struct BadId {
    position: usize,
    value: i64,
    feature: usize,
    num_rows: i64,
}

pub struct BoundsFaults {
    offsets: Vec<BadOffset>,
    ids: Vec<BadId>,
    num_ids: usize,
}

impl BoundsFaults {
    pub fn find(input: BoundsInput) -> Result<Self> {
        let (ids, mut offsets) = (input.ids.indices()?, input.offsets.indices()?);
        let (num_ids, last) = (ids.len() as i64, offsets.len() - 1);
        let (mut bad_offsets, mut repaired) = (Vec::new(), 0);
        for (bag, &value) in offsets.iter().enumerate() {
            repaired = if bag == last { num_ids } else { value.clamp(repaired, num_ids) };
            if value != repaired {
                list::push(&mut bad_offsets, BadOffset { bag, value, repaired })?;
            }
        }
        for fault in &bad_offsets {
            list::to_mut(&mut offsets)?[fault.bag] = fault.repaired;
        }

        let rows_per_table = input.rows_per_table.indices()?;
        let first_bags = input.first_bags.map(Tensor::indices).transpose()?;
        let start_of = |feature: usize| match &first_bags {
            Some(first_bags) => offsets[first_bags[feature].clamp(0, last as i64) as usize],
            None => offsets[feature * input.batch_size],
        };
        let starts = list::collect((0..=rows_per_table.len()).map(start_of))?;

        let task_len = parallel::task_len(ids.len(), size_of::<i64>());
        let search = |task: usize| {
            let mut found = Vec::new();
            let (mut first, end) = (task * task_len, ids.len().min((task + 1) * task_len));
            while first < end {
                let at = SegmentPosition::of(first, &starts);
                let positions = first..first + at.items_left.min(end - first);
                first = positions.end;
                let Some(feature) = at.segment else { continue };
                let num_rows = rows_per_table[feature].max(0);
                for (position, &value) in positions.clone().zip(&ids[positions]) {
                    if !(PADDING..num_rows).contains(&value) {
                        list::push(&mut found, BadId { position, value, feature, num_rows })?;
                    }
                }
            }
            Ok(found)
        };
        let mut found: Vec<_> = ids.chunks(task_len).map(|_| Ok(Vec::new())).collect();
        parallel::for_each(found.iter_mut().enumerate(), |(task, found)| *found = search(task));
        let found = found.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Self {
            offsets: bad_offsets,
            ids: list::collect(found.into_iter().flatten())?,
            num_ids: ids.len(),
        })
    }

    pub fn refuse(&self) -> Result<()> {
        self.describe_first().map_or(Ok(()), |fault| Err(invalid!("{fault}")))
    }

    /// With a `warning`, it also counts the faults, and prints one.
    #[allow(unsafe_code)]
    pub fn repair(&self, ids: &InPlace, offsets: &InPlace, warning: Option<&InPlace>) {
        // SAFETY: the faults borrow nothing.
        unsafe {
            self.offsets.iter().for_each(|fault| offsets.store_index(&[fault.bag], fault.repaired));
            self.ids.iter().for_each(|fault| ids.store_index(&[fault.position], 0));
            if let Some(warning) = warning {
                warning.store_index(&[0], (self.offsets.len() + self.ids.len()) as i64);
            }
        }
        if let Some(fault) = warning.and_then(|_| self.describe_first()) {
            eprintln!("bounds_check_indices: {fault}. It was replaced");
        }
    }

    fn describe_first(&self) -> Option<String> {
        let of_offset = |BadOffset { bag, value, .. }: &_| {
            let num_ids = self.num_ids;
            format!("offsets must rise from 0 or more to {num_ids}, got {value} at index {bag}")
        };
        let of_id = |BadId { position, value, feature, num_rows }: &_| {
            format!(
                "indices must be -1 or below the {num_rows} rows of feature {feature}, got {value} \
                 at index {position}"
            )
        };
        self.offsets.first().map(of_offset).or_else(|| self.ids.first().map(of_id))
    }
}
