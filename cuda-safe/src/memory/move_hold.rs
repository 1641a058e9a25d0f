//! Keeping registered whatever a move may have found so, even if it was pinned after the move began.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use super::registry::Hold;
use crate::cuda::Cuda;
use crate::error::{Result, log_failure};
use crate::process::{self, lock};
use crate::stream::Fence;

/// Every [`MoveHold`], by its address.
static MOVES: Mutex<BTreeMap<usize, Weak<MoveHold>>> = Mutex::new(BTreeMap::new());

/// Holds every piece that meets a move's host memory, now or later.
pub struct MoveHold {
    cuda: Cuda,
    extents: SmallVec<[Range<u64>; 1]>,
    /// [`Hold::changes`] at the start.
    changes: usize,
    holds: Mutex<SmallVec<[Hold; 1]>>,
}

impl MoveHold {
    /// Make it before asking the driver what lies at `extents`.
    pub fn new(cuda: Cuda, extents: impl Iterator<Item = Range<u64>>) -> Result<Arc<Self>> {
        process::may_call_driver()?;
        let this = Arc::new(Self {
            cuda,
            extents: extents.collect(),
            changes: Hold::changes(),
            holds: Mutex::default(),
        });
        // Listed first, so that either this sees a new piece or its maker sees this.
        lock(&MOVES).insert(Arc::as_ptr(&this).addr(), Arc::downgrade(&this));
        if Hold::is_needed() {
            this.extend(&(0..u64::MAX))?;
        }
        Ok(this)
    }

    /// Lets every move hold the new piece at `range`. Its maker calls this before letting go of it.
    pub(super) fn extend_all(cuda: Cuda, range: &Range<u64>) -> Result<()> {
        // Outside the lock, which the last handle's drop takes.
        let moves: Vec<_> = lock(&MOVES).values().filter_map(Weak::upgrade).collect();
        (moves.iter().filter(|it| it.cuda == cuda)).try_for_each(|it| it.extend(range))
    }

    fn extend(&self, within: &Range<u64>) -> Result<()> {
        let mut hold = Hold::new(self.cuda);
        (self.extents.iter())
            .map(|it| it.start.max(within.start)..it.end.min(within.end))
            .filter(|it| !it.is_empty())
            .try_for_each(|it| hold.extend(&it))?;
        if !hold.is_empty() {
            lock(&self.holds).push(hold);
        }
        Ok(())
    }

    /// Whether any memory has been pinned or unpinned since the move began.
    pub fn have_pins_changed(&self) -> bool {
        Hold::changes() != self.changes
    }

    /// Keeps the memory registered until `fence` is over, also once this is dropped.
    pub fn until_fence(&self, fence: &Fence) {
        // The move may have used a piece whose maker has yet to call `extend_all`.
        if self.have_pins_changed() {
            log_failure("holding pinned memory", self.extend(&(0..u64::MAX)));
        }
        if lock(&self.holds).is_empty() {
            return;
        }
        let points = fence.points();
        for hold in lock(&self.holds).iter() {
            (points.as_ref()).map_or_else(|| hold.leak(), |points| hold.until(points));
        }
    }
}

impl Drop for MoveHold {
    fn drop(&mut self) {
        if !process::is_forked() {
            lock(&MOVES).remove(&ptr::from_ref(self).addr());
        }
    }
}
