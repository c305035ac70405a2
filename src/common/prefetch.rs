//! Asks the CPU for memory that a kernel will soon need.

const CACHE_LINE_BYTES: usize = 64;

#[inline(always)]
pub fn prefetch<W>(values: &[W]) {
    for line in values.chunks(CACHE_LINE_BYTES / size_of::<W>()) {
        prefetch_line(line.as_ptr().cast());
    }
}

/// Prefetches at most `max_len` bytes, since the CPU foresees the rest of a long run by itself.
#[inline(always)]
pub fn prefetch_front(bytes: *const [u8], max_len: usize) {
    for byte in (0..bytes.len().min(max_len)).step_by(CACHE_LINE_BYTES) {
        prefetch_line(bytes.cast::<u8>().wrapping_add(byte));
    }
}

/// Prefetches one cache line. The address need not be valid.
#[inline(always)]
pub fn prefetch_line(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses nothing, and every x86-64 has the instruction.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}
