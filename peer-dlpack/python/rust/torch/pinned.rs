//! PyTorch's memory while we have it pinned. `peer_dlpack/torch/_storage.py` says why it is guarded.

use cuda_safe::Cuda;
use cuda_safe::internal::Hold;
use pyo3::prelude::*;

use super::Torch;
use crate::runtime::interpreter::interruptibly;
use crate::runtime::mover;

/// Keeps PyTorch from replacing the memory of `object`, if it is one of its tensors.
pub fn guard_pinned(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = object.py();
    if Torch::if_imported(py).map_or(Ok(false), |it| it.is_tensor(object))? {
        (py.import("peer_dlpack.torch._storage")?).call_method1("guard_pinned", (object,))?;
    }
    Ok(())
}

/// Whether any of the `count` bytes at `address` are ours to unpin, once dropped pins are gone.
#[pyfunction]
pub fn torch_stays_pinned(py: Python<'_>, address: u64, count: u64) -> PyResult<bool> {
    let range = address..address.saturating_add(count);
    let is_pinned = || mover::started().is_some_and(|cuda| Hold::is_registered(cuda, &range));
    if is_pinned() {
        unpin_dropped(py)?;
    }
    Ok(is_pinned())
}

/// What was dropped would otherwise stay pinned until the next `synchronize`.
pub(super) fn unpin_dropped(py: Python<'_>) -> PyResult<()> {
    let reclaim = |cuda: Cuda| interruptibly(py, move || Ok(cuda.reclaim().map(drop)?));
    mover::started().map_or(Ok(()), reclaim)
}
