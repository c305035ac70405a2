//! A batch whose size varies by feature and by rank, as `csrc/embedding/batch/variable.cuh` has it.

use super::{BatchArgs, Block, on_host};
use crate::common::check;
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices};
use crate::embedding::tables::{Table, TableSet};
use crate::error::{Result, ensure, invalid};
use crate::list;
use crate::torch::{Op, Tensor, op};

cuda::declarations!("embedding/batch/variable.cuh");

pub const LAY_OUT: Op = op!(
    "_embedding_forward__segments(Tensor offsets, SymInt[] batch_sizes, int[] dims) \
     -> (Tensor, Tensor)",
    lay_out,
);

/// Returns `first_bags`, and the `output_starts` that leave no gaps. The sizes go by feature, and
/// then by rank.
pub fn lay_out(offsets: &Tensor, batch_sizes: &[i64], dims: &[i64]) -> Result<(Tensor, Tensor)> {
    const NAME: &str = "batch_size_per_feature_per_rank";
    let num_ranks = batch_sizes.len().checked_div(dims.len()).unwrap_or(0);
    ensure!(
        num_ranks > 0 && num_ranks * dims.len() == batch_sizes.len(),
        "{NAME} must have the same number of ranks for each of the {} features",
        dims.len()
    );
    let mut first_bags = vec![0_i64];
    for (segment, &size) in batch_sizes.iter().enumerate() {
        check::size(NAME, size)?;
        first_bags.push(first_bags[segment].saturating_add(size));
    }
    let (num_bags, len) = (first_bags[batch_sizes.len()], offsets.numel());
    ensure!(
        num_bags as usize + 1 == len,
        "offsets must have one entry more than the {num_bags} bags of {NAME}, got {len}"
    );

    let (mut starts, mut start) = (Vec::with_capacity(batch_sizes.len()), 0);
    for rank in 0..num_ranks {
        for (sizes, dim) in batch_sizes.chunks(num_ranks).zip(dims) {
            starts.push(start);
            start += sizes[rank] * dim;
        }
    }
    let sizes = ([first_bags.len()], [starts.len()]);
    Ok(cuda::upload_all([(&first_bags, &sizes.0), (&starts, &sizes.1)], offsets.device())?.into())
}

/// The segments of a variable batch. A segment is the bags that one rank has for one feature.
#[derive(Clone, Copy)]
pub struct Segments<'a> {
    first_bags: &'a Tensor,
    output_starts: &'a Tensor,
    num_features: usize,
    pub output_size: usize,
}

impl<'a> Segments<'a> {
    /// Returns `None` for a batch of one size.
    pub(super) fn of(batch: BatchArgs<'a>, tables: &TableSet) -> Result<Option<Self>> {
        let (first_bags, output_starts) = match (batch.first_bags, batch.output_starts) {
            (Some(first_bags), Some(output_starts)) => (first_bags, output_starts),
            (None, None) => return Ok(None),
            _ => return Err(invalid!("first_bags and output_starts must come together")),
        };
        check::indices("first_bags", first_bags, tables.device())?;
        check::indices("vbe_output_offsets", output_starts, tables.device())?;
        let (count, num_features) = (output_starts.numel(), tables.num_features);
        ensure!(
            count > 0 && count.is_multiple_of(num_features) && first_bags.numel() == count + 1,
            "vbe_output_offsets must have an entry for each rank and feature, got {count}"
        );
        let output_size = check::size("output_size", batch.output_size)?;
        Ok(Some(Self { first_bags, output_starts, num_features, output_size }))
    }

    pub fn count(&self) -> usize {
        self.output_starts.numel()
    }

    pub fn on_device(self) -> VariableBatch {
        VariableBatch {
            first_bags: Indices::of(self.first_bags),
            output_starts: Indices::of(self.output_starts),
            num_ranks: (self.count() / self.num_features).into(),
            num_features: self.num_features,
            output_size: self.output_size,
        }
    }

    pub(super) fn blocks(&self, features: &[Table]) -> Result<Vec<Block>> {
        let (first_bags, starts) = (on_host(self.first_bags)?, on_host(self.output_starts)?);
        let num_ranks = self.count() / self.num_features;
        list::of(first_bags.windows(2).enumerate().map(|(segment, ends)| {
            let (feature, rank) = (segment / num_ranks, segment % num_ranks);
            let (bags, dim) = (ends[0] as usize..ends[1] as usize, features[feature].dim());
            let start = starts[rank * self.num_features + feature] as usize;
            let is_inside =
                bags.is_empty() || start.saturating_add(bags.len() * dim) <= self.output_size;
            Block { feature, bags, dim, start: is_inside.then_some(start) }
        }))
    }
}
