//! Plans and launches the kernels of `csrc/jagged/bmm/`.
//!
//! Only sizes and the GPU's generation choose a plan, so strides and alignment change no bit.

use super::Product;
use crate::common::divisor::Divisor;
use crate::common::layout::{MAX_ACCESS_BYTES, access_bytes};
use crate::cuda::{self, Facts, Indices, MutableIndices, Number};
use crate::error::Result;
use crate::jagged::matmul::Matmul;
use crate::torch::{DType, MaybeCopied, Tensor};

cuda::declarations!("jagged/bmm/bounds.cu");
cuda::declarations!("jagged/bmm/bounds.cuh");
cuda::declarations!("jagged/bmm/panel.cuh");
cuda::declarations!("jagged/bmm/product.cu");

/// A sum is cut until there are about this many blocks, which fill an H100 three times.
const ENOUGH_BLOCKS: usize = 800;
/// A shorter chunk is not worth its partial sums.
const SHORTEST_CHUNK: usize = 512;
/// A chunk of 2^this rows cuts nothing.
const WHOLE: u32 = 62;
/// PyTorch's grouped product takes fewer groups than this.
const MAX_GROUPS: usize = 1024;

pub fn multiply(gpu: i32, product: &Product, sizes: &[usize]) -> Result<Tensor> {
    let (segments, dtype) = (&product.segments, product.left.dtype());
    let (left_width, width) = (segments.head_width, sizes[sizes.len() - 1]);
    let generation = Facts::of(gpu).generation;
    let height = if product.is_by_jagged() { left_width } else { segments.mean_length() };
    let has_large_tiles = dtype.size() == 2 && generation >= 8 && height.min(width) > SMALL_TILE;
    // PyTorch's kernel for Hopper has instructions that ours lack.
    let suits_pytorch = (dtype, generation) == (DType::BF16, 9)
        && height.min(width).min(left_width) >= LARGE_TILE
        && (left_width | width).is_multiple_of(MAX_ACCESS_BYTES / dtype.size())
        && segments.num_segments + 1 < MAX_GROUPS
        && segments.num_rows < 1 << 30
        && segments.num_rows / segments.num_segments.max(1) <= segments.max_length;
    let mut output = match suits_pytorch {
        true if product.is_by_jagged() => multiply_with_pytorch(gpu, product)?,
        true => return multiply_with_pytorch(gpu, product),
        false => Tensor::empty(sizes, dtype, product.left.device())?,
    };
    let tile = if has_large_tiles { LARGE_TILE } else { SMALL_TILE };
    let tiles_across = width.div_ceil(tile);
    let (left, right) = (dense_lines(product.left)?, dense_lines(product.right)?);
    let (form, tiles_per_slot, log2_chunk_rows) = if product.is_by_jagged() {
        let tiles = tiles_across * left_width.div_ceil(tile);
        let chunk = (segments.num_rows.saturating_mul(tiles) / ENOUGH_BLOCKS)
            .max(SHORTEST_CHUNK)
            .next_power_of_two();
        (
            ProductForm::Jagged,
            tiles,
            if chunk < segments.max_length && !suits_pytorch { chunk.ilog2() } else { WHOLE },
        )
    } else if is_transposed(&right) {
        (ProductForm::TransposedDense, tiles_across, tile.ilog2())
    } else {
        (ProductForm::Dense, tiles_across, tile.ilog2())
    };

    let num_chunks = segments.num_rows >> log2_chunk_rows;
    let is_cut = form == ProductForm::Jagged && log2_chunk_rows != WHOLE;
    let wide = if dtype.size() == 2 { DType::F32 } else { dtype };
    let allocate =
        || Tensor::empty(&[num_chunks + 1, 2, tiles_per_slot, tile * tile], wide, output.device());
    let mut partial_sums = is_cut.then(allocate).transpose()?;
    let (bounds, _lists) = Bounds::make(gpu, segments, log2_chunk_rows, DType::I64)?;
    let args = ProductArgs {
        bounds,
        left: Lines::of(&left),
        right: Lines::of(&right),
        output: output.as_mut_ptr(),
        left_width,
        output_width: width,
        num_slots: num_chunks + segments.num_segments + 2,
        tiles_across: tiles_across.into(),
        tiles_per_slot: tiles_per_slot.into(),
        partial_sums: cuda::optional_output(partial_sums.as_mut()),
        input_alignment: alignment_of(&left).min(alignment_of(&right)) as u32,
        output_alignment: access_bytes([width * dtype.size()]) as u32,
        dtype: Number::of(dtype),
        form,
        has_large_tiles,
        uses_tf32: product.allows_tf32,
        adds_partial_sums: false,
        only_mends: suits_pytorch,
    };
    // SAFETY: all tensors are on `gpu`, the op has checked their sizes, and the bounds ascend.
    unsafe { cuda::launch(gpu, serrate_jagged_product, &args) }?;
    if is_cut {
        let args =
            ProductArgs { adds_partial_sums: true, num_slots: segments.num_segments + 2, ..args };
        // SAFETY: as above, and the first launch has written every partial sum that this one reads.
        unsafe { cuda::launch(gpu, serrate_jagged_product, &args) }?;
    }
    Ok(output)
}

/// PyTorch multiplies the dropped rows too, or leaves them unwritten. A jagged result gets zeros
/// there, and in a dense one the caller mends each segment that has such rows, or no rows.
fn multiply_with_pytorch(gpu: i32, product: &Product) -> Result<Tensor> {
    let usable = |factor| {
        let Lines { stride, batch_stride, .. } = Lines::of(factor);
        let is_dense = factor.strides()[factor.rank() - 1] == 1 || is_transposed(factor);
        let is_plain = stride >= line_bytes(factor) && (factor.rank() == 2 || batch_stride > 0);
        match is_dense && is_plain && alignment_of(factor) == MAX_ACCESS_BYTES {
            true => Ok(MaybeCopied::Original(factor)),
            false => factor.copy_as(factor.dtype()).map(MaybeCopied::Copy),
        }
    };
    let (left, right, segments) =
        (usable(product.left)?, usable(product.right)?, &product.segments);
    let (bounds, lists) = Bounds::make(gpu, segments, WHOLE, DType::I32)?;
    let rows = lists.line(0, 0)?;
    let ends = rows.part(2..segments.num_segments + 2)?;
    let transposed = product.is_by_jagged().then(|| left.transposed()).transpose()?;
    // SAFETY: the bounds ascend within the rows.
    let mut output =
        unsafe { transposed.as_deref().unwrap_or(&left).grouped_product(&right, &ends) }?;
    assert!(output.is_contiguous());
    if product.is_by_jagged() {
        return Ok(output);
    }
    let packets_per_row = output.stride_bytes(0) / MAX_ACCESS_BYTES;
    let args = ClearArgs {
        bounds,
        output: output.as_mut_ptr(),
        num_rows: segments.num_rows,
        packets_per_row,
    };
    // SAFETY: the output is new, and has these rows.
    unsafe { cuda::launch(gpu, serrate_clear_dropped_rows, &args) }?;
    Ok(output)
}

/// Whether a batch of matrices has dense columns, and not dense rows.
fn is_transposed(factor: &Tensor) -> bool {
    matches!(*factor.strides(), [_, 1, stride] if stride != 1 && factor.sizes()[2] > 1)
}

fn dense_lines(factor: &Tensor) -> Result<MaybeCopied<'_>> {
    let last = factor.rank() - 1;
    let has_dense_rows = factor.strides()[last] == 1 || factor.sizes()[last] == 1;
    factor.copy_unless(has_dense_rows || is_transposed(factor))
}

impl Lines {
    fn of(factor: &Tensor) -> Self {
        let (stride, batch_stride) = match factor.rank() {
            2 => (factor.stride_bytes(0), 0),
            _ => (
                factor.stride_bytes(1 + usize::from(is_transposed(factor))),
                factor.stride_bytes(0),
            ),
        };
        Self { data: factor.as_ptr(), stride, batch_stride }
    }
}

/// The bytes in a line of a factor.
fn line_bytes(factor: &Tensor) -> usize {
    factor.sizes()[factor.rank() - 1 - usize::from(is_transposed(factor))] * factor.dtype().size()
}

fn alignment_of(factor: &Tensor) -> usize {
    let Lines { data, stride, batch_stride } = Lines::of(factor);
    access_bytes([data.addr(), stride, batch_stride, line_bytes(factor)])
}

impl Bounds {
    /// The tensor has the two lists, and must live until the last launch that reads them.
    fn make(
        gpu: i32,
        segments: &Matmul,
        log2_chunk_rows: u32,
        dtype: DType,
    ) -> Result<(Self, Tensor)> {
        let count = segments.num_segments + 3;
        let mut lists = Tensor::empty(&[2, count], dtype, segments.offsets.device())?;
        let args = BoundsArgs {
            offsets: Indices::of(segments.offsets),
            num_rows: segments.num_rows,
            count,
            lists: MutableIndices::of(&mut lists),
            log2_chunk_rows,
        };
        // SAFETY: all tensors are on `gpu`, and `lists` has room for both.
        unsafe { cuda::launch(gpu, serrate_make_bounds, &args) }?;
        let both = Indices::of(&lists);
        let (rows, first_slots) = (both.every(1, count), both.skip(count));
        Ok((Self { rows, first_slots, max_length: segments.max_length, log2_chunk_rows }, lists))
    }
}
