//! Launches `csrc/features/cross.cu`.

use super::{Pairs, Side};
use crate::common::scan;
use crate::cuda::{self, Indices, Number};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor};

cuda::declarations!("features/cross.cu");

pub fn cross(gpu: i32, [x, y]: [Side; 2], num_rows: usize) -> Result<Pairs> {
    let scratch = |sizes: &[usize]| Tensor::empty(sizes, DType::I64, Device::Cuda(gpu));
    let (mut xs, mut ys) = (scratch(&[x.ids.numel(), 2])?, scratch(&[y.ids.numel(), 2])?);
    let (mut y_counts, mut pair_counts) = (scratch(&[num_rows])?, scratch(&[num_rows])?);
    let sides = [(x, &mut xs), (y, &mut ys)].map(|(side, distinct)| CrossSide {
        ids: Indices::of(side.ids),
        offsets: Indices::of(side.offsets),
        weights: side.weights.as_ptr(),
        weight_stride: side.weights.stride_bytes(0),
        distinct: distinct.as_mut_ptr(),
    });
    let cross = CrossArgs {
        sides,
        num_rows,
        y_counts: y_counts.as_mut_ptr(),
        pair_counts: pair_counts.as_mut_ptr(),
        weight_dtype: Number::of(x.weights.dtype()),
    };
    if num_rows > 0 {
        // SAFETY: all tensors are on `gpu`, each id has a weight and an entry, and each row has its
        // offsets and counts.
        unsafe { cuda::launch(gpu, serrate_find_distinct, &cross) }?;
    }
    let mut pairs = Pairs::allocate(scan::offsets(&pair_counts)?, x)?;
    let args = PairsArgs {
        cross,
        offsets: Indices::of(&pairs.offsets),
        num_pairs: pairs.ids.numel(),
        ids: pairs.ids.as_mut_ptr(),
        weights: pairs.weights.as_mut_ptr(),
    };
    if args.num_pairs > 0 {
        // SAFETY: as above, and both outputs have room for every pair.
        unsafe { cuda::launch(gpu, serrate_write_pairs, &args) }?;
    }
    Ok(pairs)
}
