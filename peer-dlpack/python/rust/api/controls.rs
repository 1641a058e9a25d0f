//! The functions that ask, prepare and tune the process's mover.

use peer_dlpack::{Device, Options};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyList, PyTuple};

use crate::api::routes::Route;
use crate::args::Choice;
use crate::args::device::resolve;
use crate::runtime::error::OrRaise;
use crate::runtime::interpreter::{interruptibly, released};
use crate::runtime::mover;
use crate::runtime::signals::tolerate;

/// Whether there is a working driver and at least one GPU. It creates no context.
#[pyfunction]
pub fn is_available(py: Python<'_>) -> PyResult<bool> {
    Ok(tolerate(py, mover::cuda(py))?.is_some_and(|cuda| cuda.device_count() > 0))
}

/// Wait for all work on the GPUs that this library has used.
#[pyfunction]
pub fn synchronize(py: Python<'_>) -> PyResult<()> {
    let mover = mover::get()?;
    interruptibly(py, || mover.synchronize())
}

/// Take contexts, route checks, pinning and kernel loading off the first move between `devices`.
///
/// With no device, it prepares the current GPU.
#[pyfunction]
#[pyo3(signature = (*devices))]
pub fn warm_up(devices: &Bound<'_, PyTuple>) -> PyResult<()> {
    let (py, mover) = (devices.py(), mover::get()?);
    let named = match devices.iter().collect::<Vec<_>>().as_slice() {
        [] => vec!["cuda".into_pyobject(py)?.into_any()],
        [list] if list.is_instance_of::<PyList>() => list.extract()?,
        several => several.to_vec(),
    };
    let devices: Vec<Device> = named.iter().map(resolve).collect::<PyResult<_>>()?;
    interruptibly(py, move || mover.warm_up(&devices))
}

/// Give back the pinned and GPU memory that is kept between moves.
#[pyfunction]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    let mover = mover::get()?;
    interruptibly(py, || mover.trim())
}

/// Set the most host memory, in bytes, that moves may pin.
#[pyfunction]
pub fn set_pinned_limit(py: Python<'_>, limit: i64) -> PyResult<()> {
    let mover = mover::get()?;
    let limit = usize::try_from(limit)
        .map_err(|_| PyValueError::new_err(format!("a limit of {limit} bytes is negative")))?;
    interruptibly(py, move || mover.set_pinned_limit(limit))
}

/// The most host memory, in bytes, that moves may pin.
#[pyfunction]
pub fn pinned_limit() -> PyResult<usize> {
    Ok(mover::get()?.pinned_limit())
}

/// The host memory, in bytes, that is pinned for moves now.
#[pyfunction]
pub fn pinned_bytes() -> PyResult<usize> {
    Ok(mover::get()?.pinned_bytes())
}

/// Set the most threads that copy host memory for one move, the caller included.
#[pyfunction]
pub fn set_num_threads(n: i64) -> PyResult<()> {
    let threads = usize::try_from(n)
        .map_err(|_| PyValueError::new_err(format!("{n} threads is negative; allow at least 1")))?;
    mover::get()?.set_threads(threads).or_raise()
}

/// The most threads that copy host memory for one move, the caller included.
#[pyfunction]
pub fn get_num_threads() -> PyResult<usize> {
    Ok(mover::get()?.threads())
}

/// What has been moved since the start: `{kind of route: {"moves": tensors, "bytes": bytes}}`.
#[pyfunction]
pub fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let kinds = PyDict::new(py);
    for (kind, stats) in mover::get()?.stats() {
        let counts = [("moves", stats.moves), ("bytes", stats.bytes)];
        kinds.set_item(kind.as_str(), counts.into_py_dict(py)?)?;
    }
    Ok(kinds)
}

/// The route from `src` to `dst`. The first question about two GPUs checks their peer access.
#[pyfunction]
#[pyo3(signature = (src, dst, *, route = "auto"))]
pub fn route(src: &Bound<'_, PyAny>, dst: &Bound<'_, PyAny>, route: &str) -> PyResult<Route> {
    let (py, mover) = (src.py(), mover::get()?);
    let choice = Choice::read(py, route)?;
    let (src, dst) = (resolve(src)?, resolve(dst)?);
    released(py, |interrupted| {
        mover.route(
            src,
            dst,
            &Options::new().route(choice.route).interrupt(interrupted),
        )
    })
    .map(Route::from)
}
