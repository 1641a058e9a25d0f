//! The bounded pool of pinned staging memory, in slots of one size.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use cuda_safe::internal::{Backoff, Interrupt, StreamInfo};
use cuda_safe::{Context, PinnedBuffer, log_at};

use super::free_list::{FreeList, Lease};
use crate::error::{Error, Result};
use crate::host::HostMemory;

/// Larger copies are no faster, and make the pipeline slower to fill.
pub(crate) const LARGEST_SLOT: usize = 4 << 20;
/// So that several moves fit the limit side by side.
const FEWEST_SLOTS: usize = 16;
const LOWEST_LIMIT: usize = 64 << 10;
/// How long a move waits for a pinned slot. Their holders may be stalled, or be waiting for it.
const WAIT_FOR_SLOT: Duration = Duration::from_millis(250);
/// An upload waits for its stream's earlier ones once they hold this many slots. The driver's own
/// staging lets two small ones queue, and a stalled stream must not collect every slot.
const SLOTS_AHEAD: usize = 4;

/// How a move uses its slots, which says what earlier moves may still hold them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotUse {
    /// The call does not wait, so it may queue behind any stream's move.
    Queued,
    /// The call waits, so it never queues behind another stream, which might wait for its return.
    /// It moves so many bytes.
    Blocking(usize),
    /// It queues behind no other stream, and the host writes them first, so it has to wait for
    /// every earlier move.
    HostWrites,
}

/// Host memory that copies pass through.
pub(crate) enum Slot {
    Pinned(
        PinnedBuffer<u8>,
        #[expect(dead_code, reason = "only dropped")] Quota,
    ),
    /// No pinned memory could be had. The driver then stages each copy: slower, but right.
    Pageable(HostMemory, usize),
}

/// Bytes that count against the limit until dropped.
pub(crate) struct Quota(Arc<AtomicUsize>, usize);

impl Drop for Quota {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Slot {
    pub(crate) fn is_pinned(&self) -> bool {
        matches!(self, Self::Pinned(..))
    }

    pub(crate) fn address(&self) -> u64 {
        match self {
            Self::Pinned(buffer, _) => buffer.address(),
            Self::Pageable(memory, _) => memory.address(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Pinned(buffer, _) => buffer.len(),
            Self::Pageable(_, bytes) => *bytes,
        }
    }

    fn pageable(bytes: usize) -> Result<Self> {
        HostMemory::new(bytes).map(|memory| Self::Pageable(memory, bytes))
    }
}

/// The slots of one mover, which pins no more once `pinned` reaches `limit`. Both are atomics, so a
/// forked child can read them.
pub(crate) struct StagingPool {
    free: FreeList<Slot>,
    limit: AtomicUsize,
    pinned: Arc<AtomicUsize>,
    has_warned: AtomicBool,
}

impl StagingPool {
    pub(crate) fn new(limit: usize) -> Result<Self> {
        let pool = Self {
            free: FreeList::new(),
            limit: AtomicUsize::new(0),
            pinned: Arc::default(),
            has_warned: AtomicBool::new(false),
        };
        pool.set_limit(limit).map(|()| pool)
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(crate) fn pinned_bytes(&self) -> usize {
        self.pinned.load(Relaxed)
    }

    pub(crate) fn set_limit(&self, limit: usize) -> Result<()> {
        if limit < LOWEST_LIMIT {
            return Err(Error::argument(format!(
                "a pinned limit of {limit} bytes is too low; allow at least {LOWEST_LIMIT}"
            )));
        }
        self.limit.store(limit, Relaxed);
        Ok(())
    }

    /// Drops every idle slot.
    pub(crate) fn trim(&self) {
        self.free.remove_idle(0, |_| true);
    }

    /// At least one slot, and up to `wanted(slot size)`. They are idle, or busy with earlier moves
    /// on the stream `caller`. Only a queued move gets ones that other streams hold up.
    pub(crate) fn lease(
        &self,
        context: &Context,
        (caller, usage): (Option<StreamInfo>, SlotUse),
        interrupt: Interrupt<'_>,
        wanted: impl Fn(usize) -> usize,
    ) -> Result<Lease<'_, Slot>> {
        let bytes = 1 << (self.limit() / FEWEST_SLOTS).min(LARGEST_SLOT).ilog2();
        let (mut lease, wanted) = (self.free.lease(), wanted(bytes));
        let reuses_busy = |&caller: &StreamInfo| {
            usage != SlotUse::HostWrites || self.free.busy_on(caller) >= SLOTS_AHEAD
        };
        let caller = caller.filter(reuses_busy);
        let fits = |slot: &Slot| slot.bytes() == bytes;
        let take = || -> Result<bool> {
            // Drop what an earlier limit left, and pageable slots, so that pinning is tried again.
            let is_over_limit = self.pinned_bytes() > self.limit();
            let is_unwanted = |slot: &Slot| is_over_limit || !fits(slot) || !slot.is_pinned();
            let has_unpinned = self
                .free
                .remove_idle(0, is_unwanted)
                .iter()
                .any(Slot::is_pinned);
            if has_unpinned {
                context.device().cuda().reclaim()?;
            }
            while lease.values().len() < wanted && lease.take_ready(caller, fits) {}
            while lease.values().len() < wanted
                && let Some(quota) = self.reserve(bytes)
            {
                lease.push(self.pin(context, quota)?);
            }
            if lease.values().len() == 0 && usage == SlotUse::Queued {
                while lease.values().len() < wanted && lease.take_busy(fits) {}
            }
            Ok(lease.values().len() > 0)
        };
        let timeout = match usage {
            // Pageable slots lose it no more than a nanosecond for each byte.
            SlotUse::Blocking(bytes) => WAIT_FOR_SLOT.min(Duration::from_nanos(bytes as u64)),
            _ => WAIT_FOR_SLOT,
        };
        if !Backoff::new(interrupt).timeout(timeout).until(take)? {
            (0..wanted).try_for_each(|_| Slot::pageable(bytes).map(|slot| lease.push(slot)))?;
        }
        Ok(lease)
    }

    fn reserve(&self, bytes: usize) -> Option<Quota> {
        let grow = |pinned: usize| Some(pinned + bytes).filter(|&sum| sum <= self.limit());
        self.pinned.fetch_update(Relaxed, Relaxed, grow).ok()?;
        Some(Quota(Arc::clone(&self.pinned), bytes))
    }

    fn pin(&self, context: &Context, quota: Quota) -> Result<Slot> {
        match context.alloc_pinned(quota.1).map_err(Error::from) {
            Ok(buffer) => Ok(Slot::Pinned(buffer, quota)),
            Err(error) if error.is_fault() => Err(error),
            Err(error) => {
                if !self.has_warned.swap(true, Relaxed) {
                    log_at!(
                        Warn,
                        "pinning host memory failed, so moves stage through pageable memory, more slowly: {error}"
                    );
                }
                Slot::pageable(quota.1)
            }
        }
    }
}
