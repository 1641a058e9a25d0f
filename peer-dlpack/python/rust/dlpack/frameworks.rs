//! Where the frameworks that are imported queue their work, for memory whose producer cannot say.

use cuda_safe::{Cuda, Driver, MemoryKind, RawStream};
use peer_dlpack::Tensor;
use peer_dlpack::internal::is_pageable;
use pyo3::intern;
use pyo3::prelude::*;

use crate::Few;
use crate::args::stream::Named;
use crate::runtime::error::OrRaise;
use crate::runtime::interpreter::imported;
use crate::runtime::signals::{tolerate, unless_missing};
use crate::runtime::{driver, mover};
use crate::torch::Torch;

/// This thread's current streams of PyTorch and CuPy on `gpu`.
pub fn current_streams(py: Python<'_>, gpu: usize) -> PyResult<impl Iterator<Item = RawStream>> {
    let of_torch = match Torch::using_cuda(py)? {
        Some(torch) => Some(torch.current_stream(py, gpu)?),
        None => None,
    };
    let ask_cupy = |cupy: Bound<'_, PyAny>| {
        let cuda = cupy.getattr(intern!(py, "cuda"))?;
        let current = cuda.call_method1(intern!(py, "get_current_stream"), (gpu,))?;
        Ok(Named::read(&current)?.raw)
    };
    let of_cupy = unless_missing(
        py,
        imported(py, intern!(py, "cupy")).map(ask_cupy).transpose(),
    )?;
    Ok(of_torch.into_iter().chain(of_cupy.flatten()))
}

/// The driver, if anyone is known to have started it. Starting it here would spoil a later fork.
pub fn started_driver(py: Python<'_>) -> PyResult<Option<Cuda>> {
    // SAFETY: the output is valid, and before `cuInit` the call only fails.
    let answers = |driver: Driver| unsafe { driver.cuDeviceGetCount(&mut 0) }.is_ok();
    if mover::started().is_some() || driver::may_be_loaded() && Driver::global().is_ok_and(answers)
    {
        tolerate(py, mover::cuda(py))
    } else {
        Ok(None)
    }
}

/// What the driver knows the first element of `tensor` as.
pub fn memory_kind(cuda: Cuda, tensor: &Tensor) -> PyResult<Option<MemoryKind>> {
    let info = cuda.pointer_info(tensor.address()).or_raise()?;
    Ok(info.map(|info| info.kind))
}

/// The GPUs whose streams may hold work on a host tensor: all that are in use if it is managed, or
/// pinned even in part, and otherwise none.
pub fn gpus_that_reach(cuda: Cuda, tensor: &Tensor) -> PyResult<Few<usize>> {
    if tensor.is_empty() || is_pageable(cuda, tensor).or_raise()? {
        return Ok(Few::new());
    }
    let in_use = cuda.devices().filter(|&device| driver::is_in_use(device));
    Ok(in_use.map(|device| device.ordinal()).collect())
}
