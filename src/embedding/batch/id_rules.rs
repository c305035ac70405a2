//! Says how to read each feature's ids, in a batch that has raw ids for keyed tables.

use crate::common::check;
use crate::error::Result;
use crate::torch::{DType, Device, MaybeCopied, Tensor};

crate::cuda::declarations!("embedding/batch/id_rules.cuh");

impl IdRule {
    /// Rules travel as tensors of int64, with this many in each.
    pub const WORDS: usize = size_of::<Self>() / size_of::<i64>();

    pub fn new(keyed_table: Option<usize>, padding: Option<i64>) -> Self {
        Self {
            keyed_table: keyed_table.map_or(-1, |table| table as i64),
            has_padding: padding.is_some().into(),
            padding: padding.unwrap_or_default(),
        }
    }

    pub fn is_raw(&self) -> bool {
        self.keyed_table >= 0
    }

    pub fn is_padding(&self, id: i64) -> bool {
        self.has_padding != 0 && id == self.padding
    }
}

/// A rule for each feature, or none if no feature is keyed.
pub struct IdRules<'a>(Option<MaybeCopied<'a>>);

impl<'a> IdRules<'a> {
    pub fn new(rules: Option<&'a Tensor>, num_features: usize, on: Device) -> Result<Self> {
        let Some(rules) = rules else { return Ok(Self(None)) };
        check::device("id_rules", rules, on)?;
        check::dtype("id_rules", rules, &[DType::I64])?;
        check::sizes("id_rules", rules, &[num_features, IdRule::WORDS])?;
        rules.contiguous().map(Some).map(Self)
    }

    pub fn on_device(&self) -> *const IdRule {
        crate::cuda::optional_input(self.0.as_deref()).cast()
    }

    /// Returns a feature's rule on the CPU. Without rules, its padding is the given one.
    pub fn of(&self, feature: usize, padding: Option<i64>) -> IdRule {
        let given = self.0.as_ref().map(|rules| bytemuck::cast_slice(rules.bytes())[feature]);
        given.unwrap_or(IdRule::new(None, padding))
    }
}
