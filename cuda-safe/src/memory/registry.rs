//! The host memory that this crate has registered, and who holds each piece of it.
//!
//! The driver registers exact bytes, so neighbours may share a page, but it refuses an overlap and
//! keeps no count. So overlapping holders share pieces here. A piece owns its memory until it is
//! unregistered, which the release queue does once no holder is left.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use smallvec::SmallVec;

use super::pages::set_inherited;
use crate::cuda::Cuda;
use crate::error::{Result, log_failure, retry};
use crate::process::{self, lock};
use crate::raw::RawContext;
use crate::release::{Kind, Points, is_in_nested_entry};
use crate::stream::drop_on_queue;
use crate::wait::Backoff;

/// A driver, and a piece's first address.
type Key = (usize, u64);
/// What keeps a piece's memory valid.
pub(super) type Owner = Arc<Mutex<dyn Send>>;

/// No driver call is made, and no piece dropped, under this lock.
static PIECES: Mutex<BTreeMap<Key, Piece>> = Mutex::new(BTreeMap::new());
/// The length of [`PIECES`], so that a move need not look there while nothing is registered.
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// Written after [`COUNT`], so that whoever sees a change also sees its count.
static CHANGES: AtomicUsize = AtomicUsize::new(0);

struct Piece {
    end: u64,
    holders: usize,
    /// The driver is registering or unregistering it now.
    is_changing: bool,
    /// The release queue has an entry for it.
    is_queued: bool,
    is_inherited: bool,
    /// The last use on each stream.
    uses: Points,
    context: Arc<RawContext>,
    owner: Owner,
}

/// Keeps some pieces registered.
pub struct Hold {
    cuda: Cuda,
    pieces: SmallVec<[Range<u64>; 1]>,
}

fn key(cuda: Cuda, address: u64) -> Key {
    (ptr::from_ref(cuda.release_queue()).addr(), address)
}

fn meeting<'a>(
    pieces: &'a mut BTreeMap<Key, Piece>,
    cuda: Cuda,
    range: &Range<u64>,
) -> impl Iterator<Item = (u64, &'a mut Piece)> {
    let earlier = pieces.range_mut(key(cuda, 0)..key(cuda, range.end)).rev();
    earlier
        .map(|(&(_, start), piece)| (start, piece))
        .take_while(|(_, piece)| range.start < piece.end)
}

impl Hold {
    /// Holds nothing yet.
    pub(super) fn new(cuda: Cuda) -> Self {
        let pieces = SmallVec::new();
        Self { cuda, pieces }
    }

    /// Whether any driver has a piece.
    #[inline]
    pub(super) fn is_needed() -> bool {
        COUNT.load(Relaxed) > 0
    }

    /// Counts the pieces that have come or gone. Each outdates what the driver said of its memory.
    pub(super) fn changes() -> usize {
        CHANGES.load(Acquire)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Also holds the pieces that meet `range`, even those that wait to be unregistered.
    pub(super) fn extend(&mut self, range: &Range<u64>) -> Result<()> {
        process::may_call_driver()?;
        let hold = || {
            let mut pieces = lock(&PIECES);
            if meeting(&mut pieces, self.cuda, range).any(|(_, it)| it.is_changing) {
                return Ok(false);
            }
            for (start, piece) in meeting(&mut pieces, self.cuda, range) {
                piece.holders += 1;
                self.pieces.push(start..piece.end);
            }
            Ok(true)
        };
        Backoff::default().until(hold).map(drop)
    }

    /// Whether `range` meets any piece. A forked child has none.
    pub fn is_registered(cuda: Cuda, range: &Range<u64>) -> bool {
        Self::is_needed()
            && !process::is_forked()
            && meeting(&mut lock(&PIECES), cuda, range).next().is_some()
    }

    /// Whether `range` meets a piece that has no holder, and is not all of it.
    pub(super) fn is_split_by_dropped(cuda: Cuda, range: &Range<u64>) -> bool {
        meeting(&mut lock(&PIECES), cuda, range)
            .any(|(start, it)| it.holders == 0 && (range.start < start || it.end < range.end))
    }

    /// The first part of `range` that is not held.
    pub(super) fn first_gap(&self, range: &Range<u64>) -> Range<u64> {
        let mut start = range.start;
        while let Some(piece) = self.pieces.iter().find(|it| it.contains(&start)) {
            start = piece.end;
        }
        let later = self.pieces.iter().map(|it| it.start);
        start..later.filter(|&it| it > start).fold(range.end, u64::min)
    }

    /// Holds `range` as a new piece, if `register` succeeds. If another thread has taken part of the
    /// range meanwhile, it holds that thread's pieces instead. `register` must run no foreign code,
    /// which could wait for the piece.
    pub(super) fn add(
        &mut self,
        (context, owner): (&Arc<RawContext>, &Owner),
        range: &Range<u64>,
        is_inherited: bool,
        register: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (key, mut pieces) = (key(self.cuda, range.start), lock(&PIECES));
        if meeting(&mut pieces, self.cuda, range).next().is_some() {
            drop(pieces);
            return self.extend(range);
        }
        let piece = Piece {
            end: range.end,
            holders: 1,
            is_changing: true,
            is_queued: false,
            is_inherited,
            uses: Points::new(),
            context: Arc::clone(context),
            owner: Arc::clone(owner),
        };
        pieces.insert(key, piece);
        COUNT.fetch_add(1, Relaxed);
        CHANGES.fetch_add(1, Release);
        drop(pieces);
        register().inspect_err(|_| drop(remove(key)))?;
        if !is_inherited {
            set_inherited(range, false);
        }
        with_piece(key, |it| it.is_changing = false);
        self.pieces.push(range.clone());
        Ok(())
    }

    /// Keeps the pieces registered until `points` have passed, also once this is dropped.
    pub(super) fn until(&self, points: &Points) {
        for range in &self.pieces {
            let _replaced = with_piece(key(self.cuda, range.start), |piece| {
                let mut all = mem::take(&mut piece.uses);
                all.extend(points.iter().cloned());
                all.sort_unstable_by_key(|it| it.position());
                let last_on_streams = all.chunk_by(|a, b| a.position().0 == b.position().0);
                piece.uses = last_on_streams.flat_map(<[_]>::last).cloned().collect();
                all
            });
        }
    }

    /// Keeps the pieces registered for good, since the end of their use cannot be learnt.
    pub(super) fn leak(&self) {
        for range in &self.pieces {
            with_piece(key(self.cuda, range.start), |it| it.holders += 1);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        for range in self.pieces.drain(..).filter(|_| !process::is_forked()) {
            let key = key(self.cuda, range.start);
            let let_go = |piece: &mut Piece| {
                piece.holders -= 1;
                let is_due = piece.holders == 0 && !mem::replace(&mut piece.is_queued, true);
                is_due.then(|| (Arc::clone(&piece.context), piece.uses.clone()))
            };
            if let Some((context, uses)) = with_piece(key, let_go).flatten() {
                let place = (context.device.ordinal(), Arc::clone(&context.is_closed));
                let (queue, bytes) = (self.cuda.release_queue(), range.end - range.start);
                queue.defer_blocking(place, bytes as usize, uses, move || unregister(key));
            }
        }
    }
}

fn with_piece<R>(key: Key, function: impl FnOnce(&mut Piece) -> R) -> Option<R> {
    lock(&PIECES).get_mut(&key).map(function)
}

fn remove(key: Key) -> Option<Piece> {
    COUNT.fetch_sub(1, Relaxed);
    CHANGES.fetch_add(1, Release);
    lock(&PIECES).remove(&key)
}

/// Unregisters a piece and lets its memory go, unless it has a holder again.
fn unregister(key: Key) {
    let begin = |piece: &mut Piece| {
        (piece.is_queued, piece.is_changing) = (false, piece.holders == 0);
        let parts = || (Arc::clone(&piece.context), piece.uses.clone());
        piece.is_changing.then(parts)
    };
    let Some((context, uses)) = with_piece(key, begin).flatten() else {
        return;
    };
    let start = ptr::with_exposed_provenance_mut(key.1 as usize);
    // SAFETY: it was registered at this address, and every known use has ended.
    let call = || context.call(|driver| unsafe { driver.cuMemHostUnregister(start) });
    // A holder that came and went since the entry was queued may have added uses.
    let waited = uses.iter().try_for_each(|it| it.wait());
    match waited.and_then(|()| retry(call)) {
        // Memory that stays registered must stay allocated: a GPU would go on using its old pages.
        Err(error) if !error.ends_work() => {
            with_piece(key, |it| (it.holders, it.is_changing) = (1, false));
            log_failure::<()>("unregistering host memory", Err(error));
        }
        _ => {
            if let Some((end, false)) = with_piece(key, |it| (it.end, it.is_inherited)) {
                set_inherited(&(key.1..end), true);
            }
            // An owner's destructor may reclaim, and would so run all the others on its own stack.
            if let Some(piece) = remove(key).filter(|_| is_in_nested_entry()) {
                drop_on_queue((Kind::Owner, context.device), piece.owner);
            }
        }
    }
}
