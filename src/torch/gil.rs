//! Python's global lock, which PyTorch takes to free each tensor that Python owns.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Until Python has imported the library, the process may have no Python at all.
static IS_IMPORTED: AtomicBool = AtomicBool::new(false);

pub fn note_import() {
    IS_IMPORTED.store(true, Relaxed);
}

/// Takes the GIL once, and drops `value`. A thread that Python does not know drops it without the
/// GIL, because the GIL's holder may be waiting for that thread.
pub fn drop_holding_the_gil<T>(value: T) {
    // SAFETY: it needs no GIL, and answers null before and after the interpreter's life.
    if IS_IMPORTED.load(Relaxed) && !unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null()
    {
        pyo3::Python::try_attach(|_| drop(value));
    }
}
