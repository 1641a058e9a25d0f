//! Our kernel of `copy_`: it decides who makes a copy, and sees that none crosses a broken link.

use peer_dlpack::internal::{Takeover, takeover};
use peer_dlpack::{Device, Options, RouteChoice, Tensor};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::filter::in_kernel;
use super::steps::Copier;
use crate::args::Choice;
use crate::args::device::{gpu_of, resolve};
use crate::dlpack::owners::Owners;
use crate::runtime::error::OrRaise;
use crate::runtime::interpreter::released;
use crate::runtime::mover;
use crate::runtime::signals::tolerate;
use crate::torch::Torch;

/// The kernel that the filter calls. It has no Python frame, which `torch.compile` would trace.
#[pyfunction]
#[pyo3(signature = (dst, src, non_blocking = false))]
pub fn torch_copy_kernel<'py>(
    dst: Bound<'py, PyAny>,
    src: &Bound<'py, PyAny>,
    non_blocking: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, torch) = (dst.py(), Torch::get(dst.py())?);
    // Subclasses and modes have seen the caller's operation, and must not see its parts.
    in_kernel(|call| {
        torch.without_overrides(py, || {
            let (dst, src) = (torch.as_plain(&dst)?, torch.as_plain(src)?);
            copy(torch, [&dst, &src], non_blocking, call)
        })
    })?;
    Ok(dst)
}

/// False if the copy is left to PyTorch.
fn copy<'py>(
    torch: &'static Torch,
    [dst, src]: [&Bound<'py, PyAny>; 2],
    non_blocking: bool,
    call: Option<Choice>,
) -> PyResult<bool> {
    let (py, owners) = (dst.py(), Owners::default());
    let import = || Ok([torch.import(dst, &owners)?, torch.import(src, &owners)?]);
    let memory = tolerate(py, import())?;
    let device_of = |tensor: &Bound<'_, PyAny>| resolve(&tensor.getattr(intern!(py, "device"))?);
    let devices = match &memory {
        Some(memory) => memory.each_ref().map(Tensor::device),
        None => [device_of(dst)?, device_of(src)?],
    };
    let is_between_gpus = !devices.contains(&Device::Cpu);
    let route = match call {
        Some(call) => call.route,
        None if is_between_gpus => Choice::read(py, "auto")?.route,
        None => RouteChoice::Auto,
    };
    // PyTorch may run on a driver that we cannot use.
    if mover::started().is_none() && tolerate(py, mover::cuda(py))?.is_none() {
        return Ok(false);
    }
    let decided = decide(py, torch, devices, memory.as_ref(), route);
    let copier = Copier {
        torch,
        owners,
        devices,
        non_blocking,
        route,
    };
    // After any failure of ours PyTorch tries, so that a bad copy raises PyTorch's own error.
    let take = || memory.map_or(Ok(false), |it| copier.copy([dst, src], it));
    if !is_between_gpus {
        let is_ours = matches!(tolerate(py, decided)?, Some((Takeover::Take, _)));
        return Ok(is_ours
            && !torch.reports_host_waits(py)?
            && tolerate(py, take())? == Some(true));
    }
    match decided? {
        (Takeover::Leave, _) => Ok(false),
        // PyTorch's copies through the host would invalidate the capture.
        (Takeover::Take, true) => take()?.then_some(true).ok_or_else(|| refusal(devices)),
        (Takeover::Take, false) => match tolerate(py, take())? {
            Some(true) => Ok(true),
            _ => copier.through_host([dst, src]).map(|()| true),
        },
    }
}

/// Who makes the copy, and whether it is being captured.
fn decide(
    py: Python<'_>,
    torch: &Torch,
    devices: [Device; 2],
    tensors: Option<&[Tensor; 2]>,
    route: RouteChoice,
) -> PyResult<(Takeover, bool)> {
    let mut is_capturing = false;
    for gpu in devices.into_iter().filter_map(gpu_of) {
        is_capturing |= torch.borrow_current(py, gpu)?.is_capturing().or_raise()?;
    }
    let (mover, tensors) = (mover::get()?, tensors.map(<[_; 2]>::each_ref));
    let options = || Options::new().route(route);
    let decide = || takeover(mover, devices, tensors, is_capturing, &options());
    let decided = match devices.contains(&Device::Cpu) {
        true => decide().or_raise(),
        // The first copy between two GPUs waits for a proof, and logs a broken link.
        false => released(py, |_| decide()),
    };
    Ok((decided?, is_capturing))
}

fn refusal([to, from]: [Device; 2]) -> PyErr {
    PyRuntimeError::new_err(format!(
        "copy_ from {from} to {to} must be staged, as peer access is broken, unproved or turned off \
         by PEER_DLPACK_ROUTE, and its stream is being captured into a graph, which can stage only \
         plain strided tensors; resolve its conjugation, negation or names first, or copy outside \
         the capture"
    ))
}
