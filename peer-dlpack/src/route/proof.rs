//! A probe on a thread of its own, since on a busy or a bad machine any call may take long.
//!
//! A caller whose deadline passes goes on without the result. The probe goes on too, so its
//! lateness is never taken for a broken link.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cuda_safe::Context;
use cuda_safe::internal::{Backoff, Interrupt, lock, spawn, wait_until};

use super::probe::{Probe, ProbeResult};
use crate::error::{Error, Result};
use crate::hang::is_hung;

/// A running or finished probe.
pub(crate) struct Proof {
    /// The newest result. Only [`ProbeResult::Hung`] is ever replaced.
    result: Mutex<Option<Result<ProbeResult>>>,
    started: Instant,
}

impl Proof {
    pub(crate) fn start(probe: Probe) -> Arc<Self> {
        let proof = Arc::new(Self {
            result: Mutex::new(None),
            started: Instant::now(),
        });
        let shared = Arc::clone(&proof);
        let run = move || {
            let on_hang = || *lock(&shared.result) = Some(Ok(ProbeResult::Hung));
            let pair = PairLock::acquire(&probe, on_hang);
            let result = probe.src.context.device().cuda().beside_captures(|| {
                let result = probe.run(on_hang);
                drop((probe, pair));
                result
            });
            *lock(&shared.result) = Some(result.map_err(Into::into));
        };
        if let Err(error) = spawn("peer-dlpack-probe", run) {
            let reason = format!("no thread could start to check peer access: {error}");
            *lock(&proof.result) = Some(Ok(ProbeResult::Inconclusive(reason)));
        }
        proof
    }

    /// The result so far, or none if there is none by `deadline` after the start.
    pub(crate) fn wait(
        &self,
        deadline: Duration,
        interrupt: Interrupt<'_>,
    ) -> Result<Option<ProbeResult>> {
        let backoff =
            Backoff::new(interrupt).timeout(deadline.saturating_sub(self.started.elapsed()));
        backoff.until(|| Ok::<_, Error>(lock(&self.result).is_some()))?;
        lock(&self.result).clone().transpose()
    }
}

/// Admits one probe of an accessor and an owner. Peer access belongs to the process, and no probe,
/// of any mover, may turn off access that another has just found on and come to rely on.
struct PairLock((Context, Context));

static LOCKED: Mutex<Vec<(Context, Context)>> = Mutex::new(Vec::new());

impl PairLock {
    /// Calls `on_hang` if the probe ahead of this one has hung.
    fn acquire(probe: &Probe, on_hang: impl Fn()) -> Self {
        let (accessor, owner) = probe.accessor_and_owner();
        let pair = (accessor.clone(), owner.clone());
        let is_locked = lock(&LOCKED).contains(&pair);
        if is_locked && is_hung(accessor) {
            on_hang();
        }
        wait_until(Duration::MAX, || {
            let mut locked = lock(&LOCKED);
            (!locked.contains(&pair))
                .then(|| locked.push(pair.clone()))
                .is_some()
        });
        Self(pair)
    }
}

impl Drop for PairLock {
    fn drop(&mut self) {
        lock(&LOCKED).retain(|pair| *pair != self.0);
    }
}
