//! When to load the kernels.
//!
//! A load waits for all work on the GPU and holds up every other thread's calls meanwhile, on
//! whichever thread it runs. So the copy engines stand in until they have cost more than such a
//! wait is likely to, and for good where the driver cannot load PTX.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use cuda_safe::internal::lock;
use cuda_safe::{Context, ErrorKind, log_at};

use super::Kernels;
use crate::error::Result;
use crate::hang::is_hung;

/// What earlier moves may lose in all.
const MOST_LOST: Duration = Duration::from_millis(30);
/// What one move may lose.
const MOST_LOST_AT_ONCE: Duration = Duration::from_millis(250);

pub(crate) struct LazyKernels {
    /// None inside where they can never be loaded.
    kernels: OnceLock<Option<Kernels>>,
    lost: Mutex<Duration>,
    context: Context,
}

impl LazyKernels {
    pub(crate) fn new(context: &Context) -> Self {
        Self {
            kernels: OnceLock::new(),
            lost: Mutex::default(),
            context: context.clone(),
        }
    }

    /// The kernels, unless a move that loses `cost` without them should do without.
    pub(crate) fn if_worth(&self, cost: impl FnOnce() -> Duration) -> Result<Option<&Kernels>> {
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels.as_ref());
        }
        let (cost, mut lost) = (cost(), lock(&self.lost));
        if *lost < MOST_LOST && cost < MOST_LOST_AT_ONCE {
            *lost += cost;
            return Ok(None);
        }
        // If the load fails for now, the next attempt is as far off as this one was.
        *lost = Duration::ZERO;
        drop(lost);
        self.load()
    }

    pub(crate) fn load(&self) -> Result<Option<&Kernels>> {
        if self.kernels.get().is_none() && !is_hung(&self.context) {
            match Kernels::load(&self.context) {
                Ok(kernels) => drop(self.kernels.set(Some(kernels))),
                Err(error) => match error.kind() {
                    ErrorKind::OutOfMemory => {}
                    ErrorKind::Unsupported | ErrorKind::InvalidArgument => {
                        if self.kernels.set(None).is_ok() {
                            log_at!(
                                Warn,
                                "strided tensors and long lists move without kernels, more slowly: {error}"
                            );
                        }
                    }
                    _ => return Err(error.into()),
                },
            }
        }
        Ok(self.kernels.get().and_then(Option::as_ref))
    }
}
