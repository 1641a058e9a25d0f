//! A probe on a thread of its own, since on a busy or a bad machine any call may take long.
//!
//! A caller whose deadline passes goes on without the result. The probe goes on too, so its
//! lateness is never taken for a broken link.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cuda_safe::internal::{Backoff, Interrupt, lock, spawn};

use super::probe::{Probe, ProbeResult};
use crate::error::{Error, Result};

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
            let cuda = probe.src.context.device().cuda();
            let result = cuda.beside_captures(|| probe.run(on_hang));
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
