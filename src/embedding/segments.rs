//! A batch whose size varies by feature and by rank, as `csrc/embedding/segments.cuh` describes it.

use super::batch::{Block, on_host};
use crate::common::check;
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices};
use crate::error::{Result, ensure, invalid};
use crate::torch::{Device, Op, Tensor, op};

pub const LAY_OUT: Op = op!(
    "_embedding_forward__segments(Tensor offsets, SymInt[] batch_sizes, int[] dims) \
     -> (Tensor, Tensor)",
    lay_out,
);

/// Returns `first_bags`, and the `output_starts` that leave no gaps.
fn lay_out(offsets: &Tensor, batch_sizes: &[i64], dims: &[i64]) -> Result<(Tensor, Tensor)> {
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

#[derive(Clone, Copy)]
pub struct Segments<'a> {
    first_bags: &'a Tensor,
    output_starts: &'a Tensor,
    pub output_size: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct DeviceSegments {
    first_bags: Indices,
    output_starts: Indices,
    num_ranks: Divisor,
    num_features: usize,
    output_size: usize,
}

impl<'a> Segments<'a> {
    /// From the two results of [`LAY_OUT`], or from none for a batch of one size.
    pub fn of(tensors: &'a [Tensor], output_size: usize) -> Result<Option<Self>> {
        match tensors {
            [] => Ok(None),
            [first_bags, output_starts] => {
                Ok(Some(Self { first_bags, output_starts, output_size }))
            }
            _ => Err(invalid!("segments must be two tensors or none, got {}", tensors.len())),
        }
    }

    pub fn check(&self, num_features: usize, on: Device) -> Result<()> {
        check::indices("segments", self.first_bags, on)?;
        check::indices("vbe_output_offsets", self.output_starts, on)?;
        let count = self.count();
        ensure!(
            count > 0 && count.is_multiple_of(num_features) && self.first_bags.numel() == count + 1,
            "vbe_output_offsets must have an entry for each rank and feature, got {count}"
        );
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.output_starts.numel()
    }

    pub fn on_device(&self, num_features: usize) -> DeviceSegments {
        DeviceSegments {
            first_bags: Indices::of(self.first_bags),
            output_starts: Indices::of(self.output_starts),
            num_ranks: (self.count() / num_features).into(),
            num_features,
            output_size: self.output_size,
        }
    }

    pub fn blocks(&self, dims: &[usize]) -> Result<Vec<Block>> {
        let (first_bags, starts) = (on_host(self.first_bags)?, on_host(self.output_starts)?);
        let num_ranks = self.count() / dims.len();
        let block = |(segment, ends): (usize, &[i64])| {
            let (feature, rank) = (segment / num_ranks, segment % num_ranks);
            let (bags, dim) = (ends[0] as usize..ends[1] as usize, dims[feature]);
            let start = starts[rank * dims.len() + feature] as usize;
            let is_inside =
                bags.is_empty() || start.saturating_add(bags.len() * dim) <= self.output_size;
            Block { feature, bags, dim, start: is_inside.then_some(start) }
        };
        Ok(first_bags.windows(2).enumerate().map(block).collect())
    }
}
