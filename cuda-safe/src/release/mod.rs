//! Deferred release: "drop this once these points have passed".
//!
//! Each driver has one [`ReleaseQueue`], and everything that cannot be released where it is dropped
//! becomes an entry of it. One thread, which ends soon after the last entry, polls their points and
//! runs them. It never sleeps on an event, so a stalled stream holds up no other stream's entries.
//! A call that needs the memory back polls and runs entries itself, and does not rely on the thread.
//!
//! `collect` runs what is ready, `settle` also waits for what is running, `drain` for what is still
//! pending, and `reclaim` runs the blocking entries.
//!
//! `entries` is the data structure, with no driver and no thread. `blocking` handles the
//! destructors that wait for the whole GPU, and `stalls` knows when those could deadlock.

mod blocking;
mod entries;
#[cfg(all(test, loom))]
mod loom_tests;
mod stalls;

use std::cell::Cell;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use cuda_sys_lazy::Driver;

pub(crate) use self::entries::Points;
use self::entries::{Entries, Entry};
pub use self::entries::{Kind, Label, Point, Position};
pub(crate) use self::stalls::{Stallable, Stalls};
use crate::capture_mode::relaxed;
use crate::error::{Error, Result};
use crate::wait::{Backoff, wait_until};
use crate::{log_at, process};

/// How long the thread outlives its last entry, so that a run of moves starts only one.
const LINGER: Duration = Duration::from_millis(100);

thread_local! {
    /// How many entries this thread is running, each within the last.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread is running an entry, and so holds up the others.
pub fn is_in_entry() -> bool {
    DEPTH.get() > 0
}

/// Whether this thread's entry runs within another, and so must run no foreign code.
pub(crate) fn is_in_nested_entry() -> bool {
    DEPTH.get() > 1
}

/// The last kind that this thread may run or wait for. Once the exit has begun no thread of ours
/// works, and an entry runs no foreign code, which could recurse.
fn last_kind() -> Kind {
    match (process::is_exiting(), is_in_entry()) {
        (true, _) => Kind::Tensor,
        (false, true) => Kind::Export,
        (false, false) => Kind::Owner,
    }
}

/// Everything of one driver that was dropped but is not yet released.
pub struct ReleaseQueue {
    driver: Driver,
    entries: Entries,
    /// The threads that are polling. Each may hold the last reference to a point's context.
    polling: AtomicUsize,
    pub(crate) stalls: Stalls,
}

impl ReleaseQueue {
    pub(crate) fn new(driver: Driver) -> Self {
        Self {
            driver,
            entries: Entries::default(),
            polling: AtomicUsize::new(0),
            stalls: Stalls::default(),
        }
    }

    /// Calls `release` once all of `points` have passed or failed, and never in a forked child.
    /// It makes no driver call and does not wait, except for a callback when no thread can start.
    pub(crate) fn defer(
        &'static self,
        label: Label,
        points: Points,
        release: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        if process::is_forked() {
            return mem::forget((points, release));
        }
        let is_callback = label.kind == Kind::Callback;
        if self.entries.push(label, points, Box::new(release))
            && let Err(error) = process::spawn("cuda-release", || self.serve())
        {
            log_at!(Warn, "the release thread did not start: {error}");
            // No later call would run a callback. Other entries wait for the next attempt.
            match is_callback && !process::in_host_function() {
                true => self.serve(),
                false => drop(self.entries.stop_thread(true)),
            }
        }
    }

    /// Runs a destructor that does not block: now, unless no driver call is defined here.
    #[inline]
    pub(crate) fn dispose(&'static self, gpu: usize, release: impl FnOnce() + Send + 'static) {
        if process::may_call_driver().is_ok() {
            return release();
        }
        let label = Label::new(Kind::Buffer, gpu, 0);
        self.defer(label, Points::new(), |_| release());
    }

    /// The bytes of all entries of this kind, which is zero only if there is none. It takes no lock.
    #[inline]
    pub fn total_bytes(&self, kind: Kind) -> usize {
        self.entries.total_bytes(kind)
    }

    /// The bytes of the entries that `counts` picks, among those that this thread may wait for.
    pub fn bytes(&self, counts: impl Fn(&Label) -> bool) -> usize {
        let can_end = |it: &Label| it.kind <= last_kind() && !(it.is_running && is_in_entry());
        self.entries.bytes(|label| can_end(label) && counts(label))
    }

    /// Whether another thread is running an entry of the kinds from `Buffer` to `last`.
    pub fn is_running(&self, last: Kind) -> bool {
        !is_in_entry() && self.entries.is_running(Kind::Buffer..=last)
    }

    /// Whether a flag wait or a host function of ours is pending, so that a wait may never end.
    pub fn is_stalled(&self) -> bool {
        !self.stalls.have_passed()
    }

    /// Polls, then runs on this thread the ready entries of the kinds from `Buffer` to `last`.
    /// Returns whether one was a callback.
    pub fn collect(&self, last: Kind) -> bool {
        // At exit the queue's own thread must leave the driver, though a caller may go on.
        let may_run = || last <= Kind::Export || !process::is_exiting();
        let mut ran_callback = false;
        if self.entries.needs_polling() && process::may_call_driver().is_ok() {
            relaxed(self.driver, || {
                self.polling.fetch_add(1, SeqCst);
                self.entries.poll();
                self.polling.fetch_sub(1, SeqCst);
                while may_run()
                    && let Some(entry) =
                        self.entries
                            .take((Kind::Buffer, 0), last.min(last_kind()), |_| true)
                {
                    ran_callback |= entry.label.kind == Kind::Callback;
                    self.run(entry);
                }
            });
        }
        ran_callback
    }

    /// Waits for the entries that `counts` picks, and for those that they defer in turn. Entries
    /// that other threads add meanwhile do not prolong it without end.
    pub fn drain(&self, timeout: Duration, counts: impl Fn(&Label) -> bool) {
        let wait_for_present = || {
            let newest = self.entries.newest();
            let is_due = |it: &Label| it.id <= newest && it.kind != Kind::Blocking && counts(it);
            wait_until(timeout, || {
                self.collect(Kind::Export);
                self.bytes(is_due) == 0
            })
        };
        // Twice, since an exported tensor waits for its consumer and then for the driver's free.
        let _ = wait_for_present() && wait_for_present();
    }

    /// Runs our own ready entries, and waits for those that another thread is running.
    pub(crate) fn settle(&self) {
        if self.entries.needs_polling() && process::may_call_driver().is_ok() {
            self.collect(Kind::Export);
            let is_polled = || !is_in_entry() && self.polling.load(SeqCst) > 0;
            let is_settled = || !is_polled() && !self.is_running(Kind::Export);
            wait_until(Duration::from_secs(1), is_settled);
        }
    }

    fn run(&self, entry: Entry) {
        let outer = DEPTH.replace(DEPTH.get() + 1);
        let release = |release| process::contain_panic("a deferred release or callback", release);
        self.entries.run(entry, release);
        DEPTH.set(outer);
    }

    /// The body of the queue's thread.
    fn serve(&self) {
        let (mut backoff, mut last_needed) = (Backoff::default(), Instant::now());
        while let Some(ran_callback) = process::delay_exit(|| self.collect(Kind::Owner)) {
            if self.entries.needs_polling() {
                last_needed = Instant::now();
            } else if last_needed.elapsed() > LINGER && self.entries.stop_thread(false) {
                return;
            }
            // Only callbacks shorten the pauses: each poll competes for the driver's locks.
            let _: Result<(), Error> = match ran_callback {
                true => backoff.progressed(),
                false => backoff.idle(),
            };
        }
    }
}
