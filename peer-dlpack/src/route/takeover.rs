//! Whether to make another library's copy in its place. No driver call here.

use super::Memory;

/// Below this, a copy between the host and a GPU costs only the driver's latency.
pub const SMALLEST_TAKEN: usize = 1 << 20;

/// What is known of peer access for one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    Works,
    /// There is none, so the driver stages the copy itself.
    Missing,
    /// It is advertised, and fails its proof.
    Broken,
    /// The proof is late or could not be made, or the staged route was asked for.
    Undecided,
    /// It works for plain memory. The copy's pool cannot be tested until its library opens it.
    ClosedPool,
}

/// The link that a copy crosses.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Crossing {
    /// Between a GPU and this much host memory of this kind.
    Host(Memory, usize),
    Peers(Finding),
}

/// Who makes a copy that another library is about to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// The library: its copy is right, and ours is not known to be faster.
    Leave,
    /// We do.
    Take,
}

impl Takeover {
    /// For a copy on streams that are being captured into a graph, or are not.
    pub(crate) fn decide(crossing: Crossing, is_capturing: bool) -> Self {
        use Finding::*;
        match (crossing, is_capturing) {
            (Crossing::Host(Memory::Pageable, SMALLEST_TAKEN..), false) => Self::Take,
            (Crossing::Host(..) | Crossing::Peers(Works | Missing), _) => Self::Leave,
            (Crossing::Peers(Broken | Undecided | ClosedPool), _) => Self::Take,
        }
    }
}
