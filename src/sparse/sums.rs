//! Sums each segment of a list of values.

use super::cuda;
use crate::common::check;
use crate::common::number::{BLOCK_LEN, Wide, blocks, with_wide};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Op, Tensor, op, parallel};

pub const SEGMENT_SUMS: Op = op!(
    "segment_sum_csr(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor",
    segment_sums,
);

/// The offsets count groups of `batch_size` values.
pub fn segment_sums(batch_size: i64, offsets: &Tensor, values: &Tensor) -> Result<Tensor> {
    let (dtype, device) = (values.dtype(), values.device());
    let batch_size = check::size("batch_size", batch_size)?;
    check::indices("csr_seg", offsets, device)?;
    check::dtype("values", values, DType::NUMBERS)?;
    ensure!(!offsets.is_empty(), "The csr_seg tensor should not be empty");
    let mut sums = Tensor::empty(&[offsets.numel() - 1], dtype, device)?;
    match device {
        _ if sums.is_empty() => {}
        Device::Cpu => {
            let offsets = offsets.indices()?;
            check_offsets(&offsets, batch_size, values.numel())?;
            with_wide!(dtype, add_up(&offsets, batch_size, &*values.contiguous()?, &mut sums));
        }
        Device::Cuda(gpu) => cuda::segment_sums(gpu, offsets, batch_size, values, &mut sums)?,
    }
    Ok(sums)
}

fn check_offsets(offsets: &[i64], batch_size: usize, num_values: usize) -> Result<()> {
    check::ascending("csr_seg", offsets)?;
    let last = offsets[offsets.len() - 1];
    ensure!(
        (last as usize).saturating_mul(batch_size) <= num_values,
        "csr_seg must end within the {num_values} values, got {last} batches of {batch_size}"
    );
    Ok(())
}

fn add_up<W: Wide>(offsets: &[i64], batch_size: usize, values: &Tensor, sums: &mut Tensor) {
    let (dtype, bytes) = (values.dtype(), values.bytes());
    let (size, typed) = (dtype.size(), (dtype == W::DTYPE).then(|| values.elements::<W>()));
    let task_len = parallel::task_len(sums.numel(), bytes.len() / sums.numel());
    let tasks = sums.bytes_mut().chunks_mut(task_len * size).enumerate();
    parallel::for_each(tasks, |(task, sums)| {
        let [mut totals, mut buffer] = [[W::zeroed(); BLOCK_LEN]; 2];
        for (segments, sums) in blocks(sums, dtype) {
            let totals = &mut totals[..segments.len()];
            let bounds = offsets[task * task_len + segments.start..].windows(2);
            for (total, bounds) in totals.iter_mut().zip(bounds) {
                let [start, end] = [0, 1].map(|side| bounds[side] as usize * batch_size);
                *total = match typed {
                    Some(values) if end - start <= BLOCK_LEN => sum(&values[start..end]),
                    // Summing block by block also loses fewer bits than one long chain of
                    // additions.
                    _ => (bytes[start * size..end * size].chunks(BLOCK_LEN * size))
                        .map(|block| sum(W::widened(dtype, block, &mut buffer)))
                        .fold(W::zeroed(), W::plus),
                };
            }
            W::narrow(totals, dtype, sums);
        }
    });
}

fn sum<W: Wide>(terms: &[W]) -> W {
    terms.iter().copied().fold(W::zeroed(), W::plus)
}
