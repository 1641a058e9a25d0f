//! How the host's threads share a move. docs/performance.md has the measurements behind each choice.

use smallvec::SmallVec;

use super::Chunks;

const MIB: usize = 1 << 20;
/// Less than this for each thread is copied before a helper has woken.
const BYTES_PER_THREAD: usize = 256 << 10;
/// Small enough that threads finish a chunk together.
const PIECE: usize = 128 << 10;
/// Threads that fault on one huge page each clear a page of their own, and all but one in vain.
const HUGE_PIECE: usize = 2 * MIB;
/// So few threads cannot fill the link, and gain more from a ring that stays in the cache.
const FEW_THREADS: usize = 4;
/// What one core's own cache holds. A core that writes more waits for each line to be fetched.
const CACHE_PER_THREAD: usize = 2 * MIB;

/// What the threads write to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// The ring, for a GPU to read.
    Staging,
    /// Memory that has been written before.
    UsedPages,
    /// Memory whose pages the system has yet to supply.
    NewPages,
}

/// How long runs are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Past the cache, which spares fetching each line before it is overwritten.
    Streaming,
}

/// The threads, stores and ring of one move.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostCopyConfig {
    pub(crate) bytes: usize,
    /// The caller included.
    pub(crate) threads: usize,
    /// What a larger move could use.
    pub(crate) most_threads: usize,
    /// With this many helpers at work, the caller copies nothing.
    pub(crate) enough_helpers: usize,
    /// What a thread claims at a time. A power of two.
    pub(crate) piece: usize,
    pub(crate) stores: Stores,
    /// Whether the other stores may be faster, so that both are worth timing.
    pub(crate) tunes_stores: bool,
    target: Target,
    largest_chunk: usize,
    depth: usize,
}

impl HostCopyConfig {
    /// The most cells that any move asks for.
    pub(crate) const DEEPEST: usize = 16;

    /// For a move of `bytes` with up to `threads`.
    pub(crate) fn new(bytes: usize, threads: usize, target: Target) -> Self {
        let is_few = threads <= FEW_THREADS;
        let (piece, largest_chunk, depth) = match (target, is_few) {
            (Target::NewPages, true) => (HUGE_PIECE, HUGE_PIECE, 2 * FEW_THREADS),
            (Target::NewPages, false) => (HUGE_PIECE, 4 * MIB, Self::DEEPEST),
            (_, true) => (PIECE, MIB, 4),
            (_, false) => (PIECE, 4 * MIB, 8),
        };
        let streams = match target {
            Target::Staging => true,
            // A smaller result may still be in the cache when its user reads it.
            Target::UsedPages => !fits_caches(bytes, threads),
            // Clearing the page has just brought it into the cache.
            Target::NewPages => false,
        };
        let stores = if streams {
            Stores::Streaming
        } else {
            Stores::Cached
        };
        Self {
            bytes,
            threads: threads.min(bytes / BYTES_PER_THREAD).max(1),
            most_threads: threads,
            enough_helpers: usize::MAX,
            piece,
            stores,
            // It takes many threads, and a ring that goes round often, to keep it in the cache.
            tunes_stores: target == Target::Staging && !is_few && bytes >= 128 * MIB,
            target,
            largest_chunk,
            depth,
        }
    }

    /// Notes that long runs cross the link. A caller that leaves those to its helpers keeps its
    /// cache, which shortens what it does before and after the move.
    pub(crate) fn spare_the_caller(&mut self) {
        let needs_every_thread = match self.target {
            Target::Staging => !fits_caches(self.bytes, self.most_threads),
            Target::UsedPages => false,
            Target::NewPages => true,
        };
        if !needs_every_thread {
            self.enough_helpers = 2 * FEW_THREADS;
        }
    }

    /// How many slots its ring wants.
    pub(crate) fn slots_wanted(&self, slot_bytes: usize) -> usize {
        let part = self.largest_chunk.min(slot_bytes);
        Chunks::slots_wanted(self.bytes, part, self.depth).div_ceil(slot_bytes / part)
    }

    /// Its ring, over the slots that it got.
    pub(crate) fn chunks(&self, slots: &[u64], slot_bytes: usize) -> Chunks {
        let part = self.largest_chunk.min(slot_bytes);
        let parts_of = |&slot: &u64| (slot..slot + slot_bytes as u64).step_by(part);
        let parts: SmallVec<[u64; Self::DEEPEST]> = slots.iter().flat_map(parts_of).collect();
        Chunks::new(self.bytes, &parts, part, self.depth)
    }
}

/// Whether a move is too small to be bound by the speed of memory.
fn fits_caches(bytes: usize, threads: usize) -> bool {
    bytes < threads.max(FEW_THREADS) * CACHE_PER_THREAD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_threads_stream_smaller_downloads() {
        let stores = |bytes, threads| HostCopyConfig::new(bytes, threads, Target::UsedPages).stores;
        assert_eq!(stores(4 * MIB, 2), Stores::Cached);
        assert_eq!(stores(16 * MIB, 2), Stores::Streaming);
        assert_eq!(stores(20 * MIB, 12), Stores::Cached);
        assert_eq!(stores(64 * MIB, 12), Stores::Streaming);
    }

    #[test]
    fn every_ring_lies_in_its_slots_and_can_overlap() {
        for target in [Target::Staging, Target::UsedPages, Target::NewPages] {
            for (bytes, threads) in [
                (1, 1),
                (3 * MIB + 1, 2),
                (3 * MIB + 1, 14),
                (1 << 30, 2),
                (1 << 30, 14),
            ] {
                for slot_bytes in [4096, MIB, 4 * MIB] {
                    let config = HostCopyConfig::new(bytes, threads, target);
                    let wanted = config.slots_wanted(slot_bytes);
                    let slots: Vec<u64> = (0..wanted as u64).map(|slot| slot << 32).collect();
                    let chunks = config.chunks(&slots, slot_bytes);
                    assert!(
                        (1..=HostCopyConfig::DEEPEST).contains(&wanted)
                            && chunks.depth() <= HostCopyConfig::DEEPEST
                    );
                    assert!(chunks.depth() >= chunks.count().min(2), "{config:?}");
                    let end_in_slot = |chunk| chunks.staging(chunk) as u32 as usize + chunks.size();
                    assert!((0..chunks.depth()).all(|chunk| end_in_slot(chunk) <= slot_bytes));
                }
            }
        }
    }
}
