//! What the tests share. Nothing here uses the code under test to set up or to read memory.
#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

mod block;
mod cache;
mod capture;
mod logs;
mod stall;
mod view;
mod world;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

pub use block::{Block, Place};
pub use cache::Swap;
pub use capture::{ForeignGraph, while_capturing};
pub use logs::logged;
pub use stall::Stall;
pub use view::View;
pub use world::World;

use peer_dlpack::cuda_safe::StreamRef;
use peer_dlpack::{Error, ErrorKind, Options, Result, RouteChoice};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// The lowest pinned limit, whose slots are so small that a few KiB circle the ring.
pub const TINY_LIMIT: usize = 64 * KIB;
pub const TINY_SLOT: usize = 4 * KIB;
/// Too long for a flat pageable copy to be left to the driver.
pub const RING_LEN: usize = MIB + 100;

/// The source, destination and choice of route of a move.
pub type Way = (Place, Place, RouteChoice);

/// With healthy peers, these take every path that a flat tensor can.
pub const WAYS: [Way; 12] = {
    use Place::*;
    use RouteChoice::*;
    [
        (Pageable, Pageable, Auto),
        (Pageable, Plain(0), Auto),
        (Pooled(1), Pageable, Auto),
        (Pinned, Pooled(1), Auto),
        (Plain(0), Pinned, Auto),
        (Plain(0), Pooled(0), Auto),
        (Plain(0), Plain(1), Auto),
        (Pooled(1), Pooled(0), Auto),
        (Managed(0), Plain(1), Auto),
        (ManagedAsHost, Plain(0), Auto),
        (Plain(0), Pooled(1), Staged),
        (Plain(0), Plain(0), Staged),
    ]
};

/// Whether the host copies one side, so that the call may wait for its streams.
pub fn needs_host((from, to, _): Way) -> bool {
    let is_ours = |place| matches!(place, Place::Pageable | Place::ManagedAsHost);
    is_ours(from) || is_ours(to)
}

/// Queues a copy that the mover knows nothing of.
pub fn foreign_copy(stream: &StreamRef, dst: &Block<'_>, src: &Block<'_>) {
    // SAFETY: each test keeps both blocks until it has synchronised the stream.
    unsafe { stream.copy_raw(dst.address, src.address, src.len) }.unwrap();
}

pub fn blocking<'a>() -> Options<'a> {
    Options::new()
}

/// Bytes that depend on their position and on `seed`, with no period that a chunk could match.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    const PRIME: usize = 65_521;
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len.min(PRIME) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(len.min(PRIME));
    while bytes.len() < len {
        bytes.extend_from_within(..bytes.len().min(len - bytes.len()));
    }
    bytes
}

/// Says where two runs of bytes first differ, without printing them.
pub fn difference(got: &[u8], wanted: &[u8]) -> Option<String> {
    if got == wanted {
        return None;
    }
    let mut wrong = (0..got.len().min(wanted.len())).filter(|&at| got[at] != wanted[at]);
    Some(match wrong.next() {
        Some(at) => format!(
            "{} of {} bytes are wrong; byte {at} is {:#x}, not {:#x}",
            1 + wrong.count(),
            got.len(),
            got[at],
            wanted[at]
        ),
        None => format!("there are {} bytes, not {}", got.len(), wanted.len()),
    })
}

#[track_caller]
pub fn assert_same(got: &[u8], wanted: &[u8], case: impl std::fmt::Debug) {
    if let Some(difference) = difference(got, wanted) {
        panic!("{case:?}: {difference}");
    }
}

/// The result must be an error of this kind, whose message holds all of `words`.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(
    result: Result<T>,
    kind: ErrorKind,
    words: &[&str],
) -> Error {
    let error = result.expect_err("it should have been refused");
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
    error
}

/// Whether `holds` comes true within a few seconds.
pub fn soon(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > Duration::from_secs(5) {
            return false;
        }
        thread::sleep(Duration::from_micros(200));
    }
    true
}

/// Gives a call on another thread time to block, or a thread that should have stopped time to show
/// that it has not. Neither is a condition that a test can see.
pub fn pause() {
    thread::sleep(Duration::from_millis(50));
}

/// Counts how often its tokens have been dropped.
#[derive(Clone, Default)]
pub struct Drops(Arc<AtomicUsize>);

pub struct Token(Drops);

impl Drops {
    pub fn token(&self) -> Token {
        Token(self.clone())
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Ordering::SeqCst);
    }
}
