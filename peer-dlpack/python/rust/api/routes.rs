//! Routes and verdicts, as Python objects.

use peer_dlpack::Device;
use pyo3::prelude::*;

use crate::runtime::interpreter::released;
use crate::runtime::mover;

/// How tensors travel between two devices, and why.
#[pyclass(module = "peer_dlpack", frozen, get_all, eq, hash)]
#[derive(Clone, PartialEq, Hash)]
pub struct Route {
    /// "host", "upload", "download", "local", "direct" or "staged".
    kind: String,
    /// Why, in a sentence.
    reason: String,
}

impl From<peer_dlpack::Route> for Route {
    fn from(route: peer_dlpack::Route) -> Self {
        Self {
            kind: route.kind.to_string(),
            reason: route.reason.to_string(),
        }
    }
}

#[pymethods]
impl Route {
    fn __repr__(&self) -> String {
        format!("Route(kind={:?}, reason={:?})", self.kind, self.reason)
    }
}

/// What the check of one direction between two GPUs found, for one kind of memory.
#[pyclass(module = "peer_dlpack", frozen, get_all)]
pub struct Verdict {
    /// The source, such as "cuda:0".
    src: String,
    /// The destination.
    dst: String,
    /// Whether the source's memory came from a CUDA memory pool.
    src_pooled: bool,
    /// Whether the destination's did.
    dst_pooled: bool,
    /// Whether the source's memory was mapped with the virtual memory calls.
    src_mapped: bool,
    /// Whether the destination's was.
    dst_mapped: bool,
    /// The route that such moves take.
    route: Route,
}

#[pymethods]
impl Verdict {
    fn __repr__(&self) -> String {
        let memory = |pooled, mapped| match (pooled, mapped) {
            (true, _) => " (pooled)",
            (_, true) => " (mapped)",
            _ => "",
        };
        format!(
            "<Verdict {}{} to {}{}: {}>",
            self.src,
            memory(self.src_pooled, self.src_mapped),
            self.dst,
            memory(self.dst_pooled, self.dst_mapped),
            self.route.__repr__()
        )
    }
}

/// Every cached result of a peer-access check.
#[pyfunction]
pub fn verdicts(py: Python<'_>) -> PyResult<Vec<Verdict>> {
    let mover = mover::get()?;
    let verdicts = released(py, |_| Ok(mover.verdicts()))?;
    let convert = |verdict: peer_dlpack::Verdict| Verdict {
        src: Device::Cuda(verdict.src).to_string(),
        dst: Device::Cuda(verdict.dst).to_string(),
        src_pooled: verdict.src_pooled,
        dst_pooled: verdict.dst_pooled,
        src_mapped: verdict.src_mapped,
        dst_mapped: verdict.dst_mapped,
        route: verdict.route.into(),
    };
    Ok(verdicts.into_iter().map(convert).collect())
}

/// Forget the verdicts, so that each pair of GPUs is checked again.
#[pyfunction]
pub fn clear_verdicts(py: Python<'_>) -> PyResult<()> {
    let mover = mover::get()?;
    py.detach(|| mover.clear_verdicts());
    Ok(())
}
