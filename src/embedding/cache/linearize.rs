//! Numbers ids through all cached tables.

use crate::common::check;
use crate::cuda::{self, Indices, Status, Stream};
use crate::embedding::bags::{self, Bags};
use crate::error::Result;
use crate::torch::{DType, Device, Op, Tensor, op, parallel};

pub const LINEARIZE: Op = op!(
    "linearize_cache_indices(Tensor cache_hash_size_cumsum, Tensor indices, Tensor offsets, \
     Tensor? B_offsets=None, SymInt max_B=-1, SymInt indices_base_offset=0) -> Tensor",
    linearize,
);

/// An id before all bags is the first feature's, and one after them the last one's.
pub fn linearize(
    first_rows: &Tensor,
    ids: &Tensor,
    offsets: &Tensor,
    first_bags: Option<&Tensor>,
    _max_batch_size: i64,
    first_position: i64,
) -> Result<Tensor> {
    let device = first_rows.device();
    let num_features = bags::count_features("cache_hash_size_cumsum", first_rows, 1, device)?;
    let Bags { batch_size, .. } =
        Bags::with_first_bags(ids, offsets, first_bags, num_features, device)?;
    let first_position = check::size("indices_base_offset", first_position)?;

    let mut rows = Tensor::empty(ids.sizes(), DType::I64, device)?;
    match device {
        _ if rows.is_empty() => {}
        Device::Cpu => {
            let (first_rows, ids, offsets) =
                (first_rows.indices()?, ids.indices()?, offsets.indices()?);
            let first_bags = first_bags.map(Tensor::indices).transpose()?;
            let start_of = |feature: usize| {
                let bag = first_bags
                    .as_ref()
                    .map_or(feature * batch_size, |all| all[feature].max(0) as usize);
                offsets[bag.min(offsets.len() - 1)]
            };
            let later_starts: Vec<_> = (1..num_features).map(start_of).collect();
            parallel::fill(rows.elements_mut(), 2 * size_of::<i64>(), |at| {
                let position = (first_position + at) as i64;
                match first_rows[later_starts.partition_point(|&start| start <= position)] {
                    first_row @ 0.. if ids[at] >= 0 => first_row.wrapping_add(ids[at]),
                    _ => first_rows[num_features],
                }
            });
        }
        Device::Cuda(gpu) => {
            let args = LinearizeArgs {
                ids: Indices::of(ids),
                offsets: Indices::of(offsets),
                first_bags: Indices::optional(first_bags),
                batch_size,
                first_rows: Indices::of(first_rows),
                first_position,
                rows: rows.as_mut_ptr(),
            };
            // SAFETY: all are on `gpu`, with an entry for each id or feature. The kernel clamps bags.
            unsafe { cuda::launch(gpu, serrate_cache_linearize, &args) }?;
        }
    }
    Ok(rows)
}

#[repr(C)]
struct LinearizeArgs {
    ids: Indices,
    offsets: Indices,
    first_bags: Indices,
    batch_size: usize,
    first_rows: Indices,
    first_position: usize,
    rows: *mut u8,
}

const _: () = assert!(size_of::<LinearizeArgs>() == 152);

unsafe extern "C" {
    fn serrate_cache_linearize(args: &LinearizeArgs, stream: Stream) -> Status;
}
