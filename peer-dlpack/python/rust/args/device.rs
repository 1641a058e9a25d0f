//! Devices, as people and frameworks write them.

use peer_dlpack::Device;
use peer_dlpack::ffi::DLDevice;
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::runtime::error::{OrRaise, type_name};
use crate::runtime::mover;
use crate::runtime::signals::{text_of, tolerate};
use crate::torch::Torch;

/// The device's plain name: "cpu", "cuda:1", or "cuda" for whichever GPU is current.
#[pyfunction]
pub fn parse_device(device: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(read(device)?.map_or_else(|| "cuda".into(), |device| device.to_string()))
}

pub fn gpu_of(device: Device) -> Option<usize> {
    match device {
        Device::Cuda(gpu) => Some(gpu),
        _ => None,
    }
}

/// The device of a pair that came through the DLPack protocol.
pub fn from_protocol(pair: (i32, i32)) -> PyResult<Device> {
    from_pair(pair).map_err(|error| PyBufferError::new_err(error.to_string()))
}

fn from_pair((device_type, device_id): (i32, i32)) -> peer_dlpack::Result<Device> {
    Device::from_dlpack(DLDevice {
        device_type,
        device_id,
    })
}

/// None for a bare "cuda".
pub fn read(object: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let py = object.py();
    if let Ok(text) = object.cast::<PyString>() {
        return from_text(py, text.to_str()?);
    }
    if !object.is_instance_of::<PyBool>() && object.hasattr(intern!(py, "__index__"))? {
        let ordinal = object.call_method0(intern!(py, "__index__"))?;
        return from_text(py, &text_of(&ordinal)?);
    }
    if let Some(pair) = tolerate(py, object.extract())? {
        let device = from_pair(pair).map_err(|error| PyValueError::new_err(error.to_string()))?;
        return Ok(Some(device));
    }
    // A device of PyTorch, or a UUID of it or of the standard library.
    if object.hasattr(intern!(py, "type"))? && object.hasattr(intern!(py, "index"))?
        || object.hasattr(intern!(py, "bytes"))?
    {
        return from_text(py, &text_of(object)?);
    }
    // JAX.
    if let Some(platform) = object.getattr_opt(intern!(py, "platform"))? {
        return match text_of(&platform)?.as_str() {
            "gpu" | "cuda" => read(&object.getattr("local_hardware_id")?),
            other => from_text(py, other),
        };
    }
    // CuPy's and Numba's attribute, then cuda.core's, then that of `torch.cuda.device`.
    for name in [
        intern!(py, "id"),
        intern!(py, "device_id"),
        intern!(py, "idx"),
    ] {
        if let Some(ordinal) = object.getattr_opt(name)? {
            return from_text(py, &text_of(&ordinal)?);
        }
    }
    Err(PyTypeError::new_err(format!(
        "a device is a name such as \"cuda:1\", an ordinal, a UUID, a DLPack pair or a framework's \
         device, not {}",
        type_name(object)
    )))
}

fn from_text(py: Python<'_>, text: &str) -> PyResult<Option<Device>> {
    if text.trim().eq_ignore_ascii_case("cuda") {
        return Ok(None);
    }
    let parsed = text.parse::<Device>();
    match parsed.is_err().then(|| uuid_digits(text)).flatten() {
        Some(digits) => from_uuid(py, text, &digits).map(Some),
        None => parsed.or_raise().map(Some),
    }
}

/// The hexadecimal digits of a whole UUID, or of its start after "GPU-" or "MIG-", as
/// `CUDA_VISIBLE_DEVICES` takes it.
fn uuid_digits(text: &str) -> Option<String> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.strip_prefix("cuda:").unwrap_or(&text);
    let start = text.strip_prefix("gpu-").or(text.strip_prefix("mig-"));
    let digits = start.unwrap_or(text).replace('-', "");
    // Fewer digits would read "gpu-1" as some GPU whose UUID starts so.
    let lengths = if start.is_some() { 8..=32 } else { 32..=32 };
    let is_uuid =
        lengths.contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_hexdigit());
    is_uuid.then_some(digits)
}

fn from_uuid(py: Python<'_>, text: &str, digits: &str) -> PyResult<Device> {
    let uuids = mover::cuda(py)?
        .devices()
        .map(|device| Ok(device.uuid()?.to_string()));
    let uuids = uuids.collect::<cuda_safe::Result<Vec<_>>>().or_raise()?;
    let matches = |gpu: &usize| uuid_digits(&uuids[*gpu]).is_some_and(|it| it.starts_with(digits));
    match (0..uuids.len()).filter(matches).collect::<Vec<_>>()[..] {
        [gpu] => Ok(Device::Cuda(gpu)),
        _ => Err(PyValueError::new_err(format!(
            "{text:?} is not the UUID of exactly one GPU; this process sees {uuids:?}, so check \
             CUDA_VISIBLE_DEVICES"
        ))),
    }
}

/// The device that `object` names. A bare "cuda" is the thread's current GPU.
pub fn resolve(object: &Bound<'_, PyAny>) -> PyResult<Device> {
    match read(object)? {
        Some(device) => Ok(device),
        None => current_gpu(object.py()).map(Device::Cuda),
    }
}

pub fn current_gpu(py: Python<'_>) -> PyResult<usize> {
    // PyTorch can select a GPU without making its context current.
    if let Some(torch) = Torch::using_cuda(py)? {
        return torch.current_gpu(py);
    }
    let current = mover::cuda(py)?.current_device().ok().flatten();
    Ok(current.map_or(0, |device| device.ordinal()))
}
