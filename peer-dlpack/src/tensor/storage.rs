//! The owner of a tensor's memory, and the work pending on it. Its drop is where a dropped
//! tensor's memory is freed, or handed to the release queue.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use cuda_safe::internal::{Fence, Fences, Kind, MemoryUse, TrackedMemory, drop_after, lock};
use cuda_safe::{Context, Device, PinnedBuffer, Pod};
use smallvec::SmallVec;

use super::arrival::Arrivals;
use super::consumers::after_all_work;
use crate::error::Result;

/// What pending work does to a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Write,
    /// Its producer's own work. Moves follow that, but the owner need not wait for it.
    Producer,
}

/// The record of pending work lives with the memory, so forgetting a tensor can only leak.
pub(crate) struct Storage {
    /// The addresses that are all this storage's own, if it was made dense.
    pub(crate) owned: Option<Range<u64>>,
    /// Only ever dropped. The lock is what makes a `Send` owner `Sync`.
    owner: Mutex<Option<Box<dyn Send>>>,
    /// The context and size of GPU memory that we free ourselves.
    gpu: Option<(Context, usize)>,
    /// Other processes may write it at any time.
    pub(super) is_shared: bool,
    pub(crate) arrivals: Arrivals,
    was_exported: AtomicBool,
    /// Set once work has been pending, and for pinned memory, which a forked child does not get.
    device: OnceLock<Device>,
    /// Oldest first.
    pending: Mutex<SmallVec<[(Fence, Use); 1]>>,
    /// cuda-safe's record, once a view or a graph has used the memory. It notes every move too.
    tracked: OnceLock<TrackedMemory>,
}

impl Storage {
    pub(crate) fn new(owner: Box<dyn Send>) -> Self {
        Self {
            owned: None,
            owner: Mutex::new(Some(owner)),
            gpu: None,
            is_shared: false,
            arrivals: Default::default(),
            was_exported: AtomicBool::new(false),
            device: OnceLock::new(),
            pending: Mutex::default(),
            tracked: OnceLock::new(),
        }
    }

    /// For `bytes` of GPU memory of `context` that dropping `owner` frees.
    pub(crate) fn on_gpu(owner: Box<dyn Send>, context: Context, bytes: usize) -> Self {
        let mut storage = Self::new(owner);
        storage.gpu = Some((context, bytes));
        storage
    }

    /// For memory that other processes can map, with its context and size if it is a GPU's.
    #[cfg(target_os = "linux")]
    pub(crate) fn shared(owner: Box<dyn Send>, gpu: Option<(Context, usize)>) -> Self {
        let mut storage = Self::new(owner);
        (storage.gpu, storage.is_shared) = (gpu, true);
        storage
    }

    pub(crate) fn pinned<T: Pod + Send>(buffer: PinnedBuffer<T>) -> Self {
        let device = buffer.context().device();
        let mut storage = Self::new(Box::new(buffer));
        storage.device = device.into();
        storage
    }

    /// For the memory of a buffer on `device`, which `tracked` keeps. If that also frees it, `gpu` is
    /// its context and size.
    pub(crate) fn of_buffer(
        tracked: TrackedMemory,
        device: Device,
        gpu: Option<(Context, usize)>,
    ) -> Self {
        let mut storage = Self::new(Box::new(()));
        storage.gpu = gpu;
        (storage.tracked, storage.device) = (tracked.into(), device.into());
        storage
    }

    /// cuda-safe's record. A new one is for memory of `context`, or of the host.
    pub(crate) fn tracked(&self, context: &Context, is_on_host: bool) -> Result<&TrackedMemory> {
        if let Some(tracked) = self.tracked.get() {
            return Ok(tracked);
        }
        self.device
            .get_or_init(|| context.device())
            .cuda()
            .ensure_usable()?;
        // Under the lock, so that no move falls between the two records.
        let (tracked, pending) = (TrackedMemory::new(context, is_on_host), lock(&self.pending));
        for (fence, usage) in pending.iter().filter(|it| !it.0.is_known_done()) {
            tracked.begin_use(*usage != Use::Read)?.note(fence);
        }
        Ok(self.tracked.get_or_init(|| tracked))
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.tracked.get().is_some()
    }

    /// Keeps the graphs that conflict with `usage` from being launched.
    #[inline]
    pub(crate) fn begin_use(&self, usage: Use) -> Result<Option<MemoryUse<'_>>> {
        let begin = |it| TrackedMemory::begin_use(it, usage != Use::Read);
        Ok(self.tracked.get().map(begin).transpose()?)
    }

    /// The context of GPU memory that we free ourselves.
    pub(crate) fn context(&self) -> Option<&Context> {
        self.gpu.as_ref().map(|it| &it.0)
    }

    pub(super) fn note_export(&self) {
        self.was_exported.store(true, Ordering::Relaxed);
    }

    /// Adds the unfinished work whose use is `wanted` to `fences`, each once.
    pub(crate) fn add_pending(
        &self,
        fences: &mut Fences,
        wanted: impl Fn(Use) -> bool,
    ) -> Result<()> {
        if let Some(device) = self.device.get() {
            device.cuda().ensure_usable()?;
            for (fence, usage) in lock(&self.pending).iter() {
                if wanted(*usage) && !fence.is_known_done() && !fences.contains(fence) {
                    fences.push(fence.clone());
                }
            }
            let usage = if wanted(Use::Read) {
                Use::Write
            } else {
                Use::Read
            };
            (self.begin_use(usage)?).map_or(Ok(()), |it| it.add_pending(fences))?;
        }
        Ok(())
    }

    /// Hands the record of pending work over to the caller.
    pub(crate) fn take_pending(&self) -> Fences {
        lock(&self.pending).drain(..).map(|it| it.0).collect()
    }

    /// Notes pending work, which is ordered after the fences in `after`.
    pub(crate) fn note(&self, fence: &Fence, usage: Use, after: &[Fence]) {
        self.device.get_or_init(|| fence.device());
        let mut pending = lock(&self.pending);
        // The tensors of a batch may share this storage.
        let repeated = pending.last_mut().filter(|(last, _)| last == fence);
        if (repeated.as_ref()).is_some_and(|it| usage != Use::Write || it.1 == Use::Write) {
            return;
        }
        if let Ok(Some(tracked)) = self.begin_use(usage) {
            tracked.note(fence);
        }
        if let Some((_, noted)) = repeated {
            return *noted = usage;
        }
        if usage == Use::Write {
            pending.retain(|(earlier, _)| !(after.contains(earlier) && fence.supersedes(earlier)));
        }
        // Ask the driver only now and then, so that a long backlog costs few queries.
        let may_ask = pending.len() > 1 && pending.len().is_power_of_two();
        pending.retain(|(earlier, _)| {
            !(earlier.is_known_done() || (may_ask && earlier.is_done().unwrap_or(false)))
        });
        pending.push((fence.clone(), usage));
    }
}

impl Use {
    /// Whether this must wait for `earlier`.
    pub(crate) fn follows(self, earlier: Self) -> bool {
        self != Self::Read || earlier != Self::Read
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let owner = self
            .owner
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        let (entry, consumers) = match (&self.gpu, self.device.get()) {
            (Some((context, bytes)), _) if *self.was_exported.get_mut() => (
                (Kind::Export, context.device(), *bytes),
                after_all_work(context),
            ),
            (Some((context, bytes)), _) => ((Kind::Tensor, context.device(), *bytes), None),
            (None, Some(&device)) => ((Kind::Owner, device, 0), None),
            (None, None) => return,
        };
        let pending = self
            .pending
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        let moves = pending.iter().filter(|(_, usage)| *usage != Use::Producer);
        let moves = moves.map(|(fence, _)| fence);
        match self.tracked.take() {
            Some(it) => drop_after(
                entry,
                moves,
                consumers,
                it.with_owner((entry.0, entry.2), owner),
            ),
            None => drop_after(entry, moves, consumers, owner),
        }
    }
}
