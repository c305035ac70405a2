//! Allocates tensors that a GPU can use, but whose memory is the host's, for very large tables.

use crate::common::check;
use crate::cuda::{self, MappedMemory};
use crate::error::Result;
use crate::torch::{Device, Op, Tensor, op};

/// Managed memory is not offered: mapped memory serves the same lookups, and never migrates.
pub const OPS: &[Op] = &[
    op!("new_host_mapped_tensor(Tensor self, int[] sizes) -> Tensor", new_mapped),
    op!("new_managed_tensor(Tensor self, int[] sizes) -> Tensor", new_mapped),
    op!("new_vanilla_managed_tensor(Tensor self, int[] sizes) -> Tensor", new_mapped),
    op!("new_unified_tensor(Tensor self, int[] sizes, bool is_host_mapped) -> Tensor", new_unified),
    op!("_is_uvm_tensor(Tensor t) -> bool", is_in_host_memory),
];

pub fn new_mapped(like: &Tensor, sizes: &[i64]) -> Result<Tensor> {
    let (sizes, dtype, device) = (check::shape("sizes", sizes)?, like.dtype(), like.device());
    match device {
        Device::Cpu => Tensor::empty(&sizes, dtype, device),
        // SAFETY: the memory is new, and is mapped into every GPU until its owner is dropped.
        Device::Cuda(gpu) => unsafe {
            Tensor::empty_in(&sizes, dtype, device, |bytes| MappedMemory::new(bytes, gpu))
        },
    }
}

/// FBGEMM's modules count on getting nothing from this one on the CPU.
fn new_unified(like: &Tensor, sizes: &[i64], _is_host_mapped: bool) -> Result<Tensor> {
    new_mapped(like, if like.device() == Device::Cpu { &[0] } else { sizes })
}

fn is_in_host_memory(tensor: &Tensor) -> Result<bool> {
    match tensor.device() {
        Device::Cuda(gpu) if !tensor.is_empty() => cuda::is_shared_with_host(tensor.as_ptr(), gpu),
        _ => Ok(false),
    }
}
