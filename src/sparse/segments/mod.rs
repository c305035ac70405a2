//! Ops that put segments of a list of values one after the other. They differ only in how the
//! segments are named, which each turns into [`Moves`].

mod cpu;
mod cuda;
mod moves;
mod ops;

pub use ops::*;

use self::moves::{Moves, Rows};
use super::offsets::{List, Picking};
use crate::common::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Tensor};

/// The lengths, the values and the weights. Then, for the gradient: which segments were picked, as
/// int32, and the offsets of the output and, unless the caller has them, of the source.
type Moved = (Tensor, Tensor, Option<Tensor>, Tensor, Tensor, Option<Tensor>);

/// What moves.
struct Payload<'a> {
    values: Rows<'a>,
    weights: Option<Rows<'a>>,
}

struct Selection {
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
                [len] if len == count => Rows::of_elements(weights),
                [len, _] if len == count => Rows::of_matrix(weights),
                ref sizes => Err(invalid!(
                    "weights must have an entry or a row for each of the {count} values, \
                     got shape {sizes:?}"
                )),
            }
        });
        Ok(Self { values: Rows::of_elements(values)?, weights: weights.transpose()? })
    }

    fn select(
        &self,
        name: &str,
        lengths: &Tensor,
        picks: &Tensor,
        picked_lengths: Option<&mut Tensor>,
    ) -> Result<Selection> {
        let mut segments = Tensor::empty(picks.sizes(), DType::I32, picks.device())?;
        let source = List::new(name, lengths, self.values.count);
        let output = source.picked(Picking {
            name: "permute",
            picks,
            batch_size: lengths.numel(),
            segments: &mut segments,
            lengths: picked_lengths,
        });
        let (source_offsets, output_offsets) = source.offsets_with(Some(output))?;
        Ok(Selection { segments, source_offsets, output_offsets: output_offsets.expect("a list") })
    }

    fn permute(&self, lengths: Tensor, selection: Selection, total: Option<i64>) -> Result<Moved> {
        let Selection { segments, source_offsets, output_offsets } = selection;
        let moves = Moves::new("permute", &segments, &source_offsets, &output_offsets);
        let moves = Moves { is_from_lengths: true, ..moves };
        let (values, weights) = self.moved(&moves, "permuted_lengths_sum", total)?;
        Ok((lengths, values, weights, segments, output_offsets, Some(source_offsets)))
    }

    fn moved(
        &self,
        moves: &Moves,
        total_name: &str,
        total: Option<i64>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let size = moves.output_size(total_name, total, Some(self.values.count))?;
        let weights = self.weights.as_ref().map(|weights| moves.apply(weights, size));
        Ok((moves.apply(&self.values, size)?, weights.transpose()?))
    }
}

/// All the bags of a feature move together, so its values are one segment.
#[derive(Clone, Copy)]
struct Features<'a> {
    lengths: &'a Tensor,
    permute: &'a Tensor,
    num_features: usize,
    batch_size: usize,
}

impl Features<'_> {
    fn permute(self, payload: &Payload, sizes: &[usize], total: Option<i64>) -> Result<Moved> {
        let (device, longest) = (payload.values.tensor.device(), payload.values.count);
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
        let features = Features { lengths, ..self };
        match device {
            _ if totals.is_empty() && permuted.is_empty() => {}
            Device::Cpu => cpu::measure(features, longest, &mut totals, &mut permuted)?,
            Device::Cuda(gpu) => cuda::measure(gpu, features, longest, &mut totals, &mut permuted)?,
        }
        let selection = payload.select("the sum of lengths", &totals, self.permute, None)?;
        payload.permute(permuted, selection, total)
    }
}
