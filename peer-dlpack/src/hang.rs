//! The contexts that hold a copy which hangs. Whatever waits for all of such a context's work,
//! as a synchronisation, a plain free or a module load does, would never return.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cuda_safe::internal::{lock, wait_until};
use cuda_safe::{Context, StreamRef};

/// For every mover, as they share the primary contexts. The cell is set once the copy has hung.
static COPIES: Mutex<Vec<Arc<(Context, OnceLock<()>)>>> = Mutex::new(Vec::new());

/// A copy that may hang, from before it is queued until it has ended.
pub(crate) struct UnprovedCopy(Arc<(Context, OnceLock<()>)>);

impl UnprovedCopy {
    pub(crate) fn new(context: &Context) -> Self {
        let copy = Arc::new((context.clone(), OnceLock::new()));
        lock(&COPIES).push(Arc::clone(&copy));
        Self(copy)
    }

    /// Notes that the copy, which is on `stream`, does not end.
    pub(crate) fn note_hang(&self, stream: &StreamRef) -> cuda_safe::Result<()> {
        // cuda-safe makes no blocking free while a host function is pending.
        stream.host_function(|| ())?;
        self.0.1.get_or_init(|| ());
        Ok(())
    }
}

impl Drop for UnprovedCopy {
    fn drop(&mut self) {
        lock(&COPIES).retain(|copy| !Arc::ptr_eq(copy, &self.0));
    }
}

/// Whether `context` holds a copy that hangs. It first waits for the copies that still might.
pub(crate) fn is_hung(context: &Context) -> bool {
    let mut is_hung = false;
    wait_until(Duration::MAX, || {
        let copies = lock(&COPIES);
        let mut here = copies.iter().filter(|copy| copy.0 == *context);
        is_hung = here.clone().any(|copy| copy.1.get().is_some());
        is_hung || here.next().is_none()
    });
    is_hung
}
