//! `empty` and `pin`.

use peer_dlpack::Device;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::api::share::empty_shared;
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
/// With `shared`, other processes can map it.
#[pyfunction]
#[pyo3(signature = (shape, dtype, device, *, pinned = false, shared = false))]
pub fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    device: &Bound<'_, PyAny>,
    pinned: bool,
    shared: bool,
) -> PyResult<PyTensor> {
    let (py, mover) = (shape.py(), mover::get()?);
    release::collect(py);
    let (shape, dtype, device) = (read_shape(shape)?, read_dtype(dtype)?, resolve(device)?);
    if pinned && device != Device::Cpu {
        return Err(PyValueError::new_err(format!(
            "only host memory can be pinned; pass \"cpu\" and not {device}"
        )));
    } else if pinned {
        mover::context(py, current_gpu(py)?)?;
    }
    let allocate = || match (shared, pinned) {
        (true, _) => empty_shared(py, &shape, dtype, device),
        (false, true) => released(py, |_| mover.empty_pinned(&shape, dtype)),
        (false, false) => released(py, |_| mover.empty(&shape, dtype, device)),
    };
    let mut tensor = retry_without_cache(py, device, allocate)?;
    if shared && pinned {
        released(py, |_| mover.pin(&mut tensor))?;
    }
    Ok(PyTensor::new(tensor))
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
