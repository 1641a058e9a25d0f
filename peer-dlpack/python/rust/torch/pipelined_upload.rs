//! Uploads a long list in parts on another thread, while this one allocates the next part.
//!
//! For small tensors, PyTorch's allocations take longer than the transfer, and need the GIL.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use cuda_safe::StreamRef;
use peer_dlpack::{Options, Tensor};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::runtime::interpreter::{outcome_of, wait_for};
use crate::runtime::mover;

/// Tensors in a part: enough to share transfers, and few enough that the last part is soon over.
const PART: usize = 256;
/// For fewer, starting the thread costs what it saves.
pub const FEWEST_TENSORS: usize = 2 * PART;

/// Copies each of `sources` into the tensor that `allocate` makes for it, in order on `stream`,
/// which any thread must be able to use. It returns once they have all arrived.
pub fn upload(
    py: Python<'_>,
    sources: Vec<Tensor>,
    stream: &StreamRef,
    mut allocate: impl FnMut(&Tensor) -> PyResult<Tensor>,
) -> PyResult<()> {
    let mover = mover::get()?;
    // After an ordinary error the part under way ends first. An interrupted part would hold all the
    // results past the return, and a caller who ran out of memory tries again at once.
    let (has_failed, is_interrupted) = (&AtomicBool::new(false), &AtomicBool::new(false));
    let (parts, inbox) = mpsc::channel::<(Vec<Tensor>, Vec<Tensor>)>();
    let copy_parts = move || {
        let should_stop = || is_interrupted.load(Ordering::Relaxed);
        let options = Options::new().on(stream).blocking().interrupt(&should_stop);
        let copy = |(mut dsts, srcs): (Vec<_>, Vec<_>)| mover.copy_many(&mut dsts, &srcs, &options);
        let goes_on = |_: &_| !has_failed.load(Ordering::Relaxed) && !should_stop();
        inbox.into_iter().take_while(goes_on).try_for_each(copy)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new()
            .name("peer-dlpack-upload".into())
            .spawn_scoped(scope, copy_parts)?;
        let mut sources = sources.into_iter();
        let mut send_parts = move || -> PyResult<()> {
            while sources.len() > 0 {
                let srcs: Vec<Tensor> = sources.by_ref().take(PART).collect();
                let dsts = srcs.iter().map(&mut allocate).collect::<PyResult<_>>()?;
                if parts.send((dsts, srcs)).is_err() {
                    // The other thread has an error to report.
                    break;
                }
            }
            Ok(())
        };
        let sent = send_parts();
        // Closes the channel.
        drop(send_parts);
        has_failed.store(sent.is_err(), Ordering::Relaxed);
        let is_exiting = matches!(&sent, Err(error) if !error.is_instance_of::<PyException>(py));
        is_interrupted.store(is_exiting, Ordering::Relaxed);
        // What a signal handler raises during the wait goes before an ordinary error.
        let waited = wait_for(py, || thread.is_finished());
        is_interrupted.fetch_or(waited.is_err(), Ordering::Relaxed);
        let copied = outcome_of(match waited {
            Ok(()) => thread.join(),
            // A thread that has not finished may still need the GIL.
            Err(_) => py.detach(|| thread.join()),
        });
        (if is_exiting { Ok(()) } else { waited })
            .and(sent)
            .and(copied)
    })
}
