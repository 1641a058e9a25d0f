//! Copying weights into the ring, one after another on a side stream.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};

use cuda_safe::Stream;
use cuda_safe::internal::{Backoff, Fence, Fences, Interrupt, delay_exit, lock, returns, spawn};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::mover::Mover;
use crate::options::Options;
use crate::route::RouteChoice;
use crate::tensor::{Tensor, Use};

/// One weight's way into the ring.
pub(super) struct Load {
    weight: usize,
    offset: usize,
    /// The last uses of the weights that made way.
    after: Vec<Fence>,
    is_cancelled: AtomicBool,
    /// Set once the copy is queued, to its end.
    outcome: OnceLock<Result<Fences>>,
}

impl Load {
    /// Skips the copy, unless it has begun.
    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Blocks until the copy is queued.
    pub(super) fn queued(&self, interrupt: Interrupt<'_>) -> Result<&Result<Fences>> {
        if self.outcome.get().is_none() {
            let is_queued = || Ok::<_, Error>(self.outcome.get().is_some());
            Backoff::new(interrupt).awake().until(is_queued)?;
        }
        Ok(self.outcome.wait())
    }
}

/// The loads run in turn, so each also follows all that the earlier ones waited for.
pub(super) struct Loader {
    shared: Arc<Shared>,
    /// To the thread that queues them, where reading pageable memory would hold the caller up.
    thread: Option<mpsc::Sender<(Weak<Shared>, Arc<Load>)>>,
    last: Option<Arc<Load>>,
}

struct Shared {
    mover: Mover,
    route: RouteChoice,
    weights: Vec<Tensor>,
    ring: Tensor,
    /// None for a ring on the host.
    stream: Option<Stream>,
    /// What the stream has yet to be ordered after. A failed load leaves them to the next.
    unordered: Mutex<Vec<Fence>>,
}

impl Loader {
    pub(super) fn new(
        mover: &Mover,
        weights: Vec<Tensor>,
        ring: Tensor,
        route: RouteChoice,
    ) -> Result<Self> {
        let stream = match ring.device() {
            Device::Cuda(gpu) => Some(mover.context(gpu)?.create_stream()?),
            Device::Cpu => None,
        };
        let is_pageable = |it: &Tensor| it.device() == Device::Cpu && it.registration.is_none();
        let needs_thread = weights.iter().any(is_pageable);
        let shared = Arc::new(Shared {
            mover: mover.clone(),
            route,
            weights,
            ring,
            stream,
            unordered: Mutex::default(),
        });
        let start = || {
            let (sender, loads) = mpsc::channel();
            let serve = move || loads.iter().for_each(run_in_background);
            spawn("peer-dlpack-load", serve).ok().map(|()| sender)
        };
        Ok(Self {
            thread: needs_thread.then(start).flatten(),
            shared,
            last: None,
        })
    }

    /// Starts to copy `weight` to `offset`, once `after` has passed.
    pub(super) fn load(&mut self, weight: usize, offset: usize, after: Vec<Fence>) -> Arc<Load> {
        let load = Arc::new(Load {
            weight,
            offset,
            after,
            is_cancelled: AtomicBool::new(false),
            outcome: OnceLock::new(),
        });
        let job = || (Arc::downgrade(&self.shared), Arc::clone(&load));
        if self
            .thread
            .as_ref()
            .is_none_or(|it| it.send(job()).is_err())
        {
            load.outcome.get_or_init(|| self.shared.run(&load));
        }
        Arc::clone(self.last.insert(load))
    }

    /// Blocks until every load is queued.
    pub(super) fn flush(&self, interrupt: Interrupt<'_>) -> Result<()> {
        (self.last.as_ref()).map_or(Ok(()), |it| it.queued(interrupt).map(drop))
    }

    /// Copies the bytes at `offset` back to `weight`. No load may be waiting to be queued.
    pub(super) fn store(&self, weight: usize, offset: usize, options: Options<'_>) -> Result<()> {
        let Shared { weights, ring, .. } = &*self.shared;
        // SAFETY: no other call uses the weight. The ring's bytes are the caller's until this returns,
        // and the ring notes what is then still pending.
        let (mut dst, src) = unsafe {
            let weight = weights[weight].alias();
            let bytes = ring.untracked_bytes(offset..offset + weight.len());
            (weight, bytes)
        };
        let options = options.route(self.shared.route).blocking();
        let result = self.shared.mover.copy(&mut dst, &src, &options);
        let pending = self.shared.adopt(&src);
        lock(&self.shared.unordered).extend(pending);
        result
    }

    /// The whole ring, whose memory outlives the work that it notes.
    pub(super) fn ring(&self) -> &Tensor {
        &self.shared.ring
    }
}

/// The thread holds the weights only while it copies one, so they go when the loader does.
fn run_in_background((shared, load): (Weak<Shared>, Arc<Load>)) {
    let mut outcome = None;
    delay_exit(|| returns(|| outcome = shared.upgrade().map(|it| it.run(&load))));
    let message = "the thread that loads weights has stopped, as it does at exit";
    let stopped = || Err(Error::new(ErrorKind::Driver, message));
    load.outcome.get_or_init(|| outcome.unwrap_or_else(stopped));
}

impl Shared {
    fn run(&self, load: &Load) -> Result<Fences> {
        let mut options = Options::new().route(self.route);
        if let Some(stream) = &self.stream {
            let mut unordered = lock(&self.unordered);
            unordered.extend_from_slice(&load.after);
            (unordered.iter()).try_for_each(|it| it.order_before(stream, false))?;
            unordered.clear();
            options = options.on(stream);
        }
        if load.is_cancelled.load(Relaxed) {
            return Ok(Fences::new());
        }
        let weight = &self.weights[load.weight];
        // SAFETY: the prefetcher placed the weight in the ring, and the stream now follows every use
        // of those bytes. The ring notes the move below.
        let mut dst =
            unsafe { (self.ring).untracked_bytes(load.offset..load.offset + weight.len()) };
        let result = self.mover.copy(&mut dst, weight, &options);
        let pending = self.adopt(&dst);
        if result.is_err() {
            // The stream may not have been ordered after what was queued.
            lock(&self.unordered).extend_from_slice(&pending);
        }
        result.map(|()| pending)
    }

    /// Hands the moves of some of the ring's bytes over to the ring.
    fn adopt(&self, bytes: &Tensor) -> Fences {
        let pending = bytes.storage.take_pending();
        (pending.iter()).for_each(|it| self.ring.storage.note(it, Use::Read, &[]));
        pending
    }
}
