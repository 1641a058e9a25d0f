//! Counting what a mover has moved.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Mover;
use crate::route::RouteKind;

/// What a mover has moved by one kind of route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The tensors that were copied, or queued to be. Empty ones do not count.
    pub moves: u64,
    /// Their bytes, without gaps.
    pub bytes: u64,
}

/// Moves and bytes for each kind of route. They are atomics, so a forked child can read them.
#[derive(Default)]
pub(super) struct Counters([[AtomicU64; 2]; RouteKind::ALL.len()]);

impl Counters {
    pub(super) fn add(&self, kind: RouteKind, count: usize, size: usize) {
        let [moves, bytes] = &self.0[kind as usize];
        moves.fetch_add(count as u64, Relaxed);
        bytes.fetch_add(size as u64, Relaxed);
    }
}

impl Mover {
    /// What this mover has moved since it was made, for every kind of route.
    pub fn stats(&self) -> Vec<(RouteKind, Stats)> {
        let of = |kind| {
            let counters = self.0.counters.0[kind as usize].each_ref();
            let [moves, bytes] = counters.map(|it| it.load(Relaxed));
            (kind, Stats { moves, bytes })
        };
        RouteKind::ALL.map(of).into()
    }
}
