//! A fixed point on a stream, which streams, threads and futures can all wait for.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use super::StreamRef;
use super::event::{Waitable, sealed};
use crate::device::Device;
use crate::error::Result;
use crate::process::{self, lock};
use crate::raw::{RawEvent, RecordedEvent};
use crate::release::{Kind, Label, Points};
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
pub struct Completion(pub(super) Arc<RecordedEvent>);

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

    /// Calls `callback` on a background thread, within about a millisecond of the work's end or
    /// failure.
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
        device.cuda().releases().defer(label, points, callback);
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
    shared: Arc<Mutex<Outcome>>,
}

#[derive(Debug, Default)]
struct Outcome {
    result: Option<Result<()>>,
    waker: Option<Waker>,
}

impl IntoFuture for Completion {
    type Output = Result<()>;
    type IntoFuture = CompletionFuture;

    fn into_future(self) -> CompletionFuture {
        CompletionFuture {
            unwatched: Some(self),
            shared: Arc::default(),
        }
    }
}

impl Future for CompletionFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        if process::is_forked() {
            return Poll::Ready(process::may_call_driver());
        }
        if let Some(completion) = self.unwatched.take() {
            if matches!(completion.is_done(), Ok(true)) {
                lock(&self.shared).result = Some(Ok(()));
            } else {
                let shared = Arc::clone(&self.shared);
                completion.when_done(move |result| {
                    let mut outcome = lock(&shared);
                    outcome.result = Some(result);
                    let waker = outcome.waker.take();
                    drop(outcome);
                    waker.into_iter().for_each(Waker::wake);
                });
            }
        }
        let waker = task.waker().clone();
        let mut outcome = lock(&self.shared);
        match outcome.result.clone() {
            Some(result) => Poll::Ready(result),
            None => {
                outcome.waker = Some(waker);
                Poll::Pending
            }
        }
    }
}
