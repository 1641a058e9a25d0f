//! Waiting for a stream, on the host or on another stream.

use std::time::Duration;

use super::{Stream, StreamRef};
use crate::context::Context;
use crate::error::Result;
use crate::wait::Backoff;

impl StreamRef {
    /// Whether all queued work is done (`cuStreamQuery`).
    #[doc(alias = "cuStreamQuery")]
    pub fn is_done(&self) -> Result<bool> {
        self.tracked.is_idle()
    }

    /// Blocks until all queued work is done (`cuStreamSynchronize`).
    #[doc(alias = "cuStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.tracked.synchronize()?;
        self.device().cuda().release_queue().reclaim_if_large();
        Ok(())
    }

    /// Blocks until all queued work is done or `timeout` has passed, and says whether it is done.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        Backoff::default().timeout(timeout).until(|| self.is_done())
    }

    /// A new stream of the same priority, which starts after the work queued here so far.
    ///
    /// In a [capture](Stream::capture) it is a branch of the graph, and serves only until the
    /// capture ends.
    pub fn fork(&self) -> Result<Stream> {
        self.fork_to(self.context())
    }

    /// As [`fork`](Self::fork), but the new stream is of `context`, which may be another GPU's.
    pub fn fork_to(&self, context: &Context) -> Result<Stream> {
        let fork = context.create_stream_with_priority(self.priority()?)?;
        if let Some(capture) = &self.tracked.capture {
            let part = capture.fork(&self.tracked, &fork.tracked, fork.context().clone())?;
            return Ok(Stream(StreamRef::new(fork.context(), part)));
        }
        fork.join(self)?;
        Ok(fork)
    }

    /// Orders later work here after the work queued on `other` so far, on whichever device.
    pub fn join(&self, other: &StreamRef) -> Result<()> {
        if let Some(capture) = &self.tracked.capture {
            return capture.join(&self.tracked, &other.tracked);
        }
        // Joining a captured stream would draw this one into the graph.
        other.ensure_trackable()?;
        self.tracked.wait_event(&other.tracked.point()?.event)
    }
}
