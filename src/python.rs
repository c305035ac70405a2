//! `serrate._native`, through which Python hands our kernels to PyTorch's dispatcher.

#[pyo3::pymodule]
mod _native {
    use std::collections::HashMap;

    use pyo3::exceptions::{PyImportError, PyKeyError, PyRuntimeError};
    use pyo3::prelude::*;

    use crate::{driver, ops, torch};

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
        torch::load().map_err(|error| PyImportError::new_err(error.to_string()))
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
        // SAFETY: Python's registry defines the op from our schema, or has compared the two.
        unsafe { op.implement(namespace) }.map_err(|e| PyRuntimeError::new_err(e.to_string()))
    }
}
