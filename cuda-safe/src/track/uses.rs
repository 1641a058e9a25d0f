//! An allocation's record of the work pending on it.

use std::ops::Range;

use smallvec::SmallVec;

use super::spans::Spans;

/// What the record needs to know of a stream.
pub(crate) trait Ordered: Clone {
    fn is_same(&self, other: &Self) -> bool;
    fn is_known_done(&self, operation: u64) -> bool;
}

/// What an operation does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// Needs it alive, but is ordered by other means.
    Hold,
}

impl Access {
    pub(crate) fn of(writes: bool) -> Self {
        if writes { Self::Write } else { Self::Read }
    }

    /// Whether the two must be ordered, where they meet.
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        let both = [self, other];
        both.contains(&Self::Write) && !both.contains(&Self::Hold)
    }
}

/// Operations to wait for, one for each stream.
pub(crate) type Pending<S> = SmallVec<[(S, u64); 2]>;

/// The last read and last write on *each* stream: one shared "last reader" would lose the first
/// of two. Entries only ever advance, so threads that use disjoint parts cannot erase each other.
pub(crate) struct Uses<S> {
    entries: SmallVec<[Entry<S>; 1]>,
}

struct Entry<S> {
    stream: S,
    /// The operation that allocates it in stream order: every use comes after.
    created: u64,
    read: Spans,
    written: Spans,
    last: u64,
}

impl<S: Clone> Entry<S> {
    #[inline]
    fn new(stream: &S, created: u64) -> Self {
        Self {
            stream: stream.clone(),
            created,
            read: Spans::default(),
            written: Spans::default(),
            last: created,
        }
    }
}

impl<S> Default for Uses<S> {
    fn default() -> Self {
        Self {
            entries: SmallVec::new(),
        }
    }
}

impl<S: Ordered> Uses<S> {
    /// The record of memory that `operation` allocates.
    #[inline]
    pub(crate) fn created_by(stream: &S, operation: u64) -> Self {
        Self {
            entries: SmallVec::from_buf([Entry::new(stream, operation)]),
        }
    }

    #[inline]
    pub(crate) fn record(
        &mut self,
        stream: &S,
        operation: u64,
        access: Access,
        bytes: &Range<usize>,
    ) {
        let index = self
            .entries
            .iter()
            .position(|entry| entry.stream.is_same(stream));
        let index = index.unwrap_or_else(|| {
            self.entries
                .retain(|entry| !entry.stream.is_known_done(entry.last));
            self.entries.push(Entry::new(stream, 0));
            self.entries.len() - 1
        });
        let entry = &mut self.entries[index];
        entry.last = entry.last.max(operation);
        let is_done = |operation| stream.is_known_done(operation);
        match access {
            Access::Read => entry.read.add(operation, bytes, is_done),
            Access::Write => entry.written.add(operation, bytes, is_done),
            Access::Hold => {}
        }
    }

    /// What must finish before `access` to `bytes` on `stream`, or on the host if there is none.
    #[inline]
    pub(crate) fn conflicts(
        &self,
        stream: Option<&S>,
        access: Access,
        bytes: &Range<usize>,
    ) -> Pending<S> {
        let mut pending = Pending::new();
        for entry in &self.entries {
            if stream.is_some_and(|stream| stream.is_same(&entry.stream)) {
                continue;
            }
            let operation = entry.created.max(match access {
                Access::Hold => 0,
                Access::Read => entry.written.operation_over(bytes),
                Access::Write => entry
                    .written
                    .operation_over(bytes)
                    .max(entry.read.operation_over(bytes)),
            });
            if !entry.stream.is_known_done(operation) {
                pending.push((entry.stream.clone(), operation));
            }
        }
        pending
    }

    /// The stream, if there is just one.
    #[inline]
    pub(crate) fn only_stream(&self) -> Option<&S> {
        match &self.entries[..] {
            [entry] => Some(&entry.stream),
            _ => None,
        }
    }

    /// Each stream's last operation, finished or not.
    #[inline]
    pub(crate) fn last_operations(&self) -> impl ExactSizeIterator<Item = (&S, u64)> + Clone {
        self.entries.iter().map(|entry| (&entry.stream, entry.last))
    }
}
