//! Keeps this thread's driver calls from invalidating other streams' graph captures.

use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::CUstreamCaptureMode as Mode;

use crate::error::{DriverResult, Error, log_failure, retry};
use crate::process;

const RELAXED: Mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// Runs `function` in the relaxed capture mode. Every drop of a pooled buffer comes through here.
#[inline(always)]
pub(crate) fn relaxed<R>(driver: Driver, function: impl FnOnce() -> R) -> R {
    struct Restore(Driver, Mode);
    impl Drop for Restore {
        #[inline(always)]
        fn drop(&mut self) {
            if self.1 != RELAXED && !process::is_forked() {
                exchange(self.0, &mut self.1);
            }
        }
    }
    let mut restore = Restore(driver, RELAXED);
    if process::may_call_driver().is_ok() {
        exchange(driver, &mut restore.1);
    }
    function()
}

#[inline(always)]
fn exchange(driver: Driver, mode: &mut Mode) {
    #[cold]
    fn try_again(mut call: impl FnMut() -> DriverResult) {
        let exchanged = retry(|| call().map_err(|error| Error::from_driver(error, None)));
        log_failure("changing the thread's capture mode", exchanged);
    }
    // SAFETY: `mode` is a valid input and output.
    let mut call = move || unsafe { driver.cuThreadExchangeStreamCaptureMode(mode) };
    if call().is_err() {
        try_again(call);
    }
}
