//! What the tracking needs to know of an operation.

use std::ops::Range;

use super::{Access, Usage};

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

    pub(crate) fn is_stall(self) -> bool {
        matches!(self, Self::Stall | Self::FlagKernel)
    }
}
