//! `empty` and `pin`.

use peer_dlpack::Device;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::api::tensor::PyTensor;
use crate::args::device::{current_gpu, resolve};
use crate::args::layout::{read_dtype, read_shape};
use crate::dlpack::order::Order;
use crate::dlpack::producer::Producer;
use crate::dlpack::protocol::Need;
use crate::runtime::interpreter::released;
use crate::runtime::{mover, release};
use crate::torch::{guard_pinned, retry_without_cache};

/// A new row-major tensor, whose contents are unspecified. With `pinned`, `device` must be the host.
#[pyfunction]
#[pyo3(signature = (shape, dtype, device, *, pinned = false))]
pub fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    device: &Bound<'_, PyAny>,
    pinned: bool,
) -> PyResult<PyTensor> {
    let (py, mover) = (shape.py(), mover::get()?);
    release::collect(py);
    let (shape, dtype, device) = (read_shape(shape)?, read_dtype(dtype)?, resolve(device)?);
    let tensor = match (pinned, device) {
        (false, _) => retry_without_cache(py, device, || {
            released(py, |_| mover.empty(&shape, dtype, device))
        }),
        (true, Device::Cpu) => {
            mover::context(py, current_gpu(py)?)?;
            released(py, |_| mover.empty_pinned(&shape, dtype))
        }
        (true, _) => Err(PyValueError::new_err(format!(
            "only host memory can be pinned; pass \"cpu\" and not {device}"
        ))),
    };
    tensor.map(PyTensor::new)
}

/// The host memory of `x`, page-locked where it lies for as long as the result or an export lives.
#[pyfunction]
pub fn pin(x: Bound<'_, PyAny>) -> PyResult<PyTensor> {
    let (py, mover) = (x.py(), mover::get()?);
    release::collect(py);
    let producer = Producer::new(x.clone())?;
    let view = producer.view(&mut Order::empty()?, Need::Memory)?;
    let mut memory = view.get().memory();
    // Open the current GPU, so that the mover does not open the first for this.
    mover::context(py, current_gpu(py)?)?;
    released(py, |_| mover.pin(&mut memory))?;
    guard_pinned(&x)?;
    producer.consume();
    Ok(PyTensor::view(memory, view.get().is_immutable))
}
