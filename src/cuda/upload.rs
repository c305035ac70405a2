//! Copies small tables to a GPU with `csrc/common/upload.cu`.

use std::iter;

use bytemuck::{cast_slice, cast_slice_mut};

use super::launch;
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Element, Tensor};

const WORD_BYTES: usize = size_of::<i64>();

super::declarations!("common/upload.cu");

/// Makes a tensor of a small table. It never waits for a GPU, and a CUDA graph can capture it.
pub fn upload<T: Element>(elements: &[T], device: Device) -> Result<Tensor> {
    upload_all([(elements, &[elements.len()])], device).map(|[tensor]| tensor)
}

/// Uploads up to three tables in one launch. Each comes with the sizes of its tensor.
pub fn upload_all<T: Element, const N: usize>(
    tables: [(&[T], &[usize]); N],
    device: Device,
) -> Result<[Tensor; N]> {
    let padded =
        tables.map(|(elements, _)| elements.len().next_multiple_of(WORD_BYTES / size_of::<T>()));
    let num_words = padded.iter().sum::<usize>() * size_of::<T>() / WORD_BYTES;
    let mut words = list::of(iter::repeat_n(0_i64, num_words))?;
    let (mut tensors, mut start) = (Vec::with_capacity(N), 0);
    for ((elements, _), len) in iter::zip(tables, padded) {
        let table = &mut cast_slice_mut::<_, T>(&mut words)[start..][..len];
        table[..elements.len()].copy_from_slice(elements);
        let mut tensor = Tensor::empty(&[len], T::DTYPE, device)?;
        if device == Device::Cpu {
            tensor.bytes_mut().copy_from_slice(cast_slice(table));
        }
        tensors.push(tensor);
        start += len;
    }
    if let Device::Cuda(gpu) = device {
        copy_words(gpu, &words, &mut tensors)?;
    }
    let shaped = iter::zip(tensors, tables).map(|(tensor, (_, sizes))| tensor.into_front(sizes));
    Ok(shaped.collect::<Result<Vec<_>>>()?.try_into().ok().expect("there are N"))
}

/// Uploads structs that `csrc/` declares, as a tensor of bytes that only a kernel reads.
pub fn upload_structs<T: Copy>(items: &[T], gpu: i32) -> Result<Tensor> {
    let mut tensor = Tensor::empty(&[size_of_val(items)], DType::U8, Device::Cuda(gpu))?;
    copy_words(gpu, items, std::slice::from_mut(&mut tensor))?;
    Ok(tensor)
}

/// Fills the targets one after the other. Each has a whole number of words.
fn copy_words<T>(gpu: i32, items: &[T], targets: &mut [Tensor]) -> Result<()> {
    const { assert!(align_of::<T>() >= align_of::<i64>()) };
    let mut args = UploadArgs {
        source: items.as_ptr().cast(),
        size: size_of_val(items) / WORD_BYTES,
        targets: UploadTargets::default(),
    };
    for (table, target) in targets.iter_mut().enumerate() {
        args.targets.tables[table] = target.as_mut_ptr();
        args.targets.sizes[table] = target.numel() * target.dtype().size() / WORD_BYTES;
    }
    assert_eq!(args.size, args.targets.sizes.iter().sum::<usize>());
    // SAFETY: both sides have `size` words, and the launcher has read the source when it returns.
    unsafe { launch(gpu, serrate_upload, &args) }
}
