//! Launches the kernel of `csrc/sparse/columns.cu`.

use super::Bands;
use crate::common::layout::{MAX_ACCESS_BYTES, access_bytes};
use crate::cuda::{self, Indices, VectorType};
use crate::error::Result;
use crate::sparse::cuda::InlineList;
use crate::torch::{MaybeCopied, Tensor};

cuda::declarations!("sparse/columns.cu");

pub fn apply(
    gpu: i32,
    bands: Bands,
    is_reversed: bool,
    sources: &[MaybeCopied],
    targets: &mut [Tensor],
) -> Result<()> {
    let (dtype, num_rows) = (targets[0].dtype(), targets[0].sizes()[0]);
    let widest = (MAX_ACCESS_BYTES / dtype.size()).min(MAX_VECTOR_LEN);
    let of_sources = sources.iter().flat_map(|each| [each.as_ptr().addr(), each.stride_bytes(0)]);
    let of_targets = targets.iter().map(|each| each.sizes()[1] * dtype.size());
    let is_aligned = access_bytes(of_sources.chain(of_targets)) >= widest * dtype.size();
    let vector_len = if is_aligned { widest } else { 1 };

    let matrix_of = |tensor: &Tensor, first_strip| BandMatrix {
        data: tensor.as_ptr().cast_mut(),
        stride: tensor.strides()[0],
        width: tensor.sizes()[1],
        first_strip,
    };
    let mut matrices: Vec<_> = sources.iter().map(|source| matrix_of(source, -1)).collect();
    let mut num_strips = 0;
    for target in targets {
        matrices.push(BandMatrix {
            data: target.as_mut_ptr(),
            ..matrix_of(target, num_strips as isize)
        });
        num_strips += target.sizes()[1].div_ceil(cuda::WARP_SIZE * vector_len);
    }
    let (matrices, _uploaded) = InlineList::of(&matrices, gpu)?;

    let [offsets, permute, permuted_offsets] = match bands {
        Bands::Listed(rows) => [Some(rows), None, None],
        Bands::Permuted { offsets, permute, permuted_offsets } => {
            [offsets, permute, permuted_offsets].map(Some)
        }
    }
    .map(Indices::optional);
    let count = bands.count() as u32;
    let args = MoveBandsArgs {
        matrices,
        num_sources: sources.len(),
        bands: BandsArgs { offsets, permute, permuted_offsets, count, is_reversed },
        num_rows,
        num_strips,
        vector: VectorType::new(dtype, vector_len),
    };
    // SAFETY: all tensors are on `gpu`, and the matrices have one dtype and `num_rows` dense rows.
    unsafe { cuda::launch(gpu, serrate_move_bands, &args) }
}
