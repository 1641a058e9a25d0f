//! Writes by other processes that a tensor's bytes depend on.
//!
//! When such a process dies, the wait for it is forced, and the work behind that wait succeeds. So
//! no fence can report it. The tensor does, and so does every tensor that is copied from it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cuda_safe::internal::lock;

use crate::error::Result;

/// Another process's promise to write a tensor.
pub(crate) trait Arrival: Send + Sync {
    /// None while it is pending. It makes no driver call.
    fn outcome(&self) -> Option<Result<()>>;
}

/// Those of one storage that are pending or have failed.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// So that other tensors take no lock.
    has_any: AtomicBool,
    all: Mutex<Vec<Arc<dyn Arrival>>>,
}

impl Arrivals {
    /// The pending ones, or the error of one that has failed.
    #[inline]
    pub(crate) fn pending(&self) -> Result<Vec<Arc<dyn Arrival>>> {
        if !self.has_any.load(Ordering::Acquire) {
            return Ok(Vec::new());
        }
        let mut left = Vec::new();
        self.change(|all| {
            all.retain(|it| !matches!(it.outcome(), Some(Ok(()))));
            left.clone_from(all);
        });
        (left.iter()).try_for_each(|it| it.outcome().unwrap_or(Ok(())))?;
        Ok(left)
    }

    #[inline]
    pub(crate) fn note(&self, more: Vec<Arc<dyn Arrival>>) {
        if !more.is_empty() {
            self.change(|all| {
                all.retain(|known| !more.iter().any(|it| Arc::ptr_eq(it, known)));
                all.extend(more);
            });
        }
    }

    /// Forgets all but `pending`, if a write `was_whole`, so that no other bytes are left.
    #[inline]
    pub(crate) fn note_only(&self, pending: Vec<Arc<dyn Arrival>>, was_whole: impl Fn() -> bool) {
        if self.has_any.load(Ordering::Acquire) && was_whole() {
            self.change(|all| *all = pending);
        }
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Arc<dyn Arrival>>)) {
        let mut all = lock(&self.all);
        change(&mut all);
        self.has_any.store(!all.is_empty(), Ordering::Release);
    }
}
