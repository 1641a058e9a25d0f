//! The streams that hold a *stall*: a flag wait or a host function, which only the host or
//! another stream ends. A call that waits for the whole GPU could wait behind one for ever.

use std::ptr;
use std::sync::{Arc, Mutex};

use crate::process::lock;

/// A stream that has been given a stall.
pub(crate) trait Stallable: Send + Sync {
    /// Whether the last handle of its context has gone.
    fn is_closed(&self) -> bool;
    /// Asks the driver, and forgets the stalls if they have all passed.
    fn poll_stalls(&self);
    fn may_be_stalled(&self) -> bool;
}

/// Holds each such stream until its stalls have passed, even if its owner lets go.
#[derive(Default)]
pub(crate) struct Stalls(Mutex<Vec<Arc<dyn Stallable>>>);

impl Stalls {
    /// Notes that `stream` is about to get a stall.
    pub(crate) fn note(&self, stream: &Arc<impl Stallable + 'static>) {
        const PRUNE_EVERY: usize = 16;
        let mut streams = lock(&self.0);
        let is_it = |known: &Arc<_>| ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(stream));
        if streams.iter().any(is_it) {
            return;
        }
        streams.push(Arc::clone(stream) as _);
        if streams.len().is_multiple_of(PRUNE_EVERY) {
            drop(streams);
            self.have_passed();
        }
    }

    pub(super) fn have_passed(&self) -> bool {
        // Poll and drop the streams outside the lock, since both call the driver.
        let watched = lock(&self.0).clone();
        watched.iter().for_each(|stream| stream.poll_stalls());
        let mut streams = lock(&self.0);
        let passed: Vec<_> = streams.extract_if(.., |it| !it.may_be_stalled()).collect();
        let have_passed = streams.is_empty();
        drop((streams, passed));
        have_passed
    }

    pub(super) fn holds_closed_context(&self) -> bool {
        lock(&self.0).iter().any(|stream| stream.is_closed())
    }
}
