//! The end of some work on several streams, which the tracker does not see.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::{Completion, StreamRef};
use crate::device::Device;
use crate::error::{Error, Result, retry};
use crate::log_at;
use crate::process::in_host_function;
use crate::release::{Kind, Label, Point, Points};
use crate::wait::{Backoff, Interrupt};

/// A few fences.
pub type Fences = SmallVec<[Fence; 2]>;

/// The end of some work, shared by everything that the work uses. Clones are equal.
///
/// It has an event for each stream, because a fault on one GPU does not show on another's events.
/// If a stream's end could not be recorded, every wait fails, and what the work uses is leaked.
#[derive(Clone)]
pub struct Fence(Arc<Shared>);

struct Shared {
    device: Device,
    ends: SmallVec<[Completion; 2]>,
    /// Events on other GPUs whose fault would spoil this work's bytes, though it ends well itself.
    upstream: SmallVec<[Completion; 1]>,
    recorded: Result<()>,
    is_known_done: AtomicBool,
}

impl Fence {
    /// Records the present end of `streams`, of which there must be at least one. The fence also
    /// reports a fault on any GPU of `upstream`.
    pub fn record<'a>(
        streams: &[&StreamRef],
        upstream: impl IntoIterator<Item = &'a Completion>,
    ) -> Self {
        let mut shared = Shared {
            device: streams[0].device(),
            ends: SmallVec::new(),
            upstream: SmallVec::new(),
            recorded: Ok(()),
            is_known_done: AtomicBool::new(false),
        };
        for stream in streams {
            let end = retry(|| stream.completion()).map(|end| shared.ends.push(end));
            if let Err(error) = end.or_else(|_| stream.synchronize())
                && (shared.recorded.is_ok() || !error.ends_work())
            {
                shared.recorded = Err(error);
            }
        }
        for point in upstream {
            let mut known = shared.ends.iter().chain(&shared.upstream);
            if !known.any(|known| known.device() == point.device()) {
                shared.upstream.push(point.clone());
            }
        }
        Self(Arc::new(shared))
    }

    /// The end of one stream's work.
    pub(crate) fn at(end: Completion) -> Self {
        Self(Arc::new(Shared {
            device: end.device(),
            ends: SmallVec::from_iter([end]),
            upstream: SmallVec::new(),
            recorded: Ok(()),
            is_known_done: AtomicBool::new(false),
        }))
    }

    /// The end of each stream's work, and none for ends that could not be recorded.
    pub(crate) fn ends(&self) -> impl Iterator<Item = Option<&Completion>> {
        (self.0.ends.iter().map(Some)).chain(self.is_lost().then_some(None))
    }

    pub(crate) fn ends_at(&self, end: &Completion) -> bool {
        self.0.ends.iter().any(|it| Arc::ptr_eq(&it.0, &end.0))
    }

    /// Fails if some stream's end could not be recorded.
    pub fn ensure_recorded(&self) -> Result<()> {
        self.0.recorded.clone()
    }

    /// The GPU of its first stream.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// An event on each GPU that its bytes depend on.
    pub fn events(&self) -> impl Iterator<Item = &Completion> {
        self.0.ends.iter().chain(&self.0.upstream)
    }

    /// Whether an earlier query found it done. It makes no driver call.
    pub fn is_known_done(&self) -> bool {
        self.0.is_known_done.load(Ordering::Acquire)
    }

    /// Whether `earlier`, which this follows, is over once this is. On other GPUs it need not be:
    /// a fault ends this one's work at once, and theirs goes on.
    pub fn supersedes(&self, earlier: &Self) -> bool {
        let gpus = |it: &Self| (it.device(), it.0.ends.last().map(Completion::device));
        gpus(self) == gpus(earlier)
    }

    /// Whether all the work has succeeded.
    pub fn is_done(&self) -> Result<bool> {
        if self.is_known_done() {
            return Ok(true);
        }
        self.ensure_recorded()?;
        let mut is_done = true;
        // Query the upstream events last: it may be their fault that let the work through.
        for (index, event) in self.events().enumerate() {
            is_done &= retry(|| event.is_done())? || index >= self.0.ends.len();
        }
        self.0.is_known_done.fetch_or(is_done, Ordering::AcqRel);
        Ok(is_done)
    }

    /// Whether the work can no longer touch memory, having succeeded or died.
    pub fn is_over(&self) -> bool {
        let has_ended = |end: &Completion| end.is_done().unwrap_or_else(|it| it.ends_work());
        (self.is_done()).unwrap_or_else(|_| !self.is_lost() && self.0.ends.iter().all(has_ended))
    }

    /// Blocks until the work has succeeded, or any of it has failed.
    pub fn wait(&self, interrupt: Interrupt<'_>) -> Result<()> {
        let is_done = || match self.is_done() {
            // The work goes on though a query fails.
            Err(error) if !error.ends_work() => {
                (self.0.ends.iter().try_for_each(Completion::synchronize)).and(Err(error))
            }
            answer => answer,
        };
        Backoff::new(interrupt).awake().until(is_done).map(drop)
    }

    /// Orders later work on `stream` after this. With `by_last`, the last of its streams must be
    /// known to follow the others.
    pub fn order_before(&self, stream: &StreamRef, by_last: bool) -> Result<()> {
        self.ensure_recorded()?;
        let count = if by_last { 1 } else { usize::MAX };
        let mut ends = self.0.ends.iter().rev().take(count);
        match self.is_known_done() {
            true => Ok(()),
            false => ends.try_for_each(|end| stream.wait(end)),
        }
    }

    /// The ends that are not known to have passed. None if one could not be recorded.
    pub(crate) fn points(&self) -> Option<Points> {
        let ends = self.0.ends.iter().filter(|_| !self.is_known_done());
        (!self.is_lost()).then(|| ends.map(|end| Arc::clone(&end.0) as _).collect())
    }

    fn is_lost(&self) -> bool {
        self.0.recorded.as_ref().is_err_and(|it| !it.ends_work())
    }
}

impl PartialEq for Fence {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Drops `value`, which holds `bytes` for `device`, once `fences` and `point` are over: here if
/// that is known, and else through the release queue. It makes no driver call, since this thread
/// may be capturing a graph.
pub fn drop_after<'a>(
    (kind, device, bytes): (Kind, Device, usize),
    fences: impl IntoIterator<Item = &'a Fence>,
    point: Option<Arc<dyn Point>>,
    value: impl Send + 'static,
) {
    let mut points = Points::from_iter(point);
    for fence in fences {
        match fence.points() {
            Some(ends) => points.extend(ends),
            None => return mem::forget(value),
        }
    }
    // A host function cannot free in stream order, so the queue's thread does.
    if points.is_empty() && !(kind == Kind::Tensor && in_host_function()) {
        return drop(value);
    }
    let label = Label::new(kind, device.ordinal(), bytes);
    let release = move |outcome: Result<(), Error>| match outcome {
        Err(error) if !error.ends_work() => {
            log_at!(Warn, "leaking memory that may still be in use: {error}");
            mem::forget(value);
        }
        _ => drop(value),
    };
    device.cuda().release_queue().defer(label, points, release);
}

/// Drops `value` through the release queue, for a thread that must not block in its destructor.
pub fn drop_on_queue((kind, device): (Kind, Device), value: impl Send + 'static) {
    let label = Label::new(kind, device.ordinal(), 0);
    (device.cuda().release_queue()).defer(label, Points::new(), |_| drop(value));
}
