//! `serrate._native`, through which Python hands our kernels to PyTorch's dispatcher.

#[pyo3::pymodule]
mod _native {
    use std::collections::HashMap;

    use pyo3::exceptions::{PyImportError, PyKeyError, PyRuntimeError};
    use pyo3::prelude::*;

    use crate::{driver, ops, server, torch};

    #[pymodule_export]
    use crate::embedding::api::python::embedding;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const CUDA_VERSION: &str = driver::TOOLKIT_VERSION;
    #[pymodule_export]
    const CUDA_ARCHITECTURES: &str = driver::ARCHITECTURES;

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        torch::gil::note_import();
        server::hand_over().map_err(PyImportError::new_err)
    }

    /// The schema of every Rust op, by name.
    #[pyfunction]
    fn schemas() -> HashMap<&'static str, String> {
        ops().map(|op| (op.schema.name(), op.definition())).collect()
    }

    /// Makes the Rust op `name` the CPU and CUDA kernel of `namespace::name`, which the caller has
    /// defined with the types of that op's schema.
    #[pyfunction]
    #[allow(unsafe_code)]
    fn implement(namespace: &str, name: &str) -> PyResult<()> {
        let op = ops().find(|op| op.schema.name() == name);
        let op = op.ok_or_else(|| PyKeyError::new_err(name.to_owned()))?;
        if namespace == server::NAMESPACE {
            return Ok(()); // They have had their kernels since the library was loaded.
        }
        // SAFETY: Python's registry defines the op from our schema, or has compared the two.
        unsafe { op.implement(namespace) }.map_err(|e| PyRuntimeError::new_err(e.to_string()))
    }
}
