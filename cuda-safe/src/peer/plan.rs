//! Deciding how to change which devices may reach an owner's memory. No driver call here.

use std::collections::BTreeSet;

use crate::error::{Error, ErrorKind};

/// A change to the set of devices that may reach an owner's memory. Each list holds sorted
/// ordinals, and never the owner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerPlan {
    /// Who has access afterwards.
    pub target: Vec<usize>,
    /// Who gains it.
    pub add: Vec<usize>,
    /// Who loses it.
    pub remove: Vec<usize>,
}

/// Devices that were to get access to an owner's memory, but cannot reach it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "GPUs {accessors:?} cannot reach the memory of GPU {owner}; leave them out, or copy through the host"
)]
#[non_exhaustive]
pub struct UnreachablePeers {
    /// The device that holds the memory.
    pub owner: usize,
    /// Every requested device that cannot reach it, sorted.
    pub accessors: Vec<usize>,
}

impl From<UnreachablePeers> for Error {
    fn from(unreachable: UnreachablePeers) -> Self {
        Self::new(ErrorKind::PeerUnreachable, unreachable.to_string())
    }
}

/// Plans the change from the `current` to the `requested` accessors of `owner`'s memory.
///
/// Repeats and the owner itself are ignored. `can_access(accessor, owner)` is asked once for each
/// device that is to gain access.
///
/// ```
/// let plan = cuda_safe::plan_peer_access(1, [0], [1, 3, 2, 2], |_, _| true).unwrap();
/// assert_eq!((plan.add, plan.remove), (vec![2, 3], vec![0]));
/// ```
pub fn plan_peer_access(
    owner: usize,
    current: impl IntoIterator<Item = usize>,
    requested: impl IntoIterator<Item = usize>,
    mut can_access: impl FnMut(usize, usize) -> bool,
) -> Result<PeerPlan, UnreachablePeers> {
    let current: BTreeSet<usize> = current.into_iter().filter(|&peer| peer != owner).collect();
    let target: BTreeSet<usize> = requested
        .into_iter()
        .filter(|&peer| peer != owner)
        .collect();
    let add: Vec<usize> = target.difference(&current).copied().collect();
    let accessors: Vec<usize> = add
        .iter()
        .copied()
        .filter(|&peer| !can_access(peer, owner))
        .collect();
    if !accessors.is_empty() {
        return Err(UnreachablePeers { owner, accessors });
    }
    let remove = current.difference(&target).copied().collect();
    Ok(PeerPlan {
        target: target.into_iter().collect(),
        add,
        remove,
    })
}
