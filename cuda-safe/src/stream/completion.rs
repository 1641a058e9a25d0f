//! A fixed point on a stream, which streams, threads and futures can all wait for.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use super::StreamRef;
use super::event::{Waitable, sealed};
use crate::device::Device;
use crate::error::Result;
use crate::process::{self, lock};
use crate::raw::{RawEvent, RecordedEvent};
use crate::release::{Kind, Label, Points, is_in_entry};
use crate::wait::Backoff;

/// The end of the work that a stream held when this was made. Clones share it.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let stream = cuda.device(0)?.primary_context()?.create_stream()?;
/// # pollster::block_on(async {
/// let _zeros = stream.alloc_zeroed::<u8>(1 << 20)?;
/// stream.completion()?.await?;
/// # Ok(()) }) }
/// ```
#[derive(Clone)]
pub struct Completion(pub(crate) Arc<RecordedEvent>);

impl StreamRef {
    /// Records the present point of the stream, on a pooled event.
    pub fn completion(&self) -> Result<Completion> {
        self.ensure_trackable()?;
        self.tracked.point().map(Completion)
    }
}

impl Completion {
    /// The GPU of its stream.
    pub fn device(&self) -> Device {
        self.0.event.context.device
    }

    /// Whether the work is done.
    pub fn is_done(&self) -> Result<bool> {
        self.0.is_done()
    }

    /// Blocks until the work is done. After a short spin the thread sleeps between queries.
    pub fn synchronize(&self) -> Result<()> {
        // The driver's wait comes last in any case. It covers a failed query, and unlike a query
        // it gives back the memory of earlier frees.
        let _ = self.synchronize_timeout(Duration::MAX);
        self.0.synchronize()
    }

    /// Blocks until the work is done or `timeout` has passed, and says whether it is done.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        Backoff::default().timeout(timeout).until(|| self.is_done())
    }

    /// Calls `callback` on a background thread, usually within a millisecond or two of the work's
    /// end or failure.
    ///
    /// Unlike a host function it does not hold the stream up, may call CUDA, and also runs after a
    /// fault. It should not block, as other callbacks and deferred frees wait for it. One still
    /// pending when the process exits never runs. An error other than
    /// [`DeviceFault`](crate::ErrorKind::DeviceFault) leaves it unknown whether the work has ended.
    pub fn when_done(self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        if process::is_forked() {
            return callback(process::may_call_driver());
        }
        let (device, points) = (self.device(), Points::from_iter([self.0 as _]));
        let label = Label::new(Kind::Callback, device.ordinal(), 0);
        device.cuda().release_queue().defer(label, points, callback);
    }
}

impl sealed::Waitable for Completion {
    fn raw_event(&self) -> &RawEvent {
        &self.0.event
    }
}

impl Waitable for Completion {}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}

/// Awaits a [`Completion`] on any executor. Dropping it leaves the work running.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct CompletionFuture {
    unwatched: Option<Completion>,
    shared: Arc<Outcome>,
}

/// The result, and whom to wake once it is set.
type Outcome = (OnceLock<Result<()>>, Mutex<Option<Waker>>);

impl IntoFuture for Completion {
    type Output = Result<()>;
    type IntoFuture = CompletionFuture;

    fn into_future(self) -> CompletionFuture {
        let (unwatched, shared) = (Some(self), Arc::default());
        CompletionFuture { unwatched, shared }
    }
}

impl Future for CompletionFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        if process::is_forked() {
            return Poll::Ready(process::may_call_driver());
        }
        let (shared, waker) = (Arc::clone(&self.shared), task.waker().clone());
        let _earlier = lock(&shared.1).replace(waker);
        let finish = move |result| {
            shared.0.get_or_init(|| result);
            let waker = lock(&shared.1).take();
            waker.into_iter().for_each(Waker::wake);
        };
        match self.unwatched.take() {
            Some(it) if matches!(it.is_done(), Ok(true)) => drop(self.shared.0.set(Ok(()))),
            // A callback that blocks on this future is on the thread that would wake it.
            Some(it) if is_in_entry() => drop(self.shared.0.set(it.synchronize())),
            Some(it) => it.when_done(finish),
            None => {}
        }
        self.shared
            .0
            .get()
            .cloned()
            .map_or(Poll::Pending, Poll::Ready)
    }
}
