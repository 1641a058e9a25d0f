//! A mover's GPUs.

use std::sync::{Mutex, OnceLock};

use cuda_safe::internal::{Fence, get_or_make, lock};
use cuda_safe::{Context, Cuda};

use crate::error::{Error, ErrorKind, Result};
use crate::hang::is_hung;
use crate::pool::Gpu;
use crate::route::VerdictCache;

/// The GPUs that `cuda:N` names, all of one driver. Each context is opened when first needed.
pub(super) struct DeviceSet {
    pub(super) cuda: Cuda,
    pub(super) verdicts: VerdictCache,
    pending: Mutex<Vec<Fence>>,
    gpus: Vec<OnceLock<Gpu>>,
    /// The user's own, in place of the primary ones.
    contexts: Option<Vec<Context>>,
}

impl DeviceSet {
    pub(super) fn of_primaries(cuda: Cuda) -> Self {
        Self::new(cuda, cuda.device_count(), None)
    }

    pub(super) fn of_contexts(cuda: Option<Cuda>, contexts: Vec<Context>) -> Result<Self> {
        let drivers = || contexts.iter().map(|context| context.device().cuda());
        match cuda.or(drivers().next()) {
            Some(cuda) if !contexts.is_empty() && drivers().all(|other| other == cuda) => {
                Ok(Self::new(cuda, contexts.len(), Some(contexts)))
            }
            _ => Err(Error::argument(
                "contexts must hold at least one context, and all of one driver",
            )),
        }
    }

    fn new(cuda: Cuda, count: usize, contexts: Option<Vec<Context>>) -> Self {
        let gpus = (0..count).map(|_| OnceLock::new()).collect();
        Self {
            cuda,
            verdicts: VerdictCache::default(),
            pending: Mutex::default(),
            gpus,
            contexts,
        }
    }

    /// The device that `cuda:index` means, without opening a context.
    pub(super) fn device(&self, index: usize) -> Result<cuda_safe::Device> {
        let Some(contexts) = &self.contexts else {
            return Ok(self.cuda.device(index)?);
        };
        contexts.get(index).map(Context::device).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidDevice,
                format!(
                    "there is no cuda:{index}: this mover has {} contexts",
                    contexts.len()
                ),
            )
        })
    }

    /// The first index that means `device`.
    pub(super) fn index_of(&self, device: cuda_safe::Device) -> Option<usize> {
        (0..self.gpus.len()).find(|&index| self.device(index).is_ok_and(|it| it == device))
    }

    /// The index that means `context`, or else the first that means its GPU.
    pub(super) fn index_of_context(&self, context: &Context) -> Option<usize> {
        let mut own = self.contexts.iter().flatten();
        (own.position(|it| it == context)).or_else(|| self.index_of(context.device()))
    }

    pub(super) fn gpu(&self, index: usize) -> Result<&Gpu> {
        let device = self.device(index)?;
        get_or_make(&self.gpus[index], || match &self.contexts {
            Some(contexts) => Ok(Gpu::new(contexts[index].clone())),
            None => Ok(Gpu::new(device.primary_context()?)),
        })
    }

    pub(super) fn opened(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().filter_map(OnceLock::get)
    }

    /// Notes a move that is still pending, for [`Self::synchronize`].
    pub(super) fn note_pending(&self, fence: &Fence) {
        let mut pending = lock(&self.pending);
        if pending.len() == pending.capacity() {
            pending.retain(can_be_awaited);
            let room = pending.len();
            pending.reserve(room);
        }
        pending.push(fence.clone());
    }

    /// Waits for all work in the opened contexts. One that holds a hung copy never falls idle, so
    /// there it waits for our moves and for the default stream.
    pub(super) fn synchronize(&self) -> Result<()> {
        let wait = |gpu: &Gpu| -> Result<()> {
            if !is_hung(&gpu.context) {
                return Ok(gpu.context.synchronize()?);
            }
            let pending = lock(&self.pending).clone();
            pending.iter().try_for_each(|fence| fence.wait(None))?;
            Ok(gpu.context.default_stream().synchronize()?)
        };
        let result = self.opened().map(wait).fold(Ok(()), Result::and);
        lock(&self.pending).retain(can_be_awaited);
        result
    }
}

fn can_be_awaited(fence: &Fence) -> bool {
    fence.ensure_recorded().is_ok() && !fence.is_over()
}
