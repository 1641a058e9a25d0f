//! What takes the place of `share` on systems that pass no descriptors.

use peer_dlpack::{DType, Device, Tensor};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

fn refusal<T>() -> PyResult<T> {
    Err(PyNotImplementedError::new_err(
        "sharing tensors between processes needs Linux; use threads, or send the bytes",
    ))
}

macro_rules! refused {
    ($($name:ident),*) => {$(
        /// Needs Linux.
        #[pyfunction]
        #[pyo3(signature = (*_arguments, **_keywords))]
        pub fn $name(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
            refusal()
        }
    )*};
}

refused!(share, is_shared, send, recv);

pub fn empty_shared(_: Python<'_>, _: &[usize], _: DType, _: Device) -> PyResult<Tensor> {
    refusal()
}
