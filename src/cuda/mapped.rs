//! Host memory that is pinned, and that every GPU can address.

use std::ffi::{c_long, c_void};
use std::mem::{self, ManuallyDrop};
use std::sync::{Mutex, PoisonError};
use std::{process, ptr};

use memmap2::{Advice, MmapMut};
use sysinfo::System;

use super::{Status, Stream, check_and_clear};
use crate::error::{Error, Result};
use crate::torch::{CudaGuard, Device, parallel};

const PORTABLE_AND_MAPPED: u32 = 1 | 2;
const RELAXED_CAPTURE_MODE: i32 = 2;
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
    safe fn cudaMalloc(memory: &mut usize, bytes: usize) -> Status;
    fn cudaFree(memory: usize) -> Status;
    fn cudaStreamIsCapturing(stream: Stream, capture_status: &mut i32) -> Status;
    safe fn cudaThreadExchangeStreamCaptureMode(mode: &mut i32) -> Status;
    safe fn cudaDeviceSynchronize() -> Status;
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
    pages: ManuallyDrop<PinnedPages>,
    process: u32,
}

impl MappedMemory {
    /// Returns the address that kernels use, and the memory's owner.
    pub fn new(bytes: usize, gpu: i32) -> Result<(*mut u8, Self)> {
        release_unused(None);
        let out_of_memory = || Error::out_of_memory(Device::Cpu, bytes);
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

        let _guards = (CudaGuard::new(gpu)?, SparingCaptures::new());
        // SAFETY: the pages stay until they are unregistered.
        let status =
            unsafe { cudaHostRegister(pages.as_mut_ptr().cast(), bytes, PORTABLE_AND_MAPPED) };
        check_and_clear(status, gpu).map_err(|error| match error.is_out_of_memory() {
            true => out_of_memory(),
            false => error,
        })?;
        let pages = ManuallyDrop::new(PinnedPages { mapping: pages, gpu });
        let memory = Self { pages, process: process::id() };
        let address = attributes(memory.pages.mapping.as_ptr(), gpu)?.device_address;
        Ok((ptr::with_exposed_provenance_mut(address), memory))
    }
}

impl Drop for MappedMemory {
    fn drop(&mut self) {
        // A forked child has neither the pages nor the CUDA context.
        if process::id() == self.process {
            // SAFETY: nothing uses the field again.
            release_unused(Some(unsafe { ManuallyDrop::take(&mut self.pages) }));
        }
    }
}

/// Dropping these unmaps them, which must wait until the driver has let go of them.
struct PinnedPages {
    mapping: MmapMut,
    gpu: i32,
}

/// Frees the pages that no tensor uses. Those that cannot be freed now wait for the next call.
fn release_unused(pages: Option<PinnedPages>) {
    static WAITING: Mutex<Vec<PinnedPages>> = Mutex::new(Vec::new());
    let waiting = || WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut unused = mem::take(&mut *waiting());
    unused.extend(pages);
    unused.retain_mut(|pages| !matches!(pages.unpin(), Ok(true)));
    waiting().append(&mut unused);
}

impl PinnedPages {
    /// Returns false inside a CUDA graph's capture, where the garbage collector may well call this.
    fn unpin(&mut self) -> Result<bool> {
        let (gpu, guard) = (self.gpu, CudaGuard::new(self.gpu)?);
        let mut capture_status = 0;
        // SAFETY: PyTorch never destroys a stream.
        let status = unsafe { cudaStreamIsCapturing(guard.current_stream()?, &mut capture_status) };
        check_and_clear(status, gpu)?;
        if capture_status != 0 {
            return Ok(false);
        }
        let _sparing = SparingCaptures::new();
        wait_for_kernels(gpu)?;
        // SAFETY: we have registered these pages, and nothing uses them again.
        let status = unsafe { cudaHostUnregister(self.mapping.as_mut_ptr().cast()) };
        check_and_clear(status, gpu).map(|()| true)
    }
}

/// Synchronising the GPU would end another thread's capture, of which we cannot know. Freeing some
/// of its memory waits for every stream too, and is allowed.
fn wait_for_kernels(gpu: i32) -> Result<()> {
    let mut byte = 0;
    let status = match check_and_clear(cudaMalloc(&mut byte, 1), gpu) {
        // SAFETY: we have just allocated it.
        Ok(()) => unsafe { cudaFree(byte) },
        Err(_) => cudaDeviceSynchronize(),
    };
    check_and_clear(status, gpu)
}

/// Until it is dropped, this thread may pin, allocate and free without ending any graph's capture.
struct SparingCaptures {
    previous_mode: i32,
}

impl SparingCaptures {
    fn new() -> Self {
        let mut mode = RELAXED_CAPTURE_MODE;
        cudaThreadExchangeStreamCaptureMode(&mut mode);
        Self { previous_mode: mode }
    }
}

impl Drop for SparingCaptures {
    fn drop(&mut self) {
        cudaThreadExchangeStreamCaptureMode(&mut self.previous_mode);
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
