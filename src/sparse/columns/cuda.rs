//! The twins of the structs in `csrc/sparse/columns.cu`.

use super::Bands;
use crate::common::layout::{MAX_ACCESS_BYTES, access_bytes};
use crate::cuda::{self, Indices, Status, Stream, VectorType};
use crate::error::Result;
use crate::sparse::table::Table;
use crate::torch::{MaybeCopied, Tensor};

const PACKETS_PER_STRIP: usize = 32;

#[repr(C)]
#[derive(Clone, Copy)]
struct Matrix {
    data: *const u8,
    stride: usize,
    width: usize,
    first_strip: isize,
}

#[repr(C)]
struct DeviceBands {
    offsets: Indices,
    permute: Indices,
    permuted_offsets: Indices,
    count: u32,
    is_reversed: bool,
}

#[repr(C)]
struct ColumnsArgs {
    matrices: Table,
    num_sources: usize,
    bands: DeviceBands,
    num_rows: usize,
    num_strips: usize,
    packet: VectorType,
}

const _: () = assert!(size_of::<ColumnsArgs>() == 3736);

unsafe extern "C" {
    fn serrate_move_columns(args: &ColumnsArgs, stream: Stream) -> Status;
}

pub fn apply(
    gpu: i32,
    bands: Bands,
    is_reversed: bool,
    sources: &[MaybeCopied],
    targets: &mut [Tensor],
) -> Result<()> {
    let (dtype, num_rows) = (targets[0].dtype(), targets[0].sizes()[0]);
    // TorchRec's widths are multiples of four.
    let widest = (MAX_ACCESS_BYTES / dtype.size()).min(4);
    let of_sources = sources.iter().flat_map(|each| [each.as_ptr().addr(), each.stride_bytes(0)]);
    let of_targets = targets.iter().map(|each| each.sizes()[1] * dtype.size());
    let is_aligned = access_bytes(of_sources.chain(of_targets)) >= widest * dtype.size();
    let packet_len = if is_aligned { widest } else { 1 };

    let twin = |tensor: &Tensor, first_strip| Matrix {
        data: tensor.as_ptr(),
        stride: tensor.strides()[0],
        width: tensor.sizes()[1],
        first_strip,
    };
    let mut matrices: Vec<_> = sources.iter().map(|source| twin(source, -1)).collect();
    let mut num_strips = 0;
    for target in targets {
        matrices.push(Matrix { data: target.as_mut_ptr(), ..twin(target, num_strips as isize) });
        num_strips += target.sizes()[1].div_ceil(PACKETS_PER_STRIP * packet_len);
    }
    let (matrices, _uploaded) = Table::of(&matrices, gpu)?;

    let [offsets, permute, permuted_offsets] = match bands {
        Bands::Listed(rows) => [Some(rows), None, None],
        Bands::Permuted { offsets, permute, permuted_offsets } => {
            [offsets, permute, permuted_offsets].map(Some)
        }
    }
    .map(Indices::optional);
    let count = bands.count() as u32;
    let args = ColumnsArgs {
        matrices,
        num_sources: sources.len(),
        bands: DeviceBands { offsets, permute, permuted_offsets, count, is_reversed },
        num_rows,
        num_strips,
        packet: VectorType::new(dtype, packet_len),
    };
    // SAFETY: all tensors are on `gpu`, and the matrices have one dtype and `num_rows` dense rows.
    unsafe { cuda::launch(gpu, serrate_move_columns, &args) }
}
