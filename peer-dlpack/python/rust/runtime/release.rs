//! The interpreter's part in the release queue.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cuda_safe::internal::{Kind, is_forked, wait_until};
use cuda_safe::{Cuda, RawStream};
use peer_dlpack::internal::{resume_exports, set_capture_check};
use pyo3::prelude::*;

use super::interpreter::{attach, imported, shielded};
use super::mover;
use super::signals::{postpone, tolerate};
use crate::args::stream;
use crate::dlpack::frameworks;
use crate::torch::Torch;

/// Call it at the start of a move: drops the tensors whose moves have ended.
///
/// The queue's thread would too, but it waits 5 ms for the GIL each time while Python is busy.
pub fn collect(py: Python<'_>) {
    const WAIT_FOR_THREAD: Duration = Duration::from_millis(100);
    static IS_BLOCKED: AtomicBool = AtomicBool::new(false);
    let Some(queue) = mover::started()
        .filter(|_| !is_forked())
        .map(Cuda::release_queue)
    else {
        return;
    };
    if queue.total_bytes(Kind::Export) > 0 {
        resume_exports();
    }
    if queue.total_bytes(Kind::Owner) > 0 {
        queue.collect(Kind::Owner);
        // Do not wait again for a deleter that blocks.
        let is_running = || queue.is_running(Kind::Owner);
        let wait = || py.detach(|| wait_until(WAIT_FOR_THREAD, || !is_running()));
        IS_BLOCKED.store(
            is_running() && (IS_BLOCKED.load(Relaxed) || !wait()),
            Relaxed,
        );
    } else {
        IS_BLOCKED.store(false, Relaxed);
    }
}

/// Call it before GPU memory is exported: freeing that would invalidate a graph capture. The check
/// takes the GIL, so it is set only once a framework that could capture is imported.
pub fn watch_captures(py: Python<'_>) {
    if Torch::if_imported(py).is_some() || imported(py, "cupy").is_some() {
        set_capture_check(|gpu| attach(|py| shielded(py, || is_capturing(py, gpu))) == Some(true));
    }
}

/// Whether PyTorch or CuPy is capturing on this thread. An interrupted question counts as a yes,
/// which only delays the release.
fn is_capturing(py: Python<'_>, gpu: usize) -> bool {
    let is_captured = |raw| {
        let stream = postpone(tolerate(py, stream::borrow(py, gpu, raw))).flatten();
        stream.is_some_and(|stream| stream.is_capturing().unwrap_or(false))
    };
    postpone(frameworks::current_streams(py, gpu)).is_none_or(|streams| {
        streams
            .filter(|&raw| raw != RawStream::LEGACY)
            .any(is_captured)
    })
}
