//! Splits every bag among the ranks that hold its rows. `docs/reference/sparse.md` has the rules.

mod cpu;
#[allow(unsafe_code)]
mod cuda;

use super::offsets::Lengths;
use crate::common::check::{self, Item};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const BUCKETIZE: Op = op!(
    "block_bucketize_sparse_features(Tensor lengths, Tensor indices, bool bucketize_pos, \
     bool sequence, Tensor block_sizes, SymInt my_size, Tensor? weights=None, \
     Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, \
     bool keep_orig_idx=False, Tensor? total_num_blocks=None, \
     Tensor? keep_orig_idx_per_feature=None) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    bucketize,
);

pub const BUCKETIZE_FOR_INFERENCE: Op = op!(
    "block_bucketize_sparse_features_inference(Tensor lengths, Tensor indices, bool bucketize_pos, \
     bool sequence, Tensor block_sizes, SymInt my_size, Tensor? weights=None, \
     Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, \
     bool return_bucket_mapping=False, bool keep_orig_idx=False, Tensor? total_num_blocks=None, \
     Tensor? keep_orig_idx_per_feature=None) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    bucketize_with_ranks,
);

/// Says how each feature's rows are divided among the ranks.
struct Sharding<'a> {
    num_ranks: usize,
    block_sizes: &'a Tensor,
    num_blocks: Option<&'a Tensor>,
    /// For each feature, the first row of each rank and the last rank's end. The list may be empty.
    bounds: &'a [Tensor],
    /// A contiguous flag for each feature, which says whether its ids stay unchanged.
    keeps_ids: Option<&'a Tensor>,
    keeps_all_ids: bool,
}

struct BucketizeInputs<'a> {
    ids: &'a Tensor,
    /// The weights are contiguous.
    weights: Option<&'a Tensor>,
    offsets: Tensor,
    /// Each feature's first bag and the last one's end, for a variable batch.
    first_bags: Option<Tensor>,
    batch_size: usize,
}

struct BucketizeOutputs {
    lengths: Tensor,
    ids: Tensor,
    weights: Option<Tensor>,
    /// Each new id's position in its old bag.
    positions: Option<Tensor>,
    /// Each old id's index in the new order.
    new_indices: Option<Tensor>,
    /// Each old id's rank.
    ranks: Option<Tensor>,
}

type Bucketized = (Tensor, Tensor, Option<Tensor>, Option<Tensor>, Option<Tensor>);

type WithRanks = (Tensor, Tensor, Option<Tensor>, Option<Tensor>, Option<Tensor>, Option<Tensor>);

#[expect(clippy::too_many_arguments, reason = "they are FBGEMM's")]
pub fn bucketize(
    lengths: &Tensor,
    ids: &Tensor,
    wants_positions: bool,
    wants_new_indices: bool,
    block_sizes: &Tensor,
    num_ranks: i64,
    weights: Option<&Tensor>,
    batch_sizes: Option<&Tensor>,
    largest_batch_size: i64,
    bounds: Option<&[Tensor]>,
    keeps_all_ids: bool,
    num_blocks: Option<&Tensor>,
    keeps_ids: Option<&Tensor>,
) -> Result<Bucketized> {
    let (lengths, ids, weights, positions, new_indices, _) = bucketize_with_ranks(
        lengths,
        ids,
        wants_positions,
        wants_new_indices,
        block_sizes,
        num_ranks,
        weights,
        batch_sizes,
        largest_batch_size,
        bounds,
        false,
        keeps_all_ids,
        num_blocks,
        keeps_ids,
    )?;
    Ok((lengths, ids, weights, positions, new_indices))
}

#[expect(clippy::too_many_arguments, reason = "they are FBGEMM's")]
pub fn bucketize_with_ranks(
    lengths: &Tensor,
    ids: &Tensor,
    wants_positions: bool,
    wants_new_indices: bool,
    block_sizes: &Tensor,
    num_ranks: i64,
    weights: Option<&Tensor>,
    batch_sizes: Option<&Tensor>,
    _largest_batch_size: i64,
    bounds: Option<&[Tensor]>,
    wants_ranks: bool,
    keeps_all_ids: bool,
    num_blocks: Option<&Tensor>,
    keeps_ids: Option<&Tensor>,
) -> Result<WithRanks> {
    let device = lengths.device();
    let lengths = &*check::flat_indices("lengths", lengths, device)?;
    let block_sizes = &*check::flat_indices("block_sizes", block_sizes, device)?;
    // TorchRec's has the shape [1, features].
    let num_blocks = num_blocks.map(|each| check::flat_indices("total_num_blocks", each, device));
    let num_blocks = num_blocks.transpose()?;
    let keeps_ids = keeps_ids.map(Tensor::contiguous).transpose()?;
    let sharding = Sharding {
        num_ranks: check::size("my_size", num_ranks)?,
        block_sizes,
        num_blocks: num_blocks.as_deref(),
        bounds: bounds.unwrap_or_default(),
        keeps_ids: keeps_ids.as_deref(),
        keeps_all_ids,
    };
    sharding.check(device)?;
    let weights = weights.map(Tensor::contiguous).transpose()?;
    let batch =
        BucketizeInputs::new(lengths, ids, weights.as_deref(), batch_sizes, block_sizes.numel())?;

    let like = |tensor: &Tensor| Tensor::empty(ids.sizes(), tensor.dtype(), device);
    let num_lengths = lengths.numel() * sharding.num_ranks;
    let mut buckets = BucketizeOutputs {
        lengths: Tensor::empty(&[num_lengths], lengths.dtype(), device)?,
        ids: like(ids)?,
        weights: batch.weights.map(like).transpose()?,
        positions: wants_positions.then(|| like(ids)).transpose()?,
        new_indices: wants_new_indices.then(|| like(ids)).transpose()?,
        ranks: wants_ranks.then(|| like(ids)).transpose()?,
    };
    match device {
        Device::Cpu => cpu::bucketize(&batch, &sharding, &mut buckets)?,
        Device::Cuda(gpu) => cuda::bucketize(gpu, &batch, &sharding, &mut buckets)?,
    }
    let BucketizeOutputs { lengths, ids, weights, positions, new_indices, ranks } = buckets;
    Ok((lengths, ids, weights, positions, new_indices, ranks))
}

const ONE_PER_FEATURE: &str = "as many as block_sizes";

impl Sharding<'_> {
    fn check(&self, device: Device) -> Result<()> {
        let (num_ranks, num_features) = (self.num_ranks, self.block_sizes.numel());
        ensure!((1..1 << 31).contains(&num_ranks), "my_size must be in 1..2^31, got {num_ranks}");
        if let Some(num_blocks) = self.num_blocks {
            check::count("total_num_blocks", num_blocks.numel(), num_features, ONE_PER_FEATURE)?;
        }
        if let Some(keeps_ids) = self.keeps_ids {
            let name = "keep_orig_idx_per_feature";
            check::device(name, keeps_ids, device)?;
            check::dtype(name, keeps_ids, &[DType::Bool])?;
            check::count(name, keeps_ids.numel(), num_features, ONE_PER_FEATURE)?;
        }
        if !self.bounds.is_empty() {
            check::count("block_bucketize_pos", self.bounds.len(), num_features, ONE_PER_FEATURE)?;
        }
        for (feature, bounds) in self.bounds.iter().enumerate() {
            let name = Item("block_bucketize_pos", feature);
            check::indices(name, bounds, device)?;
            ensure!(!bounds.is_empty(), "{name} must have a bound for each rank, got none");
        }
        Ok(())
    }
}

impl<'a> BucketizeInputs<'a> {
    fn new(
        lengths: &Tensor,
        ids: &'a Tensor,
        weights: Option<&'a Tensor>,
        batch_sizes: Option<&Tensor>,
        num_features: usize,
    ) -> Result<Self> {
        let (device, num_bags) = (lengths.device(), lengths.numel());
        check::indices("indices", ids, device)?;
        check::countable("indices", ids)?;
        check::countable("lengths", lengths)?;
        if let Some(weights) = weights {
            check::device("weights", weights, device)?;
            check::dtype("weights", weights, DType::NUMBERS)?;
            check::sizes("weights", weights, ids.sizes())?;
        }
        let name = "batch_size_per_feature";
        match batch_sizes {
            Some(batch_sizes) => {
                check::indices(name, batch_sizes, device)?;
                check::count(name, batch_sizes.numel(), num_features, ONE_PER_FEATURE)?;
            }
            None => ensure!(
                num_bags.is_multiple_of(num_features),
                "lengths must have as many entries for each of the {num_features} block_sizes, \
                 got {num_bags}"
            ),
        }
        let (offsets, first_bags) = Lengths::new("lengths", lengths, ids.numel())
            .offsets_with(batch_sizes.map(|sizes| Lengths::new(name, sizes, num_bags)))?;
        let batch_size = num_bags.checked_div(num_features).unwrap_or(0);
        Ok(Self { ids, weights, offsets, first_bags, batch_size })
    }
}
