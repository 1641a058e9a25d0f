//! Entries whose destructor blocks.
//!
//! `cuMemFree`, `cuMemFreeHost` and `cuModuleUnload` wait until the GPU is idle, and hold up every
//! other thread's calls meanwhile. So the queue's thread leaves them alone, and a call that may wait
//! anyway runs them once no stall is pending.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{Kind, Label, Points, ReleaseQueue};
use crate::capture_mode::relaxed;
use crate::error::{Error, ErrorKind, Result, log_failure};
use crate::log_at;
use crate::wait::wait_until;

/// Past this many bytes, calls that may wait anyway also reclaim.
const RECLAIM_AT: usize = 32 << 20;
/// What the smallest resource counts as, so that many of them are reclaimed too.
const FEWEST_BYTES: usize = RECLAIM_AT / 256;

impl ReleaseQueue {
    /// Keeps `destroy` until `points` have passed and it cannot deadlock.
    pub(crate) fn defer_blocking(
        &'static self,
        (gpu, is_closed): (usize, Arc<AtomicBool>),
        bytes: usize,
        points: Points,
        destroy: impl FnOnce() + Send + 'static,
    ) {
        let mut label = Label::new(Kind::Blocking, gpu, bytes.max(FEWEST_BYTES));
        label.is_closed = Some(is_closed);
        self.defer(label, points, |_| destroy());
    }

    /// Runs a context's destructor, which blocks, unless a stall could hold it up.
    pub(crate) fn close(&'static self, gpu: usize, destroy: impl FnOnce() + Send + 'static) {
        let place = (gpu, Arc::new(AtomicBool::new(true)));
        self.dispose(gpu, move || match self.is_stalled() {
            true => self.defer_blocking(place, RECLAIM_AT, Points::new(), destroy),
            false => destroy(),
        });
    }

    /// Runs the blocking entries that are `wanted` and can run, and says whether that was all.
    fn reclaim_only(&self, wanted: impl Fn(&Label) -> bool) -> bool {
        self.settle();
        let mut next = (Kind::Blocking, 0);
        // Releasing one thing can add another, as a pool's last buffer does.
        while !self.is_stalled()
            && let Some(entry) = self.entries.take(next, Kind::Blocking, &wanted)
        {
            next.1 = entry.label.id + 1;
            relaxed(self.driver, || {
                let waited = entry.points.iter().try_for_each(|point| point.wait());
                // Check again: another thread may have queued a stall during that wait.
                if waited.is_ok() && !self.is_stalled() {
                    return self.run(entry);
                }
                log_failure("waiting to free a resource", waited);
                self.entries.put_back(entry);
            });
        }
        self.bytes(|it| it.kind == Kind::Blocking && !it.is_running && wanted(it)) == 0
    }

    pub(crate) fn reclaim(&self) -> bool {
        self.reclaim_only(|_| true)
    }

    #[inline]
    pub(crate) fn reclaim_if_large(&self) {
        if self.entries.total_bytes(Kind::Blocking) >= RECLAIM_AT {
            self.reclaim();
        }
    }

    /// Reclaims for contexts whose last handle has gone, since no later call may come. It leaves
    /// the other contexts' entries, so that a drop does not wait for a GPU that is still in use.
    pub(crate) fn reclaim_closed(&'static self, gpu: usize) {
        const WAIT_FOR_WORK: Duration = Duration::from_millis(250);
        self.dispose(gpu, || {
            let is_closed = |label: &Label| {
                (label.is_closed.as_ref()).is_some_and(|it| it.load(Ordering::Relaxed))
            };
            // Look before reclaiming, since a buffer that goes meanwhile may leave its pool.
            let is_done = || {
                let has_buffers = self.bytes(|it| it.kind == Kind::Buffer && is_closed(it)) > 0;
                self.reclaim_only(is_closed) && !has_buffers && !self.stalls.holds_closed_context()
            };
            if !wait_until(WAIT_FOR_WORK, is_done) {
                log_at!(Debug, "a dropped context stays open until a later reclaim");
            }
        });
    }

    /// Runs `allocate`, and again after releasing what can be if memory ran out. That includes
    /// waiting for the dropped buffers of `gpu`.
    #[inline]
    pub(crate) fn retry_when_full<T>(
        &self,
        gpu: usize,
        mut allocate: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        // A loop, so that there is one call to inline.
        let mut is_first = true;
        loop {
            match allocate() {
                Err(error) if is_first && self.make_room(&error, gpu) => is_first = false,
                result => return result,
            }
        }
    }

    #[cold]
    fn make_room(&self, error: &Error, gpu: usize) -> bool {
        const WAIT_FOR_BUFFERS: Duration = Duration::from_secs(5);
        let is_full = error.kind() == ErrorKind::OutOfMemory;
        if is_full {
            let is_buffer = |it: &Label| it.kind == Kind::Buffer && it.gpu == gpu;
            self.drain(WAIT_FOR_BUFFERS, is_buffer);
            self.reclaim();
        }
        is_full
    }
}
