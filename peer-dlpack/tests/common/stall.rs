//! A stream that is held up until the test lets it go.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use peer_dlpack::cuda_safe::internal::Kind;
use peer_dlpack::cuda_safe::{StreamRef, Until};

const WATCHDOG: Duration = Duration::from_secs(8);

/// Dropping it releases the stream, and fails the test if the watchdog had to. Declare it after
/// whatever waits for the GPU when dropped.
pub struct Stall(Option<(Sender<()>, JoinHandle<bool>)>);

impl Stall {
    pub fn new(stream: &StreamRef) -> Self {
        // A late deleter's `cuMemFree` would wait for this stall, and block every driver call.
        let queue = stream.device().cuda().release_queue();
        let has_no_deleter = || queue.total_bytes(Kind::Owner) == 0;
        assert!(queue.is_stalled() || super::soon(has_no_deleter));
        let flag = stream.context().create_host_flag(0_u32).unwrap();
        stream.wait_flag(&flag, Until::AtLeast(1)).unwrap();
        let (sender, receiver) = mpsc::channel();
        let watchdog = thread::spawn(move || {
            let ended = receiver.recv_timeout(WATCHDOG);
            flag.store(1).unwrap();
            ended == Err(RecvTimeoutError::Timeout)
        });
        Self(Some((sender, watchdog)))
    }

    pub fn release(self) {}

    /// Runs a call that is meant to block, and releases the stream meanwhile.
    pub fn release_during<R>(self, call: impl FnOnce() -> R) -> R {
        thread::scope(|scope| {
            scope.spawn(|| {
                super::pause();
                self.release();
            });
            call()
        })
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        let (sender, watchdog) = self.0.take().unwrap();
        drop(sender);
        let timed_out = watchdog.join().unwrap();
        assert!(
            !timed_out || thread::panicking(),
            "a call waited for the stalled stream"
        );
    }
}
