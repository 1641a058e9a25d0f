//! The probes that are running, and the contexts in which their copy hangs. Whatever waits for all
//! of such a context's work, as a synchronisation, a plain free or a module load does, never returns.

use std::sync::Mutex;
use std::time::Duration;

use cuda_safe::Context;
use cuda_safe::internal::{lock, wait_until};

/// An accessor and an owner.
type Pair = (Context, Context);

/// For every mover, as they share the primary contexts.
static RUNNING: Mutex<Vec<(Pair, TestCopy)>> = Mutex::new(Vec::new());

/// The state of a probe's copy, on its accessor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TestCopy {
    NotQueued,
    MayHang,
    Hung,
}

/// Admits one probe of a pair. Peer access belongs to the process, and no probe, of any mover, may
/// turn off access that another has just found on and come to rely on.
pub(crate) struct PairLock(Pair);

impl PairLock {
    /// Calls `on_hang` if the probe ahead of this one has hung.
    pub(crate) fn acquire(pair: Pair, on_hang: impl Fn()) -> Self {
        wait_until(Duration::MAX, || {
            let mut running = lock(&RUNNING);
            let ahead = running.iter().find(|it| it.0 == pair).map(|it| it.1);
            match ahead {
                None => running.push((pair.clone(), TestCopy::NotQueued)),
                Some(TestCopy::Hung) => on_hang(),
                Some(_) => {}
            }
            ahead.is_none()
        });
        Self(pair)
    }

    pub(crate) fn set(&self, copy: TestCopy) {
        let mut running = lock(&RUNNING);
        (running.iter_mut().filter(|it| it.0 == self.0)).for_each(|it| it.1 = copy);
    }
}

impl Drop for PairLock {
    fn drop(&mut self) {
        lock(&RUNNING).retain(|it| it.0 != self.0);
    }
}

/// Whether `context` holds a copy that hangs. It first waits for the copies that still might.
pub(crate) fn is_hung(context: &Context) -> bool {
    let holds = |copy| (lock(&RUNNING).iter()).any(|it| it.0.0 == *context && it.1 == copy);
    wait_until(Duration::MAX, || {
        !holds(TestCopy::MayHang) || holds(TestCopy::Hung)
    });
    holds(TestCopy::Hung)
}
