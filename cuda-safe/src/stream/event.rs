//! Events that can be recorded again and again.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cuda_sys_lazy::sys::{CUevent, CUevent_flags, CUresult};

use super::{StreamRef, ensure_not_capturing};
use crate::context::Context;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::raw::RawEvent;
use crate::wait::Backoff;

/// A generic bound reaches these items, but they are no part of the interface and may change.
pub(crate) mod sealed {
    pub trait Timing {}

    pub trait Waitable {
        #[doc(hidden)]
        fn raw_event(&self) -> &super::RawEvent;
    }
}

/// Whether an [`Event`] keeps time: [`Timed`] or [`Untimed`].
pub trait Timing: sealed::Timing {}

/// Marks an event that keeps time, and costs more to record.
#[derive(Debug)]
pub enum Timed {}

/// Marks an event that only orders.
#[derive(Debug)]
pub enum Untimed {}

impl sealed::Timing for Timed {}
impl sealed::Timing for Untimed {}
impl Timing for Timed {}
impl Timing for Untimed {}

/// What a stream can wait on: an [`Event`] or a [`Completion`](crate::Completion).
///
/// It is sealed. The items of its hidden supertrait are no part of the interface.
pub trait Waitable: sealed::Waitable {}

/// A point on a stream. One that was never recorded counts as done.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let stream = cuda.device(0)?.primary_context()?.create_stream()?;
/// let (start, end) = (stream.create_timed_event()?, stream.create_timed_event()?);
/// stream.record(&start)?;
/// let _zeros = stream.alloc_zeroed::<u8>(1 << 20)?;
/// stream.record(&end)?;
/// println!("{:?}", end.elapsed_since(&start)?);
/// # Ok(()) }
/// ```
pub struct Event<T: Timing = Untimed> {
    raw: RawEvent,
    timing: PhantomData<T>,
}

impl StreamRef {
    /// A new event on this stream's device, not yet recorded (`cuEventCreate`).
    #[doc(alias = "cuEventCreate")]
    pub fn create_event(&self) -> Result<Event> {
        Event::create(self, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// A new event that keeps time, on this stream's device.
    pub fn create_timed_event(&self) -> Result<Event<Timed>> {
        Event::create(self, CUevent_flags::empty())
    }

    /// Moves `event` to this point of the stream (`cuEventRecord`). Waits that are already queued
    /// keep the earlier point. It is an error if the event is of another context, or if another
    /// library is capturing the stream. In [our own capture](crate::Stream::capture) the record
    /// orders only that capture's streams.
    #[doc(alias = "cuEventRecord")]
    #[inline]
    pub fn record<T: Timing>(&self, event: &Event<T>) -> Result<()> {
        self.context()
            .ensure_owns("the event", &event.raw.context)?;
        if let Some(capture) = &self.tracked.capture {
            return capture.record(&self.tracked, &event.raw);
        }
        if !self.tracked.is_owned() {
            // A stream that waited for this record would be drawn into the graph.
            ensure_not_capturing(self)?;
        }
        self.tracked.mark_accesses()?;
        self.tracked.record(&event.raw)?;
        event.raw.capture.store(0, Ordering::Relaxed);
        Ok(())
    }

    /// Orders later work here after `point`, on whichever device (`cuStreamWaitEvent`).
    #[doc(alias = "cuStreamWaitEvent")]
    #[inline]
    pub fn wait(&self, point: &impl Waitable) -> Result<()> {
        let event = point.raw_event();
        if let Some(capture) = &self.tracked.capture {
            return capture.wait(&self.tracked, event);
        }
        event.ensure_not_captured()?;
        self.tracked.wait_event(event)
    }
}

impl<T: Timing> Event<T> {
    fn create(stream: &StreamRef, flags: CUevent_flags) -> Result<Self> {
        Ok(Self {
            raw: RawEvent::create(stream.context().raw(), flags)?,
            timing: PhantomData,
        })
    }

    /// Wraps another library's event, without owning it.
    ///
    /// # Safety
    ///
    /// `handle` must be an event of `context` that outlives the result. Its last record must not be
    /// in an open capture when it is waited for: the waiting stream would join that capture.
    pub unsafe fn from_raw(context: &Context, handle: CUevent) -> Self {
        Self {
            raw: RawEvent::borrowed(context.raw(), handle),
            timing: PhantomData,
        }
    }

    /// The event's GPU.
    pub fn device(&self) -> Device {
        self.raw.context.device
    }

    /// The driver's handle, valid while this event lives.
    pub fn as_raw(&self) -> CUevent {
        self.raw.handle()
    }

    /// Whether the work before the last record is done (`cuEventQuery`).
    #[doc(alias = "cuEventQuery")]
    pub fn is_done(&self) -> Result<bool> {
        self.raw.is_done()
    }

    /// Blocks until the work before the last record is done (`cuEventSynchronize`).
    #[doc(alias = "cuEventSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.raw.synchronize()
    }

    /// Blocks until that work is done or `timeout` has passed, and says whether it is done.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<bool> {
        Backoff::default().timeout(timeout).until(|| self.is_done())
    }
}

impl Event<Timed> {
    /// Waits for both events and gives the time between them, or zero if `earlier` came later
    /// (`cuEventElapsedTime`). Both must have been recorded, in one context.
    #[doc(alias = "cuEventElapsedTime")]
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        if !self.raw.context.is_same(&earlier.raw.context) {
            return Err(Error::new(
                ErrorKind::WrongDevice,
                format!(
                    "events of different contexts, on {} and {}, share no clock; time each on its own",
                    earlier.device(),
                    self.device()
                ),
            ));
        }
        earlier.synchronize()?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        self.raw
            .context
            // SAFETY: both events are alive, and `milliseconds` is a valid output.
            .call(|driver| unsafe {
                driver.cuEventElapsedTime_v2(&mut milliseconds, earlier.as_raw(), self.as_raw())
            })
            .map_err(|error| match error.status() {
                Some(CUresult::CUDA_ERROR_INVALID_HANDLE) => {
                    error.restated(ErrorKind::InvalidArgument, "record both events first")
                }
                _ => error,
            })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl<T: Timing> sealed::Waitable for Event<T> {
    #[inline]
    fn raw_event(&self) -> &RawEvent {
        &self.raw
    }
}

impl<T: Timing> Waitable for Event<T> {}

impl<T: Timing> fmt::Debug for Event<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {:p} on {}", self.as_raw(), self.device())
    }
}
