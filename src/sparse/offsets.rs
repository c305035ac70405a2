//! From lengths to int64 offsets, as `csrc/sparse/offsets.cu` describes it.

use std::ptr;

use crate::common::check::{self, Item};
use crate::common::divisor::Divisor;
use crate::cuda::{self, Indices, MutableIndices, Status, Stream, WithScratch};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor, parallel};

pub struct List<'a> {
    name: &'a str,
    /// One stride apart.
    lengths: &'a Tensor,
    longest: usize,
    picking: Option<Picking<'a>>,
}

/// The same picks from the lengths of each key.
pub struct Picking<'a> {
    pub name: &'a str,
    pub picks: &'a Tensor,
    /// How many lengths a key has.
    pub batch_size: usize,
    /// Gets the position of each picked length, as int32.
    pub segments: &'a mut Tensor,
    pub lengths: Option<&'a mut Tensor>,
}

impl<'a> List<'a> {
    pub fn new(name: &'a str, lengths: &'a Tensor, longest: usize) -> Self {
        Self { name, lengths, longest, picking: None }
    }

    pub fn picked(&self, picking: Picking<'a>) -> Self {
        Self { picking: Some(picking), ..*self }
    }

    pub fn offsets(self) -> Result<Tensor> {
        self.offsets_with(None).map(|(offsets, _)| offsets)
    }

    /// On a GPU, a second list costs no launch.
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
            Device::Cuda(gpu) => {
                let args = lists.map(ListArgs::of);
                // SAFETY: all tensors are on `gpu`, and each output has an entry for each length.
                unsafe { cuda::launch_with_scratch(gpu, serrate_list_offsets, args) }?;
            }
        }
        Ok((offsets, second_offsets))
    }

    fn count(&self) -> usize {
        self.picking.as_ref().map_or(self.lengths, |picking| picking.segments).numel()
    }

    fn scan_on_cpu(&mut self, offsets: &mut [i64]) -> Result<()> {
        let lengths = self.lengths.indices()?;
        let Some(picking) = &mut self.picking else {
            return scan(self.name, &lengths, self.longest, |item| item, offsets);
        };
        let (picks, segments) = (picking.picks.indices()?, picking.segments.elements_mut::<i32>());
        for (key, segments) in segments.chunks_mut(picks.len().max(1)).enumerate() {
            for (place, (segment, &pick)) in segments.iter_mut().zip(&*picks).enumerate() {
                let pick = check::below(Item(picking.name, place), pick, picking.batch_size)?;
                *segment = (key * picking.batch_size + pick) as i32;
            }
        }
        scan(self.name, &lengths, self.longest, |item| segments[item] as usize, offsets)?;
        if let Some(picked) = &mut picking.lengths {
            parallel::fill_indices(picked, 16, |item| offsets[item + 1] - offsets[item]);
        }
        Ok(())
    }
}

fn scan(
    name: &str,
    lengths: &[i64],
    longest: usize,
    segment_of: impl Fn(usize) -> usize,
    offsets: &mut [i64],
) -> Result<()> {
    let mut total = 0;
    offsets[0] = total;
    for (item, offset) in offsets[1..].iter_mut().enumerate() {
        let segment = segment_of(item);
        total += check::below(Item(name, segment), lengths[segment], longest + 1)? as i64;
        *offset = total;
    }
    Ok(())
}

/// The twin of `List`.
#[repr(C)]
struct ListArgs {
    lengths: Indices,
    longest: usize,
    count: usize,
    offsets: *mut u8,
    segments: *mut u8,
    picks: Indices,
    num_picks: Divisor,
    batch_size: usize,
    picked_lengths: MutableIndices,
}

const _: () = assert!(size_of::<WithScratch<[ListArgs; 2]>>() == 320);

unsafe extern "C" {
    fn serrate_list_offsets(call: &WithScratch<[ListArgs; 2]>, stream: Stream) -> Status;
}

impl ListArgs {
    fn of(list: Option<(&mut List, &mut Tensor)>) -> Self {
        let mut args = Self {
            lengths: Indices::default(),
            longest: 0,
            count: 0,
            offsets: ptr::null_mut(),
            segments: ptr::null_mut(),
            picks: Indices::default(),
            num_picks: Divisor::default(),
            batch_size: 0,
            picked_lengths: MutableIndices::optional(None),
        };
        let Some((list, offsets)) = list else { return args };
        args.lengths = Indices::of(list.lengths);
        (args.longest, args.count, args.offsets) =
            (list.longest, list.count(), offsets.as_mut_ptr());
        if let Some(picking) = &mut list.picking {
            args.segments = picking.segments.as_mut_ptr();
            (args.picks, args.num_picks) =
                (Indices::of(picking.picks), picking.picks.numel().into());
            args.batch_size = picking.batch_size;
            args.picked_lengths = MutableIndices::optional(picking.lengths.as_deref_mut());
        }
        args
    }
}
