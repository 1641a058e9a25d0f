//! A stream's count of operations, and the events that mark points in it.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sync::Mutex;
use crate::sync::atomic::AtomicU64;

/// An event that fires only after every operation numbered up to `covers`.
#[derive(Clone)]
pub(crate) struct Mark<E> {
    pub(crate) covers: u64,
    pub(crate) event: E,
}

/// The operations of one stream, numbered from 1.
///
/// An operation gets its number after its driver call returns, and a mark reads the count before
/// it records. So a mark never claims an operation that the driver queued behind it.
pub(crate) struct Timeline<E> {
    issued: AtomicU64,
    marked: AtomicU64,
    done: AtomicU64,
    /// Every operation up to here is marked, is done, or touches no buffer.
    settled: AtomicU64,
    /// The newest operation on memory that the host can ask for.
    host_access: AtomicU64,
    /// Sorted by `covers`.
    marks: Mutex<VecDeque<Mark<E>>>,
}

impl<E: Clone> Timeline<E> {
    pub(crate) fn new() -> Self {
        Self {
            issued: AtomicU64::new(0),
            marked: AtomicU64::new(0),
            done: AtomicU64::new(0),
            settled: AtomicU64::new(0),
            host_access: AtomicU64::new(0),
            marks: Mutex::new(VecDeque::new()),
        }
    }

    /// Numbers an operation that the driver has just queued.
    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.issued.fetch_add(1, AcqRel) + 1
    }

    /// The newest operation's number.
    #[inline]
    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(Acquire)
    }

    #[inline]
    pub(crate) fn is_known_done(&self, operation: u64) -> bool {
        operation <= self.done.load(Acquire)
    }

    /// Whether some unfinished operation has no mark behind it yet.
    #[inline]
    pub(crate) fn has_unmarked(&self) -> bool {
        self.is_unmarked(self.issued())
    }

    /// Whether such an operation may touch a buffer, and so be waited for by another stream.
    #[inline]
    pub(crate) fn has_unmarked_access(&self) -> bool {
        self.is_unsettled(self.issued())
    }

    /// Whether such an operation touches memory that the host can ask for.
    #[inline]
    pub(crate) fn has_unmarked_host_access(&self) -> bool {
        self.is_unmarked(self.host_access.load(Acquire))
    }

    pub(crate) fn note_host_access(&self, operation: u64) {
        self.host_access.fetch_max(operation, AcqRel);
    }

    /// Notes that `operation` touches no buffer.
    pub(crate) fn note_no_access(&self, operation: u64) {
        if !self.is_unsettled(operation - 1) {
            self.settled.fetch_max(operation, AcqRel);
        }
    }

    #[inline]
    fn is_unmarked(&self, operation: u64) -> bool {
        operation > self.marked.load(Acquire) && !self.is_known_done(operation)
    }

    #[inline]
    fn is_unsettled(&self, operation: u64) -> bool {
        operation > self.settled.load(Acquire) && self.is_unmarked(operation)
    }

    /// Notes that the host has seen everything up to `operation` finish.
    pub(crate) fn note_done(&self, operation: u64) {
        if self.done.fetch_max(operation, AcqRel) < operation {
            let mut marks = self.marks();
            let passed = marks.partition_point(|mark| mark.covers <= operation);
            marks.drain(..passed);
        }
    }

    /// The earliest mark behind `operation`.
    pub(crate) fn mark_behind(&self, operation: u64) -> Option<Mark<E>> {
        let marks = self.marks();
        marks
            .get(marks.partition_point(|mark| mark.covers < operation))
            .cloned()
    }

    /// The oldest mark, if more than `keep` are held.
    pub(crate) fn surplus_mark(&self, keep: usize) -> Option<Mark<E>> {
        let marks = self.marks();
        marks.front().filter(|_| marks.len() > keep).cloned()
    }

    /// Marks the present. `record` runs outside the lock, because a full stream blocks it.
    pub(crate) fn mark<X>(&self, record: impl FnOnce() -> Result<E, X>) -> Result<Mark<E>, X> {
        let covers = self.issued();
        let mark = Mark {
            covers,
            event: record()?,
        };
        let mut marks = self.marks();
        // Else `note_done` has been by, and nothing would remove the mark.
        if !self.is_known_done(covers) {
            let place = marks.partition_point(|earlier| earlier.covers <= covers);
            marks.insert(place, mark.clone());
        }
        self.marked.fetch_max(covers, AcqRel);
        Ok(mark)
    }

    fn marks(&self) -> impl DerefMut<Target = VecDeque<Mark<E>>> {
        self.marks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::Timeline;

    /// Such a mark could never be pruned, and the thread that tried would spin for ever.
    #[test]
    fn a_mark_overtaken_by_another_threads_wait_is_not_kept() {
        let timeline = Timeline::new();
        let operation = timeline.number();
        let mark = timeline.mark(|| {
            timeline.note_done(operation);
            Ok::<_, ()>(())
        });
        assert_eq!(mark.unwrap().covers, operation);
        assert!(timeline.surplus_mark(0).is_none());
    }
}
