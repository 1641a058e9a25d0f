//! The threads that fill and drain staging memory together.
//!
//! One core copies at a fraction of the link's rate. So the calling thread opens chunks, and it and
//! any helpers claim pieces of them. Helpers never call the driver, and the caller never waits for
//! one to arrive: a move finishes even if none does.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use cuda_safe::internal::Backoff;
use rayon_core::ThreadPool;

use super::copy::copy;
use super::memory::{HUGE_PAGE, advise_huge_pages, is_untouched};
use super::narrow::Narrowing;
use super::threads::{ThreadLimit, pool};
use crate::error::{Error, Result};
use crate::plan::{BatchLayout, Chunks, CopyPlan, HostCopyConfig, Packed, Segment, Stores, Target};

/// A helper that finds nothing to do for this long leaves, so a stalled move holds no thread.
const HELPER_TIMEOUT: Duration = Duration::from_micros(500);
/// Each helper wakes others in turn, so the caller pays for two wake-ups, not for all.
const FAN_OUT: usize = 2;
const CLOSED: usize = usize::MAX;

/// How to copy `plans` with at most `threads`: into staging memory if `is_upload`, and
/// otherwise into their destinations on the host. New pages among those are made huge.
pub(crate) fn configure(
    plans: &[CopyPlan],
    threads: &ThreadLimit,
    is_upload: bool,
) -> HostCopyConfig {
    // Below this, asking the system costs more than its answer gains.
    const WORTH_ASKING: usize = 16 << 20;
    let bytes = BatchLayout::bytes_of(plans);
    let is_new =
        |largest: &CopyPlan| is_untouched(largest.whole().addresses(largest.bytes() / 2).0);
    let largest = || plans.iter().max_by_key(|plan| plan.bytes());
    let target = match is_upload {
        true => Target::Staging,
        false if bytes >= WORTH_ASKING && largest().is_some_and(is_new) => Target::NewPages,
        false => Target::UsedPages,
    };
    for plan in plans
        .iter()
        .filter(|it| target == Target::NewPages && it.is_flat())
    {
        advise_huge_pages(
            ptr::with_exposed_provenance_mut(plan.dst as usize),
            plan.run,
        );
    }
    HostCopyConfig::new(bytes, threads.usable(), target)
}

/// The host's share of one move. Dropping it waits for the pieces that are being copied.
pub(crate) struct HostCopyJob(Arc<Shared>);

/// What the caller and its helpers share. Pieces are claimed in order, each once.
struct Shared {
    batch: BatchLayout,
    chunks: Chunks,
    /// The bytes that a thread claims at a time, a divisor of the chunk size.
    piece: usize,
    stores: Stores,
    narrowing: Option<Arc<Narrowing>>,
    /// Pieces below this may be claimed.
    opened: AtomicUsize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    /// Pieces not yet copied, in each cell.
    unfinished: [AtomicUsize; HostCopyConfig::DEEPEST],
    pool: Option<&'static ThreadPool>,
    helpers_wanted: AtomicUsize,
    helpers_at_work: AtomicUsize,
    enough_helpers: usize,
}

impl HostCopyJob {
    pub(crate) fn new(
        plans: &[CopyPlan],
        packed: Packed,
        chunks: &Chunks,
        config: &HostCopyConfig,
        narrowing: Option<&Arc<Narrowing>>,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            // First, as starting the threads takes memory that the batch's check must not count on.
            pool: (config.threads > 1)
                .then(|| pool(config.most_threads))
                .flatten(),
            batch: BatchLayout::new(plans, packed)?,
            chunks: chunks.clone(),
            piece: config.piece.min(chunks.size()),
            stores: config.stores,
            narrowing: narrowing.cloned(),
            opened: AtomicUsize::new(0),
            claimed: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            unfinished: Default::default(),
            helpers_wanted: AtomicUsize::new(config.threads - 1),
            helpers_at_work: AtomicUsize::new(0),
            enough_helpers: config.enough_helpers,
        })))
    }

    /// Lets the threads copy the next chunk. Its cell's last chunk must be finished.
    ///
    /// # Safety
    ///
    /// Until the chunk is finished or the job is dropped, its cell and its part of the tensors must
    /// be valid host memory, free of conflicting access.
    pub(crate) unsafe fn open(&self, chunk: usize) {
        let (job, window) = (&self.0, self.0.chunks.window(chunk));
        job.unfinished[job.chunks.cell(chunk)].store(window.len().div_ceil(job.piece), Relaxed);
        job.opened.store(window.end.div_ceil(job.piece), Release);
        job.wake_helpers(FAN_OUT);
    }

    /// Wakes every helper, for a caller that has time to spare before it can open a chunk.
    pub(crate) fn wake_all(&self) {
        self.0.wake_helpers(self.0.helpers_wanted.load(Relaxed));
    }

    /// Whether an open chunk has been copied.
    pub(crate) fn has_finished(&self, chunk: usize) -> bool {
        self.0.unfinished[self.0.chunks.cell(chunk)].load(Acquire) == 0
    }

    /// Copies one piece on this thread, if any is open and the helpers are not enough.
    pub(crate) fn copy_a_piece(&self) -> bool {
        self.0.helpers_at_work.load(Relaxed) < self.0.enough_helpers && self.0.copy_a_piece()
    }
}

impl Drop for HostCopyJob {
    fn drop(&mut self) {
        let claimed = self.0.claimed.swap(CLOSED, AcqRel);
        let is_finished = || Ok::<_, Error>(self.0.finished.load(Acquire) >= claimed);
        let _ = Backoff::default().awake().until(is_finished);
    }
}

impl Shared {
    fn copy_a_piece(&self) -> bool {
        let claim = |next| (next < self.opened.load(Acquire)).then(|| next + 1);
        let Ok(piece) = self.claimed.fetch_update(AcqRel, Acquire, claim) else {
            return false;
        };
        let start = piece * self.piece;
        let chunk = start / self.chunks.size();
        let window = self.chunks.window(chunk);
        let staging = self.chunks.staging(chunk) + (start - window.start) as u64;
        let positions = start..window.end.min(start + self.piece);
        let segments = self.batch.segments(positions, staging);
        for segment in segments.flat_map(|it| self.own_page_first(it)) {
            // SAFETY: the promise made to `open`; each piece is claimed once, and the job's drop
            // waits for it. A piece is a power of two, so it holds whole elements.
            unsafe {
                match &self.narrowing {
                    Some(narrowing) => narrowing.copy(&segment, self.stores),
                    None => copy(&segment, self.stores),
                }
            }
        }
        self.unfinished[self.chunks.cell(chunk)].fetch_sub(1, Release);
        self.finished.fetch_add(1, Release);
        true
    }

    /// A piece of new pages may start inside the huge page that the piece before it is faulting
    /// in. Each thread begins with the next page, so that no two clear the same one.
    fn own_page_first<'a>(&self, segment: Segment<'a>) -> impl Iterator<Item = Segment<'a>> {
        let Range { start, end } = segment.positions;
        let head = match self.piece >= HUGE_PAGE && segment.is_flat() {
            true => segment.addresses(start).0.wrapping_neg() as usize % HUGE_PAGE,
            false => 0,
        };
        let boundary = end.min(start + head);
        let parts = [boundary..end, start..boundary]
            .into_iter()
            .filter(|it| !it.is_empty());
        parts.map(move |positions| Segment {
            positions,
            ..segment
        })
    }

    fn wake_helpers(self: &Arc<Self>, count: usize) {
        let Some(pool) = self.pool else { return };
        for _ in 0..count {
            let take_one = |wanted: usize| wanted.checked_sub(1).filter(|_| !self.is_all_claimed());
            if (self.helpers_wanted.fetch_update(Relaxed, Relaxed, take_one)).is_err() {
                return;
            }
            let job = Arc::clone(self);
            pool.spawn(move || job.help());
        }
    }

    fn help(self: Arc<Self>) {
        self.helpers_at_work.fetch_add(1, Relaxed);
        if self.claimed.load(Relaxed) < self.opened.load(Relaxed) {
            self.wake_helpers(FAN_OUT);
        }
        let did_copy = || Ok::<_, Error>(self.is_all_claimed() || self.copy_a_piece());
        let backoff = || Backoff::default().spinning().timeout(HELPER_TIMEOUT);
        while !self.is_all_claimed() && matches!(backoff().until(did_copy), Ok(true)) {}
        self.helpers_at_work.fetch_sub(1, Relaxed);
        self.helpers_wanted.fetch_add(1, Relaxed);
    }

    fn is_all_claimed(&self) -> bool {
        self.claimed.load(Relaxed) >= self.batch.bytes().div_ceil(self.piece)
    }
}
