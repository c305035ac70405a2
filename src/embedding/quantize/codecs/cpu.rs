//! Converts a row at a time, and a long one in blocks on the stack.

use multiversion::multiversion;

use super::arithmetic::{Codec, Hfp8, Integers, Mx4, ScaledFp8};
use super::{CodecKind, Rows};
use crate::common::number::{BLOCK_LEN, Wide, blocks};
use crate::embedding::quantize::cpu::extremes;
use crate::embedding::tables::unpack;
use crate::torch::{DType, Tensor, parallel};

/// Calls `$function::<BITS>(codec, ...)` with the codec of these settings.
macro_rules! with_codec {
    ($settings:expr, $function:ident($($argument:expr),*)) => {
        match $settings.kind {
            CodecKind::Int8 => $function::<8>(Integers, $($argument),*),
            CodecKind::Int4 => $function::<4>(Integers, $($argument),*),
            CodecKind::Int2 => $function::<2>(Integers, $($argument),*),
            CodecKind::Hfp8 => $function::<8>(Hfp8($settings), $($argument),*),
            CodecKind::ScaledFp8 => $function::<8>(ScaledFp8($settings), $($argument),*),
            CodecKind::Mx4 => $function::<4>(Mx4($settings), $($argument),*),
        }
    };
}

pub fn encode(rows: &Rows, floats: &Tensor, bytes: &mut Tensor) {
    let (rows, dtype) = (&rows.cut_if_flat(), floats.dtype());
    let sizes = (rows.dim * dtype.size(), rows.row_bytes());
    for_each_task(floats.bytes(), bytes.bytes_mut(), sizes, |floats, bytes| {
        with_codec!(rows.codec, encode_rows(rows, dtype, floats, bytes))
    });
}

pub fn decode(rows: &Rows, bytes: &Tensor, floats: &mut Tensor) {
    let (rows, dtype) = (&rows.cut_if_flat(), floats.dtype());
    let sizes = (rows.row_bytes(), rows.dim * dtype.size());
    for_each_task(bytes.bytes(), floats.bytes_mut(), sizes, |bytes, floats| {
        with_codec!(rows.codec, decode_rows(rows, bytes, dtype, floats))
    });
}

impl Rows {
    /// Without a trailer, any piece of a row is a row, so threads can share it. The last is shorter.
    fn cut_if_flat(&self) -> Self {
        if self.trailer_size == 0 { Self::new(self.codec, BLOCK_LEN) } else { *self }
    }
}

/// Gives `convert` the same rows of both, which have these sizes.
fn for_each_task(
    source: &[u8],
    target: &mut [u8],
    (source_size, target_size): (usize, usize),
    convert: impl Fn(&[u8], &mut [u8]) + Sync,
) {
    let len = parallel::task_len(target.len().div_ceil(target_size), source_size + target_size);
    let tasks = source.chunks(len * source_size).zip(target.chunks_mut(len * target_size));
    parallel::for_each(tasks, |(source, target)| convert(source, target));
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn encode_rows<const BITS: usize>(
    codec: impl Codec<BITS>,
    rows: &Rows,
    dtype: DType,
    floats: &[u8],
    bytes: &mut [u8],
) {
    let (mut buffer, mut unpacked) = ([0.0; BLOCK_LEN], [0; BLOCK_LEN]);
    for (floats, bytes) in
        floats.chunks(rows.dim * dtype.size()).zip(bytes.chunks_mut(rows.row_bytes()))
    {
        let (mut low, mut high) = (f32::INFINITY, f32::NEG_INFINITY);
        for block in floats.chunks(BLOCK_LEN * dtype.size()).filter(|_| rows.trailer_size > 0) {
            let (least, most) = extremes(f32::widened(dtype, block, &mut buffer));
            (low, high) = (low.min(least), high.max(most));
        }
        let (codes, trailer) = bytes.split_at_mut(bytes.len() - rows.trailer_size);
        let encode = codec.encoder(if low > high { (0.0, 0.0) } else { (low, high) }, trailer);
        let (codes, padding) = codes.split_at_mut(floats.len() / dtype.size() * BITS / 8);
        padding.iter_mut().for_each(|byte| *byte = 0);

        for (block, codes) in
            floats.chunks(BLOCK_LEN * dtype.size()).zip(codes.chunks_mut(BLOCK_LEN * BITS / 8))
        {
            let values = f32::widened(dtype, block, &mut buffer);
            let target = if BITS == 8 { &mut *codes } else { &mut unpacked };
            target.iter_mut().zip(values).for_each(|(code, &value)| *code = encode(value));
            if BITS < 8 {
                for (byte, parts) in codes.iter_mut().zip(unpacked.chunks_exact(8 / BITS)) {
                    *byte = (0..8 / BITS).fold(0, |byte, i| byte | parts[i] << (i * BITS));
                }
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn decode_rows<const BITS: usize>(
    codec: impl Codec<BITS>,
    rows: &Rows,
    bytes: &[u8],
    dtype: DType,
    floats: &mut [u8],
) {
    let mut buffer = [0.0; BLOCK_LEN];
    for (bytes, floats) in
        bytes.chunks(rows.row_bytes()).zip(floats.chunks_mut(rows.dim * dtype.size()))
    {
        let (codes, trailer) = match rows.has_trailer_first {
            true => (&bytes[rows.trailer_size..], &bytes[..rows.trailer_size]),
            false => bytes.split_at(bytes.len() - rows.trailer_size),
        };
        let decode = codec.decoder(trailer);
        if dtype == DType::F32 {
            unpack::<BITS>(codes, 0, bytemuck::cast_slice_mut(floats), decode);
            continue;
        }
        for (columns, block) in blocks(floats, dtype) {
            let values = &mut buffer[..columns.len()];
            unpack::<BITS>(codes, columns.start, values, &decode);
            f32::narrow(values, dtype, block);
        }
    }
}
