//! For each value, the number of its column's boundaries that it is not below.

use std::hint::select_unpredictable;
use std::slice;

use super::columns::{Column, Columns, ColumnsArgs};
use crate::check::Item;
use crate::cuda::{Status, Stream};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Element, MaybeCopied, Op, Tensor, op};

const MAX_BOUNDARIES: usize = i32::MAX as usize;

pub const BUCKETIZE: Op =
    op!("fused_bucketized(Tensor[] values, Tensor[] boundaries) -> Tensor[]", bucketize::<false>);
pub const BUCKETIZE_TRACED: Op =
    op!("_fused_bucketized(Tensor[] values, Tensor[] boundaries) -> Tensor[]", bucketize::<true>);

/// Each result is 1-D, whatever its input's shape.
fn bucketize<const TRACED: bool>(values: &[Tensor], boundaries: &[Tensor]) -> Result<Vec<Tensor>> {
    ensure!(
        values.len() == boundaries.len(),
        "values and boundaries must have the same length, got {} and {}",
        values.len(),
        boundaries.len()
    );
    let Some(columns) = Columns::new("values", values, &[DType::F32, DType::F64])? else {
        return Ok(Vec::new());
    };
    columns.check_alike("boundaries", boundaries)?;
    for (index, count) in boundaries.iter().map(Tensor::numel).enumerate() {
        let name = Item("boundaries", index);
        ensure!(count <= MAX_BOUNDARIES, "{name} must have fewer than 2^31 entries, got {count}");
    }
    let boundaries: Vec<_> = boundaries.iter().map(Tensor::contiguous).collect::<Result<_>>()?;

    let mut buckets = columns.allocate(columns.sizes().map(slice::from_ref), TRACED)?;
    match (columns.device, columns.dtype) {
        (Device::Cpu, DType::F32) => on_cpu::<f32>(&columns, &boundaries, &mut buckets),
        (Device::Cpu, _) => on_cpu::<f64>(&columns, &boundaries, &mut buckets),
        (Device::Cuda(gpu), _) => {
            let parameters_of = |column: usize| Boundaries {
                data: boundaries[column].as_ptr(),
                size: boundaries[column].numel() as u32,
            };
            // SAFETY: the boundaries are contiguous, and have the columns' dtype and device.
            unsafe { columns.launch(gpu, serrate_bucketize, &mut buckets, parameters_of) }?;
        }
    }
    Ok(buckets)
}

fn on_cpu<T>(columns: &Columns, boundaries: &[MaybeCopied], buckets: &mut [Tensor])
where
    T: Element + PartialOrd,
{
    columns.map(buckets, |column| {
        let boundaries = boundaries[column].elements::<T>();
        move |value| upper_bound(boundaries, value) as i64
    });
}

/// Probes where C++ does, unlike `partition_point`, so that unsorted boundaries give RecIS's answer.
fn upper_bound<T: PartialOrd>(boundaries: &[T], value: T) -> usize {
    let probe = |(low, high): (usize, usize)| {
        let middle = (low + high) / 2;
        select_unpredictable(value < boundaries[middle], (low, middle), (middle + 1, high))
    };
    // The number of steps depends on the value only at the very end, so branches predict well.
    let sure_steps = (boundaries.len() + 1).ilog2();
    let (low, high) = (0..sure_steps).fold((0, boundaries.len()), |range, _| probe(range));
    if low < high { probe((low, high)).0 } else { low }
}

/// The twin of the struct in `csrc/features/bucketize.cu`.
#[repr(C)]
struct Boundaries {
    data: *const u8,
    size: u32,
}

const _: () = assert!(size_of::<Column<Boundaries>>() == 48);

unsafe extern "C" {
    fn serrate_bucketize(args: &ColumnsArgs<Boundaries>, stream: Stream) -> Status;
}
