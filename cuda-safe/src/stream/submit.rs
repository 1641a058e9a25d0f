//! The one path by which tracked work reaches a stream.

use std::ops::Range;

use super::{StreamRef, ensure_not_capturing};
use crate::error::{Result, log_failure};
use crate::process;
use crate::track::{Access, BorrowedGraphs, Usage, WHOLE_GRAPH};

/// One resource that an operation uses.
pub struct Operand<'a> {
    pub(crate) usage: &'a Usage,
    pub(crate) access: Access,
    pub(crate) bytes: Range<usize>,
    /// Pinned or managed memory, which the host may ask for at any time.
    pub(crate) is_on_host: bool,
    /// Another library's for the length of a call, so no graph can keep it.
    pub(crate) is_lent: bool,
}

impl<'a> Operand<'a> {
    /// Keeps a resource alive, and orders nothing.
    pub(crate) fn hold(usage: &'a Usage) -> Self {
        Self {
            usage,
            access: Access::Hold,
            bytes: 0..0,
            is_on_host: false,
            is_lent: false,
        }
    }
}

/// How long an operation can hold its stream up, which decides where marks go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WorkKind {
    /// Not for long: no mark.
    Light,
    /// For as long as it likes, as a kernel may: a mark before if the host may wait for earlier work.
    Unknown,
    /// A write to a flag: a mark before, for whoever sees it. It touches no buffer.
    Signal,
    /// Long enough to spoil overlap: a mark on each side.
    Heavy,
    /// Until someone else acts: a mark before, as one behind it could deadlock. It touches no buffer.
    Stall,
    /// A kernel that is given a flag, so may wait or signal: a `Stall` that also touches buffers.
    FlagKernel,
}

impl WorkKind {
    pub(crate) fn of_bytes(bytes: usize) -> Self {
        if bytes >= 1 << 20 {
            Self::Heavy
        } else {
            Self::Light
        }
    }

    /// The kind of a graph of this kind, once it also has work of the kind `part`.
    pub(crate) fn with_part(self, part: Self) -> Self {
        if self.is_stall() || part.is_stall() {
            Self::FlagKernel
        } else if part == Self::Signal {
            Self::Heavy
        } else {
            self
        }
    }

    fn is_stall(self) -> bool {
        matches!(self, Self::Stall | Self::FlagKernel)
    }
}

impl StreamRef {
    /// Orders the stream after what conflicts with `operands`, runs `enqueue`, and records it. In a
    /// capture of ours, that record is the graph's.
    #[inline]
    pub(crate) fn submit_tracked<'a, R>(
        &self,
        operands: &[Operand<'a>],
        kind: WorkKind,
        enqueue: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        if let Some(capture) = &self.tracked.capture {
            return capture.add(&self.tracked, operands, kind, enqueue);
        }
        self.ensure_trackable()?;
        let mut graphs = BorrowedGraphs::default();
        for it in operands {
            graphs.extend(it.usage, it.access, &it.bytes);
        }
        self.submit_between(&graphs, operands, kind, enqueue)
    }

    /// The rest of [`submit_tracked`](Self::submit_tracked), between two launches of `graphs`.
    #[inline]
    pub(crate) fn submit_between<R>(
        &self,
        graphs: &BorrowedGraphs,
        operands: &[Operand<'_>],
        kind: WorkKind,
        enqueue: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let stream = &self.tracked;
        for it in operands {
            it.usage.order(stream, it.access, &it.bytes)?;
        }
        for usage in graphs.usages() {
            usage.order(stream, Access::Read, &WHOLE_GRAPH)?;
        }
        self.numbered(kind, enqueue, |operation| {
            for usage in graphs.usages() {
                usage.record(stream, operation, Access::Read, &WHOLE_GRAPH);
            }
            for it in operands {
                it.usage.record(stream, operation, it.access, &it.bytes);
                if it.is_on_host {
                    stream.timeline.note_host_access(operation);
                }
            }
        })
    }

    /// Runs `enqueue` and hands its number to `record`, even if it fails or unwinds, since it may
    /// have queued part of its work by then.
    #[inline]
    pub(crate) fn numbered<R>(
        &self,
        kind: WorkKind,
        enqueue: impl FnOnce() -> Result<R>,
        record: impl FnMut(u64),
    ) -> Result<R> {
        match kind {
            WorkKind::Light => {}
            WorkKind::Unknown => self.tracked.mark_host_accesses()?,
            _ => self.tracked.mark_accesses()?,
        }
        if kind.is_stall() {
            self.tracked.begin_stall();
        }
        let _numbering = Numbering {
            stream: self,
            kind,
            record,
        };
        let queued = enqueue();
        if !self.tracked.is_owned() {
            self.refuse_late_capture()?;
        }
        queued
    }

    /// Fails on a stream that is being captured. Another library's graph replays its work at any
    /// later time, which no record could describe.
    #[inline]
    pub(crate) fn ensure_trackable(&self) -> Result<()> {
        process::may_call_driver()?;
        if self.tracked.is_owned() {
            Ok(())
        } else {
            ensure_not_capturing(self)
        }
    }
}

/// Numbers and records an operation when dropped, so also if queuing it unwinds.
struct Numbering<'a, F: FnMut(u64)> {
    stream: &'a StreamRef,
    kind: WorkKind,
    record: F,
}

impl<F: FnMut(u64)> Drop for Numbering<'_, F> {
    #[inline]
    fn drop(&mut self) {
        let stream = &self.stream.tracked;
        let operation = stream.timeline.number();
        if !stream.is_owned() {
            // This is the last chance to learn when the work ends.
            let settled = stream.mark_if_unmarked().or_else(|_| stream.synchronize());
            log_failure("tracking work on a borrowed stream", settled);
        } else if matches!(self.kind, WorkKind::Heavy | WorkKind::FlagKernel) {
            log_failure("marking long work", stream.mark_if_unmarked());
        }
        if matches!(self.kind, WorkKind::Signal | WorkKind::Stall) {
            stream.timeline.note_no_access(operation);
        }
        (self.record)(operation);
        if self.kind.is_stall() {
            stream.end_stall(operation);
        }
    }
}
