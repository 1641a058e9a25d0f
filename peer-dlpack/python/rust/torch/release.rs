//! Letting go of PyTorch's tensors while their move is pending.
//!
//! Holding each until its move ends would fill the GPU, as the host runs far ahead. PyTorch's
//! allocator reuses memory in stream order, so it needs only to know of a stream that waits.

use cuda_safe::internal::StreamKind;
use peer_dlpack::Device;
use pyo3::intern;
use pyo3::prelude::*;

use super::Torch;
use crate::dlpack::order::Order;
use crate::dlpack::owners::Owners;

/// Call it once a move is queued on `order`. `owners` lets go of each tensor that is the caching
/// allocator's and whose GPU's current stream waits for the move, and holds `alias` of the others.
pub fn release_in_stream_order<'py>(
    py: Python<'py>,
    owners: &Owners,
    order: &Order,
    alias: impl Fn(&Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<()> {
    let callers = order.streams.callers();
    if callers.is_empty() || !owners.holds_tensors() {
        return Ok(());
    }
    let Some(torch) = Torch::using_cuda(py)? else {
        return Ok(());
    };
    let mut waiting = Vec::new();
    for caller in callers {
        let (gpu, info) = (caller.device().ordinal(), caller.stream_info());
        if torch.current_stream(py, gpu)? == caller.as_raw()
            && info.kind != StreamKind::PerThread
            && !info.has_foreign_context
            && let Some(stream) = torch.lasting_stream(py, gpu, caller.as_raw())?
        {
            waiting.push((Some(Device::Cuda(gpu)), stream));
        }
    }
    owners.replace_tensors(py, |tensor| {
        let device = torch.plain_device(tensor)?;
        // Memory that PyTorch only wraps cannot be resized, and `record_stream` ignores it.
        let is_allocators = || {
            let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
            storage.call_method0(intern!(py, "resizable"))?.is_truthy()
        };
        match waiting.iter().find(|(gpu, _)| *gpu == device) {
            Some((_, stream)) if is_allocators()? => tensor
                .call_method1(intern!(py, "record_stream"), (stream,))
                .map(|_| None),
            _ => alias(tensor).map(Some),
        }
    })
}
