//! Plans the pooled lookup, and holds the twins of the structs in `csrc/embedding/`.

use super::{Lookup, Pooling, Precision};
use crate::cuda::{self, Indices, Status, Stream};
use crate::divisor::Divisor;
use crate::error::Result;
use crate::layout::access_bytes;
use crate::torch::Tensor;

#[repr(C)]
struct DenseTables {
    weights: *const u8,
    num_weights: usize,
    weights_offsets: Indices,
    ids: Indices,
}

#[repr(C)]
struct DeviceBags {
    offsets: Indices,
    num_ids: usize,
    batch_size: usize,
    blocks_per_feature: Divisor,
    bags_per_block: u32,
    are_long: bool,
    take_mean: bool,
}

#[repr(C)]
struct PooledOutput {
    data: *mut u8,
    dim_offsets: Indices,
    total_dim: u32,
    precision: Precision,
}

#[repr(C)]
struct DenseForwardArgs {
    tables: DenseTables,
    bags: DeviceBags,
    output: PooledOutput,
    table_precision: Precision,
}

const _: () = assert!(size_of::<DenseForwardArgs>() == 208);

unsafe extern "C" {
    fn serrate_dense_forward(args: &DenseForwardArgs, stream: Stream) -> Status;
}

pub fn forward(gpu: i32, lookup: &Lookup, output: &mut Tensor) -> Result<()> {
    let Lookup { weights, features, bags, .. } = lookup;
    let workload = Workload {
        num_bags: features.count * bags.batch_size,
        num_ids: bags.ids.numel(),
        mean_row_bytes: (features.total_dim * weights.dtype().size()).div_ceil(features.count),
    };
    let bags_per_block = workload.bags_per_block();
    let args = DenseForwardArgs {
        tables: DenseTables {
            weights: weights.as_ptr(),
            num_weights: weights.numel(),
            weights_offsets: Indices::of(features.weights_offsets),
            ids: Indices::of(bags.ids),
        },
        bags: DeviceBags {
            offsets: Indices::of(bags.offsets),
            num_ids: workload.num_ids,
            batch_size: bags.batch_size,
            blocks_per_feature: bags.batch_size.div_ceil(bags_per_block).into(),
            bags_per_block: bags_per_block as u32,
            are_long: workload.mean_length() >= Workload::LONG_BAG,
            take_mean: lookup.pooling == Pooling::Mean,
        },
        output: PooledOutput {
            data: output.as_mut_ptr(),
            dim_offsets: Indices::of(features.dim_offsets),
            total_dim: features.total_dim as u32,
            precision: lookup.output_precision,
        },
        table_precision: lookup.table_precision,
    };
    // SAFETY: `Lookup` has checked lengths, dtypes and devices, and the kernel checks the contents.
    unsafe { cuda::launch(gpu, serrate_dense_forward, &args) }
}

/// What the host can know about a lookup: widths and bag lengths only as averages.
struct Workload {
    num_bags: usize,
    num_ids: usize,
    mean_row_bytes: usize,
}

impl Workload {
    // As in `forward.cu`.
    const THREADS: usize = 128;
    const MAX_BAGS_PER_BLOCK: usize = 256;

    // The rest were chosen on an H100.
    const LONG_BAG: usize = 64;
    /// A thread should add about this many rows, in 2 to 8 bags, to pay for its block's set-up.
    const ROWS_PER_THREAD: usize = 24;
    /// Below this, more blocks matter more than their set-up.
    const MIN_BLOCKS: usize = 2048;

    fn mean_length(&self) -> usize {
        self.num_ids.div_ceil(self.num_bags).max(1)
    }

    /// Enough bags to occupy every thread, and a multiple of that where bags are short and many.
    fn bags_per_block(&self) -> usize {
        // An odd mean may come from a mix of even widths, so it says little about accesses.
        let piece_bytes = access_bytes([self.mean_row_bytes]).max(8);
        let threads_per_bag = self.mean_row_bytes.div_ceil(piece_bytes);
        let wanted = match self.mean_length() {
            Self::LONG_BAG.. => 1,
            length => (Self::ROWS_PER_THREAD / length).clamp(2, 8),
        };
        let affordable = self.num_bags * threads_per_bag / (Self::THREADS * Self::MIN_BLOCKS);
        let bags_per_thread = wanted.min(affordable).max(1);
        (bags_per_thread * Self::THREADS / threads_per_bag).clamp(1, Self::MAX_BAGS_PER_BLOCK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bags_per_block(num_bags: usize, length: usize, mean_row_bytes: usize) -> usize {
        Workload { num_bags, num_ids: num_bags * length, mean_row_bytes }.bags_per_block()
    }

    #[test]
    fn a_thread_gets_one_long_bag() {
        assert_eq!(bags_per_block(1 << 17, 100, 512), 4);
        assert_eq!(bags_per_block(1 << 17, 100, 1 << 20), 1);
    }

    #[test]
    fn a_thread_gets_several_short_bags_only_if_the_gpu_stays_full() {
        assert!(bags_per_block(1 << 20, 1, 512) > 4);
        assert_eq!(bags_per_block(1 << 10, 1, 512), 4);
    }

    #[test]
    fn a_block_never_gets_more_bags_than_it_can_stage() {
        assert_eq!(bags_per_block(1 << 30, 0, 1), Workload::MAX_BAGS_PER_BLOCK);
    }
}
