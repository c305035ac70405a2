//! Ops that concatenate picked segments of a list of values. They differ only in how their
//! arguments identify the segments, and each turns those arguments into [`SegmentMoves`].

mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod moves;
mod ops;

pub use ops::*;

use self::moves::SegmentStarts;
pub(super) use self::moves::{SegmentMoves, SourceRows};
use super::offsets::{LengthPicks, Lengths};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Tensor};

impl<'a> SegmentMoves<'a> {
    pub fn new(name: &'a str, picks: &'a Tensor, source: &'a Tensor, output: &'a Tensor) -> Self {
        let [source, output] =
            [source, output].map(|offsets| SegmentStarts { offsets, num_omitted: 0 });
        Self { name, picks, source, output, is_from_lengths: false }
    }

    fn is_empty(&self) -> bool {
        self.picks.is_empty() || self.source.offsets.is_empty()
    }

    /// Returns the output's number of rows. That is `given`, the argument `name`, or else the last
    /// output offset, which means waiting for a GPU. On the CPU this also checks the moves, and the
    /// other methods rely on that.
    pub fn output_size(
        &self,
        name: &str,
        given: Option<i64>,
        num_source_rows: Option<usize>,
    ) -> Result<usize> {
        check::countable(self.name, self.picks)?;
        let size = match given {
            Some(size) => check::size(name, size)?,
            None if self.picks.is_empty() => 0,
            None => check::size("the last output offset", self.output.offsets.last_index()?)?,
        };
        if self.picks.device() == Device::Cpu {
            cpu::check(self, (name, size), num_source_rows)?;
        }
        Ok(size)
    }

    /// Copies the segments into `size` rows. Rows that are in no segment are zero.
    pub fn apply(&self, source: &SourceRows, size: usize) -> Result<Tensor> {
        let sizes = &[size, source.width.unwrap_or(1)][..1 + usize::from(source.width.is_some())];
        let mut output = Tensor::empty(sizes, source.tensor.dtype(), source.tensor.device())?;
        match output.device() {
            _ if output.is_empty() => {}
            Device::Cpu => cpu::copy(self, source, &mut output)?,
            Device::Cuda(gpu) if self.is_empty() => crate::cuda::zero(gpu, &mut output)?,
            Device::Cuda(gpu) => cuda::copy(gpu, self, source, &mut output)?,
        }
        Ok(output)
    }

    /// Returns the source row of each output row, in the dtype of the picks.
    pub fn origins(&self, size: usize) -> Result<Tensor> {
        let mut origins = Tensor::empty(&[size], self.picks.dtype(), self.picks.device())?;
        match origins.device() {
            _ if size == 0 => {}
            Device::Cpu => cpu::origins(self, &mut origins)?,
            Device::Cuda(gpu) if self.is_empty() => crate::cuda::zero(gpu, &mut origins)?,
            Device::Cuda(gpu) => cuda::origins(gpu, self, &mut origins)?,
        }
        Ok(origins)
    }
}

/// The moved lengths, values and weights, followed by what the gradient needs: the picked segments
/// as int32, the output's offsets, and the source's offsets unless the caller has them.
type Moved = (Tensor, Tensor, Option<Tensor>, Tensor, Tensor, Option<Tensor>);

/// The values and the weights, which move together.
struct Payload<'a> {
    values: SourceRows<'a>,
    weights: Option<SourceRows<'a>>,
}

struct PickedSegments {
    segments: Tensor,
    source_offsets: Tensor,
    output_offsets: Tensor,
}

impl<'a> Payload<'a> {
    fn new(values: &'a Tensor, weights: Option<&'a Tensor>) -> Result<Self> {
        let count = values.numel();
        let weights = weights.map(|weights| {
            check::device("weights", weights, values.device())?;
            match *weights.sizes() {
                [len] if len == count => SourceRows::of_elements(weights),
                [len, _] if len == count => SourceRows::of_matrix(weights),
                ref sizes => Err(invalid!(
                    "weights must have an entry or a row for each of the {count} values, \
                     got shape {sizes:?}"
                )),
            }
        });
        Ok(Self { values: SourceRows::of_elements(values)?, weights: weights.transpose()? })
    }

    /// Computes the offsets of the source and of the output, in one scan.
    fn select(
        &self,
        name: &str,
        lengths: &Tensor,
        picks: &Tensor,
        picked_lengths: Option<&mut Tensor>,
    ) -> Result<PickedSegments> {
        let mut segments = Tensor::empty(picks.sizes(), DType::I32, picks.device())?;
        let source = Lengths::new(name, lengths, self.values.count);
        let output = source.picked(LengthPicks {
            name: "permute",
            picks,
            batch_size: lengths.numel(),
            segments: &mut segments,
            lengths: picked_lengths,
        });
        let (source_offsets, output_offsets) = source.offsets_with(Some(output))?;
        Ok(PickedSegments {
            segments,
            source_offsets,
            output_offsets: output_offsets.expect("a list"),
        })
    }

    fn permute(
        &self,
        lengths: Tensor,
        selection: PickedSegments,
        total: Option<i64>,
    ) -> Result<Moved> {
        let PickedSegments { segments, source_offsets, output_offsets } = selection;
        let moves = SegmentMoves::new("permute", &segments, &source_offsets, &output_offsets);
        let moves = SegmentMoves { is_from_lengths: true, ..moves };
        let (values, weights) = self.moved(&moves, "permuted_lengths_sum", total)?;
        Ok((lengths, values, weights, segments, output_offsets, Some(source_offsets)))
    }

    fn moved(
        &self,
        moves: &SegmentMoves,
        total_name: &str,
        total: Option<i64>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let size = moves.output_size(total_name, total, Some(self.values.count))?;
        let weights = self.weights.as_ref().map(|weights| moves.apply(weights, size));
        Ok((moves.apply(&self.values, size)?, weights.transpose()?))
    }
}

/// A permutation of whole features. A feature's bags move together, so its values are one segment.
#[derive(Clone, Copy)]
struct FeaturePermutation<'a> {
    lengths: &'a Tensor,
    permute: &'a Tensor,
    num_features: usize,
    batch_size: usize,
}

impl FeaturePermutation<'_> {
    fn permute(self, payload: &Payload, sizes: &[usize], total: Option<i64>) -> Result<Moved> {
        let (device, max_length) = (payload.values.tensor.device(), payload.values.count);
        check::indices("permute", self.permute, device)?;
        let lengths = &*check::flat_indices("lengths", self.lengths, device)?;
        check::countable("lengths", lengths)?;
        ensure!(
            self.num_features.max(self.batch_size) < 1 << 31,
            "lengths must have fewer than 2^31 features and bags, got {} and {}",
            self.num_features,
            self.batch_size
        );
        let mut permuted = Tensor::empty(sizes, lengths.dtype(), device)?;
        let mut totals = Tensor::empty(&[self.num_features], DType::I64, device)?;
        let features = FeaturePermutation { lengths, ..self };
        match device {
            _ if totals.is_empty() && permuted.is_empty() => {}
            Device::Cpu => cpu::feature_lengths(features, max_length, &mut totals, &mut permuted)?,
            Device::Cuda(gpu) => {
                cuda::feature_lengths(gpu, features, max_length, &mut totals, &mut permuted)?
            }
        }
        let selection = payload.select("the sum of lengths", &totals, self.permute, None)?;
        payload.permute(permuted, selection, total)
    }
}
