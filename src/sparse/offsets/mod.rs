//! Turns lengths into int64 offsets, and can first pick the lengths from a longer list.

#[allow(unsafe_code)]
mod cuda;

use crate::common::check::{self, Item};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor, parallel};

/// A list of lengths to be summed into offsets.
pub struct Lengths<'a> {
    /// The argument that errors name.
    name: &'a str,
    /// The lengths, which lie one stride apart.
    pub lengths: &'a Tensor,
    /// A longer length is an error on the CPU, and is clamped on a GPU.
    pub max_length: usize,
    pub picking: Option<LengthPicks<'a>>,
}

/// Selects the same `picks` from the lengths of each key.
pub struct LengthPicks<'a> {
    pub name: &'a str,
    pub picks: &'a Tensor,
    /// The number of lengths that each key has.
    pub batch_size: usize,
    /// This int32 output gets the index of each picked length.
    pub segments: &'a mut Tensor,
    /// This output gets the picked lengths.
    pub lengths: Option<&'a mut Tensor>,
}

impl<'a> Lengths<'a> {
    pub fn new(name: &'a str, lengths: &'a Tensor, max_length: usize) -> Self {
        Self { name, lengths, max_length, picking: None }
    }

    pub fn picked(&self, picking: LengthPicks<'a>) -> Self {
        Self { picking: Some(picking), ..*self }
    }

    pub fn offsets(self) -> Result<Tensor> {
        self.offsets_with(None).map(|(offsets, _)| offsets)
    }

    /// Also returns the offsets of a second list, which on a GPU costs no extra launch.
    pub fn offsets_with(mut self, mut second: Option<Self>) -> Result<(Tensor, Option<Tensor>)> {
        let device = self.lengths.device();
        let new_offsets = |list: &Self| Tensor::empty(&[list.count() + 1], DType::I64, device);
        let mut offsets = new_offsets(&self)?;
        let mut second_offsets = second.as_ref().map(new_offsets).transpose()?;
        let lists = [Some((&mut self, &mut offsets)), second.as_mut().zip(second_offsets.as_mut())];
        match device {
            Device::Cpu => {
                for (list, offsets) in lists.into_iter().flatten() {
                    list.scan_on_cpu(offsets.elements_mut())?;
                }
            }
            Device::Cuda(gpu) => cuda::offsets(gpu, lists)?,
        }
        Ok((offsets, second_offsets))
    }

    /// The number of lengths after picking.
    pub fn count(&self) -> usize {
        self.picking.as_ref().map_or(self.lengths, |picking| picking.segments).numel()
    }

    fn scan_on_cpu(&mut self, offsets: &mut [i64]) -> Result<()> {
        let lengths = self.lengths.indices()?;
        let Some(picking) = &mut self.picking else {
            return scan(self.name, &lengths, self.max_length, |item| item, offsets);
        };
        let (picks, segments) = (picking.picks.indices()?, picking.segments.elements_mut::<i32>());
        for (key, segments) in segments.chunks_mut(picks.len().max(1)).enumerate() {
            for (index, (segment, &pick)) in segments.iter_mut().zip(&*picks).enumerate() {
                let pick = check::below(Item(picking.name, index), pick, picking.batch_size)?;
                *segment = (key * picking.batch_size + pick) as i32;
            }
        }
        scan(self.name, &lengths, self.max_length, |item| segments[item] as usize, offsets)?;
        if let Some(picked) = &mut picking.lengths {
            parallel::fill_indices(picked, 16, |item| offsets[item + 1] - offsets[item]);
        }
        Ok(())
    }
}

fn scan(
    name: &str,
    lengths: &[i64],
    max_length: usize,
    segment_of: impl Fn(usize) -> usize,
    offsets: &mut [i64],
) -> Result<()> {
    let mut total = 0;
    offsets[0] = total;
    for (item, offset) in offsets[1..].iter_mut().enumerate() {
        let segment = segment_of(item);
        total += check::below(Item(name, segment), lengths[segment], max_length + 1)? as i64;
        *offset = total;
    }
    Ok(())
}
