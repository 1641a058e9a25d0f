//! The owner of an event handle.
//!
//! No event is created with `CU_EVENT_BLOCKING_SYNC`: behind a stalled stream the 57th record of
//! one blocks.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::{CUevent, CUevent_flags};

use super::{Handle, Ownership, RawContext, StreamInfo};
use crate::error::{Error, ErrorKind, Result, readiness, retry};
use crate::process::{self, lock};
use crate::release::{Point, Position};

/// An event, which keeps its context alive.
pub struct RawEvent {
    pub(crate) context: Arc<RawContext>,
    handle: Handle<CUevent>,
    origin: Origin,
    /// The capture that took its last record, or zero. The driver's event never sees that record.
    pub(crate) capture: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Created,
    Pooled,
    Borrowed,
}

impl RawEvent {
    pub(crate) fn create(context: &Arc<RawContext>, flags: CUevent_flags) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` is a valid output.
        context.call(|driver| unsafe { driver.cuEventCreate(&mut handle, flags.bits()) })?;
        Ok(Self::new(context, Handle::new(handle), Origin::Created))
    }

    /// Another library's event, which must outlive the result.
    pub(crate) fn borrowed(context: &Arc<RawContext>, handle: CUevent) -> Self {
        Self::new(context, Handle::new(handle), Origin::Borrowed)
    }

    fn new(context: &Arc<RawContext>, handle: Handle<CUevent>, origin: Origin) -> Self {
        Self {
            context: Arc::clone(context),
            handle,
            origin,
            capture: AtomicUsize::new(0),
        }
    }

    /// An untimed event that returns to its context when dropped.
    pub(crate) fn pooled(context: &Arc<RawContext>) -> Result<Self> {
        process::may_call_driver()?;
        let idle = lock(&context.idle_events).pop();
        let Some(handle) = idle else {
            let mut event = Self::create(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            if context.ownership != Ownership::Borrowed {
                event.origin = Origin::Pooled;
            }
            return Ok(event);
        };
        Ok(Self::new(context, handle, Origin::Pooled))
    }

    #[inline]
    pub(crate) fn handle(&self) -> CUevent {
        self.handle.get()
    }

    /// Fails if its last record lies in a graph, where nothing outside can wait for it.
    #[inline]
    pub(crate) fn ensure_not_captured(&self) -> Result<()> {
        if self.capture.load(Ordering::Relaxed) == 0 {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Capturing,
            "the event was last recorded in a capture, and orders only that capture's streams; \
             record it after the graph's launch",
        ))
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        self.ensure_not_captured()?;
        // SAFETY: the event is alive.
        self.context
            .call_on_handle(|driver| readiness(unsafe { driver.cuEventQuery(self.handle()) }))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.ensure_not_captured()?;
        // SAFETY: the event is alive.
        let wait = |driver: Driver| unsafe { driver.cuEventSynchronize(self.handle()) };
        retry(|| self.context.call_on_handle(wait))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        const MOST_IDLE: usize = 1024;
        if self.origin == Origin::Borrowed {
            return;
        }
        if self.origin == Origin::Pooled && !process::is_forked() {
            let mut idle = lock(&self.context.idle_events);
            if idle.len() < MOST_IDLE {
                // A wait names the record made before it, so reuse disturbs none that is queued.
                return idle.push(self.handle);
            }
        }
        let handle = self.handle;
        // SAFETY: this was the event's only owner.
        let destroy = move |driver: Driver| unsafe { driver.cuEventDestroy_v2(handle.get()) };
        self.context.destroy("destroying an event", destroy);
    }
}

/// An event that was recorded once and never again: a fixed point of a stream.
///
/// The tracker, completions, fences and the release queue share it, so what one of them learns the
/// others know. Its queries and waits invalidate no graph capture.
pub(crate) struct RecordedEvent {
    pub(crate) event: RawEvent,
    position: Position,
    is_known_done: AtomicBool,
}

impl RecordedEvent {
    /// `event` must have just been recorded on `stream`.
    pub(crate) fn new(event: RawEvent, stream: StreamInfo) -> Self {
        static RECORDS: AtomicU64 = AtomicU64::new(0);
        Self {
            event,
            position: (stream.id, RECORDS.fetch_add(1, Ordering::Relaxed)),
            is_known_done: AtomicBool::new(false),
        }
    }

    pub(crate) fn is_known_done(&self) -> bool {
        self.is_known_done.load(Ordering::Acquire)
    }

    /// Always asks the driver, so that it also reports a later fault.
    pub(crate) fn is_done(&self) -> Result<bool> {
        self.learn(RawEvent::is_done)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.learn(|event| event.synchronize().map(|()| true))
            .map(drop)
    }

    fn learn(&self, ask: impl FnOnce(&RawEvent) -> Result<bool>) -> Result<bool> {
        let cuda = self.event.context.device.cuda();
        let is_done = cuda.beside_captures(|| ask(&self.event))?;
        self.is_known_done.fetch_or(is_done, Ordering::AcqRel);
        Ok(is_done)
    }
}

impl Point for RecordedEvent {
    fn position(&self) -> Position {
        self.position
    }

    fn poll(&self) -> Option<Result<()>> {
        match retry(|| Ok(self.is_known_done() || self.is_done()?)) {
            Ok(is_done) => is_done.then_some(Ok(())),
            // The work goes on though a query fails.
            Err(_) => Some(self.synchronize()),
        }
    }

    fn wait(&self) -> Result<()> {
        match self.synchronize() {
            Err(error) if !error.ends_work() => Err(error),
            _ => Ok(()),
        }
    }
}
