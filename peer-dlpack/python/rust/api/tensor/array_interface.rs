//! The protocols behind `numpy.asarray` and `cupy.asarray`.

use std::sync::atomic::Ordering::Relaxed;

use peer_dlpack::{Device, Tensor};
use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::PyTensor;
use super::export::aborts_pytorch;
use crate::torch::Torch;

pub fn on_host<'py>(py: Python<'py>, tensor: &PyTensor) -> PyResult<Bound<'py, PyDict>> {
    let kind = host_type(&tensor.inner).map_err(PyAttributeError::new_err)?;
    let is_read_only = tensor.inner.is_read_only() || tensor.is_immutable;
    tensor.was_exported.store(true, Relaxed);
    describe(py, tensor, &kind, is_read_only)
}

pub fn on_gpu<'py>(py: Python<'py>, tensor: &PyTensor) -> PyResult<Bound<'py, PyDict>> {
    let is_read_only = tensor.inner.is_read_only();
    // `torch.as_tensor` prefers this interface, and takes through DLPack what it refuses here.
    let fails_pytorch =
        aborts_pytorch(py, &tensor.inner) || is_read_only && Torch::if_imported(py).is_some();
    if tensor.inner.device() == Device::Cpu || fails_pytorch {
        return Err(PyAttributeError::new_err(
            "the tensor is on the host, is read-only or has a negative stride; use `from_dlpack`",
        ));
    }
    let kind = type_string(&tensor.inner).map_err(PyAttributeError::new_err)?;
    let interface = describe(py, tensor, &kind, is_read_only)?;
    // The consumer keeps the tensor alive, and is otherwise like one that took an export.
    drop(tensor.export(py, Some(0))?);
    tensor.on_default_stream.store(true, Relaxed);
    interface.set_item("stream", py.None())?;
    Ok(interface)
}

/// NumPy comes here if there is no interface, and would otherwise make an array of one object.
pub fn to_numpy<'py>(
    tensor: &Bound<'py, PyTensor>,
    dtype: Option<Bound<'py, PyAny>>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    host_type(&tensor.get().inner).map_err(PyTypeError::new_err)?;
    let keywords = PyDict::new(tensor.py());
    if let Some(copy) = copy {
        keywords.set_item("copy", copy)?;
    }
    let numpy = tensor.py().import("numpy")?;
    numpy.call_method("asarray", (tensor, dtype), Some(&keywords))
}

/// Not every consumer heeds the interface's `stream`, so this waits on the host.
fn describe<'py>(
    py: Python<'py>,
    tensor: &PyTensor,
    kind: &str,
    is_read_only: bool,
) -> PyResult<Bound<'py, PyDict>> {
    tensor.wait_for_all(py)?;
    let (inner, interface) = (&tensor.inner, PyDict::new(py));
    let item_size = isize::from(inner.dtype().bits() / 8);
    let strides = inner
        .strides()
        .iter()
        .map(|stride| stride.saturating_mul(item_size));
    interface.set_item("version", 3)?;
    interface.set_item("typestr", kind)?;
    interface.set_item("shape", PyTuple::new(py, inner.shape())?)?;
    // CuPy takes strides as a sign that there are bytes.
    let strides = (!inner.is_empty()).then(|| PyTuple::new(py, strides));
    interface.set_item("strides", strides.transpose()?)?;
    interface.set_item("data", (inner.address(), is_read_only))?;
    Ok(interface)
}

fn host_type(tensor: &Tensor) -> Result<String, String> {
    let kind = type_string(tensor)?;
    match tensor.device() {
        Device::Cpu => Ok(kind),
        device => Err(format!(
            "the tensor is on {device}; move it with peer_dlpack.to(x, \"cpu\") first, or use \
             a GPU library's `from_dlpack`"
        )),
    }
}

fn type_string(tensor: &Tensor) -> Result<String, String> {
    let dtype = tensor.dtype();
    let kind = match (dtype.code(), dtype.bits(), dtype.lanes()) {
        (0, 8 | 16 | 32 | 64, 1) => 'i',
        (1, 8 | 16 | 32 | 64, 1) => 'u',
        (2, 16 | 32 | 64, 1) => 'f',
        (5, 64 | 128, 1) => 'c',
        (6, 8, 1) => 'b',
        _ => {
            return Err(format!(
                "the array interface has no {dtype}; use the library's `from_dlpack`"
            ));
        }
    };
    let order = if dtype.bits() == 8 { '|' } else { '<' };
    Ok(format!("{order}{kind}{}", dtype.bits() / 8))
}
