//! Host memory that is pinned, and that every GPU can address.

use std::ffi::{c_long, c_void};
use std::mem::ManuallyDrop;
use std::{process, ptr};

use memmap2::{Advice, MmapMut};
use sysinfo::System;

use super::{Status, check};
use crate::error::{Error, Result};
use crate::torch::{CudaGuard, Device, parallel};

const PORTABLE_AND_MAPPED: u32 = 1 | 2;
const PAGE_BYTES: usize = 4096;

/// `cudaPointerAttributes`, with the room that CUDA 13 has added.
#[repr(C)]
#[derive(Default)]
struct PointerAttributes {
    kind: i32,
    gpu: i32,
    device_address: usize,
    host_address: usize,
    reserved: [c_long; 8],
}

unsafe extern "C" {
    fn cudaHostRegister(memory: *mut c_void, bytes: usize, flags: u32) -> Status;
    fn cudaHostUnregister(memory: *mut c_void) -> Status;
    safe fn cudaPointerGetAttributes(result: &mut PointerAttributes, address: *const u8) -> Status;
    safe fn cudaDeviceSynchronize() -> Status;
    safe fn cudaGetLastError() -> Status;
}

/// A failure would otherwise stay on record, and pass for that of the next launch.
fn check_and_clear(status: Status, gpu: i32) -> Result<()> {
    check(status, gpu).inspect_err(|_| _ = cudaGetLastError())
}

/// What the machine and the container can still give without swapping, if they say.
fn available_bytes() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let of_machine = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    let of_container =
        system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    Some(of_machine.min(of_container.unwrap_or(u64::MAX)))
}

pub struct MappedMemory {
    pages: ManuallyDrop<MmapMut>,
    gpu: i32,
    process: u32,
}

impl MappedMemory {
    /// Returns the address that kernels use, and the memory's owner.
    pub fn new(bytes: usize, gpu: i32) -> Result<(*mut u8, Self)> {
        let out_of_memory = || Error::OutOfMemory { device: Device::Cpu, bytes };
        // Linux would promise the pages, and then kill the process that touches them.
        if available_bytes().is_some_and(|available| bytes as u64 > available) {
            return Err(out_of_memory());
        }
        let mut pages = MmapMut::map_anon(bytes).map_err(|_| out_of_memory())?;
        // Both are only advice. Without the first, each data loader's fork would copy the tables.
        _ = pages.advise(Advice::DontFork);
        _ = pages.advise(Advice::HugePage);
        // The driver would fault the pages in on one thread, under a lock that stops all others.
        let task_bytes = parallel::task_len(bytes.div_ceil(PAGE_BYTES), PAGE_BYTES) * PAGE_BYTES;
        parallel::for_each(pages.chunks_mut(task_bytes), |chunk| {
            chunk.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
        });

        let _guard = CudaGuard::new(gpu)?;
        // SAFETY: the pages stay until they are unregistered.
        let status =
            unsafe { cudaHostRegister(pages.as_mut_ptr().cast(), bytes, PORTABLE_AND_MAPPED) };
        check_and_clear(status, gpu).map_err(|error| match error.is_out_of_memory() {
            true => out_of_memory(),
            false => error,
        })?;
        let memory = Self { pages: ManuallyDrop::new(pages), gpu, process: process::id() };
        let address = attributes(memory.pages.as_ptr(), gpu)?.device_address;
        Ok((ptr::with_exposed_provenance_mut(address), memory))
    }
}

impl Drop for MappedMemory {
    fn drop(&mut self) {
        // A forked child has neither the pages nor the CUDA context.
        if process::id() != self.process {
            return;
        }
        // Kernels that use the memory may still be queued. After a failure, none will run.
        let _guard = CudaGuard::new(self.gpu);
        _ = check_and_clear(cudaDeviceSynchronize(), self.gpu);
        // SAFETY: we have registered these pages, and nothing uses them again.
        unsafe {
            _ = check_and_clear(cudaHostUnregister(self.pages.as_mut_ptr().cast()), self.gpu);
            ManuallyDrop::drop(&mut self.pages);
        }
    }
}

fn attributes(address: *const u8, gpu: i32) -> Result<PointerAttributes> {
    let mut attributes = PointerAttributes::default();
    check_and_clear(cudaPointerGetAttributes(&mut attributes, address), gpu)?;
    Ok(attributes)
}

/// Whether the CPU finds the same memory at a GPU's address, as it does if that is mapped or managed.
pub fn is_shared_with_host(address: *const u8, gpu: i32) -> Result<bool> {
    let _guard = CudaGuard::new(gpu)?;
    Ok(attributes(address, gpu)?.host_address == address.addr())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Linux itself grants a mapping of all its memory.
    #[test]
    fn memory_that_is_in_use_is_refused_before_it_is_touched() {
        let mut system = System::new();
        system.refresh_memory();
        assert!((1 << 20..system.total_memory()).contains(&available_bytes().expect("Linux says")));
        let refusal = MappedMemory::new(system.total_memory() as usize, 0).err();
        assert!(refusal.is_some_and(|error| error.is_out_of_memory()));
    }
}
