//! Letting go of PyTorch's tensors while their move is pending.
//!
//! Holding each until its move ends would fill the GPU, as the host runs far ahead. PyTorch's
//! allocator reuses memory in stream order, so it needs only to know of a stream that waits.

use cuda_safe::RawStream;
use cuda_safe::internal::StreamKind;
use peer_dlpack::Device;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::Torch;
use crate::dlpack::order::Order;
use crate::dlpack::owners::Owners;
use crate::runtime::signals::tolerate;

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
    // A graph uses them again at each replay, which no stream order describes.
    if order.streams.is_captured() {
        return owners.replace_tensors(py, |tensor| alias(tensor).map(Some));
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
            && let Some(stream) = stream_to_record(py, gpu, caller.as_raw())?
        {
            waiting.push((Some(Device::Cuda(gpu)), stream));
        }
    }
    owners.replace_tensors(py, |tensor| {
        let device = torch.plain_device(tensor)?;
        let record = |stream| -> PyResult<bool> {
            // `record_stream` ignores memory that PyTorch only wraps, which cannot be resized.
            let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
            let is_allocators = storage
                .call_method0(intern!(py, "resizable"))?
                .is_truthy()?;
            if !is_allocators || torch.flags(tensor)?.is_lazy()? {
                return Ok(false);
            }
            tensor.call_method1(intern!(py, "record_stream"), (stream,))?;
            Ok(true)
        };
        match waiting.iter().find(|(gpu, _)| *gpu == device) {
            // `record_stream` refuses some tensors, such as named ones.
            Some((_, stream)) if tolerate(py, record(stream))? == Some(true) => Ok(None),
            _ => alias(tensor).map(Some),
        }
    })
}

fn stream_to_record(py: Python<'_>, gpu: usize, raw: RawStream) -> PyResult<Option<Py<PyAny>>> {
    static FUNCTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let function = FUNCTION.import(py, "peer_dlpack._record", "stream_to_record")?;
    Ok(function.call1((gpu, raw.get().addr()))?.extract()?)
}
