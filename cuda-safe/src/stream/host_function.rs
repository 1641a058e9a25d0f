//! Host code that runs in stream order.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::StreamRef;
use crate::error::Result;
use crate::process::{self, lock};
use crate::track::WorkKind;

/// The functions that have yet to run. The driver gets a key and not a pointer, because a call
/// that was captured into a graph comes back once for each replay.
static PENDING: Mutex<BTreeMap<usize, Box<dyn FnOnce() + Send>>> = Mutex::new(BTreeMap::new());

impl StreamRef {
    /// Runs `function` on a driver thread when the stream gets here (`cuLaunchHostFunc`). Later
    /// work waits until it returns.
    ///
    /// Calls into this crate fail inside it, though it may drop what it owns. A panic is logged.
    /// After a device fault it is skipped, and what it owns is leaked. It runs once, so it cannot
    /// be captured.
    #[doc(alias = "cuLaunchHostFunc")]
    pub fn host_function<F: FnOnce() + Send + 'static>(&self, function: F) -> Result<()> {
        static NEXT_KEY: AtomicUsize = AtomicUsize::new(1);
        self.tracked.ensure_not_captured()?;
        // Dropped after the stall has ended, since its destructor may wait for that.
        let mut _refused = None;
        self.submit_tracked(&[], WorkKind::Stall, || {
            let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
            lock(&PENDING).insert(key, Box::new(function));
            // SAFETY: `run` only looks its argument up.
            let queued = self.tracked.call_current(|driver, stream| unsafe {
                driver.cuLaunchHostFunc(stream, Some(run), ptr::without_provenance_mut(key))
            });
            if queued.is_err() {
                _refused = lock(&PENDING).remove(&key);
            }
            queued
        })
    }
}

unsafe extern "system" fn run(key: *mut c_void) {
    let function = lock(&PENDING).remove(&key.addr());
    if let Some(function) = function {
        process::as_host_function(|| process::contain_panic("a host function", function));
    }
}
