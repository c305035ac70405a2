//! Walks the groups in their new order. The op has checked that the requests cover the ads.

use std::ops::Range;

use super::{Groups, Reorder};
use crate::error::Result;
use crate::torch::Tensor;

/// Calls `visit` with each group's feature, request and ads, and its first bag before the move.
fn for_each_group(
    reorder: &Reorder,
    mut visit: impl FnMut(usize, usize, Range<usize>, usize),
) -> Result<()> {
    let (offsets, num_features) = (reorder.batch_offsets.indices()?, reorder.num_features);
    for feature in 0..num_features {
        for (request, ends) in offsets.windows(2).enumerate() {
            let ads = ends[0] as usize..ends[1] as usize;
            let first_bag = match reorder.is_broadcast {
                true => num_features * request + feature,
                false => num_features * ads.start + feature * ads.len(),
            };
            visit(feature, request, ads, first_bag);
        }
    }
    Ok(())
}

pub fn reorder(
    reorder: &Reorder,
    lengths: Option<&Tensor>,
    width: usize,
    output: &mut Tensor,
) -> Result<()> {
    let size = output.dtype().size();
    let (lengths, output) = (lengths.map(Tensor::contiguous).transpose()?, output.bytes_mut());
    output.fill(0);
    for_each_group(reorder, |feature, _, ads, first_bag| {
        let target = &mut output[(feature * width + ads.start) * size..][..ads.len() * size];
        match lengths.as_ref().map(|lengths| &lengths.bytes()[first_bag * size..]) {
            Some(source) if reorder.is_broadcast => {
                target.chunks_mut(size).for_each(|length| length.copy_from_slice(&source[..size]));
            }
            Some(source) => target.copy_from_slice(&source[..target.len()]),
            None => bytemuck::cast_slice_mut(target).fill(first_bag as i32),
        }
    })
}

pub fn groups(reorder: &Reorder, offsets: [&Tensor; 2], groups: &mut Groups) -> Result<()> {
    let (of_bags, of_new_bags) = (offsets[0].indices()?, offsets[1].indices()?);
    let picks = groups.picks.elements_mut::<i32>();
    let (offsets, new_offsets) = (groups.offsets.elements_mut(), groups.new_offsets.elements_mut());
    offsets[picks.len()] = of_bags[reorder.num_bags];
    new_offsets[picks.len()] = of_new_bags[reorder.num_bags];
    let num_requests = reorder.batch_offsets.numel() - 1;
    for_each_group(reorder, |feature, request, ads, first_bag| {
        let (old, new) =
            (request * reorder.num_features + feature, feature * num_requests + request);
        picks[new] = old as i32;
        offsets[old] = of_bags[first_bag];
        new_offsets[new] = of_new_bags[feature * reorder.num_ads + ads.start];
    })
}
