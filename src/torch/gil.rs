//! Python's global lock, which PyTorch takes to free each tensor that Python owns.

/// Takes the GIL once, and drops `value`. A thread that Python does not know drops it without the
/// GIL, because the GIL's holder may be waiting for that thread.
pub fn drop_holding_the_gil<T>(value: T) {
    // SAFETY: it needs no GIL, and answers null before and after the interpreter's life.
    if !unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null() {
        pyo3::Python::try_attach(|_| drop(value));
    }
}
