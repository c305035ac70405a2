//! Host memory that is pinned, and that every GPU can address.

use std::mem::{self, ManuallyDrop};
use std::sync::{Mutex, PoisonError};
use std::{process, ptr};

use cudarc::driver::sys::{
    self, CUmemorytype, CUpointer_attribute, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus,
};
use memmap2::{Advice, MmapMut};
use sysinfo::System;

use crate::driver::{Context, check};
use crate::error::{Error, Result};
use crate::torch::{CudaGuard, parallel};

const PAGE_BYTES: usize = 4096;

/// The memory that the machine and the container can still give without swapping, if they say.
fn available_bytes() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let of_machine = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    let of_container =
        system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    Some(of_machine.min(of_container.unwrap_or(u64::MAX)))
}

/// Owns some mapped memory, and frees it once no kernel can be using it.
pub struct MappedMemory {
    pages: ManuallyDrop<PinnedPages>,
    process: u32,
}

impl MappedMemory {
    /// Returns the address that kernels use, and the memory's owner.
    pub fn new(bytes: usize, gpu: i32) -> Result<(*mut u8, Self)> {
        release_unused(None);
        let out_of_memory = || Error::out_of_memory(None, bytes);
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

        let (_context, _relaxed) = (Context::enter(gpu)?, RelaxedCapture::new());
        let start = pages.as_mut_ptr().cast();
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the pages stay until they are unregistered.
        match unsafe { sys::cuMemHostRegister_v2(start, bytes, flags) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(out_of_memory()),
            result => check(result, gpu)?,
        }
        let pages = ManuallyDrop::new(PinnedPages { mapping: pages, gpu });
        let (memory, mut address) = (Self { pages, process: process::id() }, 0);
        // SAFETY: the pages are registered, and the driver writes one address.
        check(unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0) }, gpu)?;
        Ok((ptr::with_exposed_provenance_mut(address as usize), memory))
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

/// Dropping these unmaps them, which must wait until the driver has unregistered them.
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
        let gpu = self.gpu;
        let stream = CudaGuard::new(gpu)?.current_stream()?;
        let _context = Context::enter(gpu)?;
        let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: PyTorch never destroys a stream.
        check(unsafe { sys::cuStreamIsCapturing(stream.cast(), &mut capture) }, gpu)?;
        if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Ok(false);
        }
        let _relaxed = RelaxedCapture::new();
        check(wait_for_kernels(), gpu)?;
        // SAFETY: we have registered these pages, and nothing uses them again.
        check(unsafe { sys::cuMemHostUnregister(self.mapping.as_mut_ptr().cast()) }, gpu)?;
        Ok(true)
    }
}

/// Waits for every stream of the current context, by freeing some of its memory. Synchronising the
/// GPU would end another thread's capture, of which we cannot know, so that is the last resort.
fn wait_for_kernels() -> CUresult {
    let mut byte = 0;
    // SAFETY: we free only what we have just allocated.
    unsafe {
        match sys::cuMemAlloc_v2(&mut byte, 1) {
            CUresult::CUDA_SUCCESS => sys::cuMemFree_v2(byte),
            _ => sys::cuCtxSynchronize(),
        }
    }
}

/// Until it is dropped, this thread may pin, allocate and free without ending any graph's capture.
struct RelaxedCapture {
    other_mode: CUstreamCaptureMode,
}

impl RelaxedCapture {
    fn new() -> Self {
        let mut this = Self { other_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED };
        this.swap_modes();
        this
    }

    fn swap_modes(&mut self) {
        // SAFETY: the driver reads and writes one mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.other_mode) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.swap_modes();
    }
}

/// Whether the CPU finds the same memory at a GPU's address, as it does if that is mapped or
/// managed.
pub fn is_shared_with_host(address: *const u8, gpu: i32) -> Result<bool> {
    let _context = Context::enter(gpu)?;
    let (mut kind, mut is_managed, mut host_address) = (0_u32, 0_u32, 0_usize);
    let mut names = [
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER,
    ];
    let mut values =
        [(&raw mut kind).cast(), (&raw mut is_managed).cast(), (&raw mut host_address).cast()];
    let (names, values) = (names.as_mut_ptr(), values.as_mut_ptr());
    // SAFETY: each of the three values has room for its attribute.
    check(unsafe { sys::cuPointerGetAttributes(3, names, values, address as u64) }, gpu)?;
    let is_on_host = kind == CUmemorytype::CU_MEMORYTYPE_HOST as u32 || is_managed != 0;
    Ok(is_on_host && host_address == address.addr())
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
