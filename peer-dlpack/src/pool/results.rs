//! A GPU's memory for results.
//!
//! Results are plain memory, not a pool's: the peer access that frameworks enable covers only that,
//! and opening a pool to peers is reported to lose later peer writes on some drivers. Allocating
//! plain memory costs as much as a small move, so some is kept for reuse.

use std::collections::{HashMap, LinkedList};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::{iter, mem};

use cuda_safe::internal::{Fence, Kind, drop_after, get_or_make, lock};
use cuda_safe::{Completion, Context, DeviceBuffer, Stream, log_at};

use crate::error::Result;

const MOST_KEPT_BYTES: usize = 64 << 20;
/// What the driver rounds a small allocation up to.
const GRANULE: usize = 512;

/// The freed results of one GPU. It keeps at most [`MOST_KEPT_BYTES`], and frees the rest at once.
pub(crate) struct ResultCache {
    idle: Mutex<Idle>,
    /// A stream that only frees, so never stalls.
    stream: OnceLock<Stream>,
    /// Whether a wait for dropped results timed out, and they have stayed over their limit since.
    pub(crate) gave_up: AtomicBool,
    context: Context,
}

/// Buffers that no work uses, by size.
#[derive(Default)]
struct Idle {
    /// Linked, since many results are dropped just when host memory is too short to grow a vector.
    buffers: HashMap<usize, LinkedList<DeviceBuffer<u8>>>,
    bytes: usize,
}

/// A result's memory, which goes back to the cache when dropped. No work may use it by then.
pub(crate) struct ResultMemory {
    /// Taken only by `Drop`.
    buffer: Option<DeviceBuffer<u8>>,
    cache: Arc<ResultCache>,
}

impl ResultCache {
    pub(super) fn new(context: &Context) -> Arc<Self> {
        Arc::new(Self {
            idle: Mutex::default(),
            stream: OnceLock::new(),
            gave_up: AtomicBool::new(false),
            context: context.clone(),
        })
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<ResultMemory> {
        let bytes = size_class(bytes);
        let kept = lock(&self.idle).take(bytes);
        let buffer = match kept {
            Some(buffer) => buffer,
            None => self.context.alloc_unpooled(bytes)?,
        };
        Ok(ResultMemory {
            buffer: Some(buffer),
            cache: Arc::clone(self),
        })
    }

    pub(crate) fn cached_bytes(&self) -> usize {
        lock(&self.idle).bytes
    }

    /// Starts to free all that is kept. The release queue finishes that.
    pub(crate) fn trim(&self) {
        let idle = mem::take(&mut *lock(&self.idle));
        self.free(idle.buffers.into_values().flatten());
    }

    fn put(&self, buffer: DeviceBuffer<u8>) {
        if buffer.len() > MOST_KEPT_BYTES {
            return self.free(iter::once(buffer));
        }
        let mut idle = lock(&self.idle);
        // All the rest goes, so that sizes which are no longer asked for do not fill the cache.
        let is_full = idle.bytes + buffer.len() > MOST_KEPT_BYTES;
        let surplus = if is_full {
            mem::take(&mut *idle)
        } else {
            Idle::default()
        };
        idle.keep(buffer);
        drop(idle);
        self.free(surplus.buffers.into_values().flatten());
    }

    /// Frees in stream order, since `cuMemFree` holds up every thread until the GPU is idle.
    fn free(&self, buffers: impl Iterator<Item = DeviceBuffer<u8>>) {
        let mut buffers = buffers.peekable();
        if buffers.peek().is_none() || !self.context.capabilities().pools {
            return;
        }
        let free = || -> Result<()> {
            let stream = get_or_make(&self.stream, || self.context.create_stream())?;
            let mut bytes = 0;
            (buffers.inspect(|it| bytes += it.len())).try_for_each(|it| stream.free(it))?;
            let fence = Fence::record(&[stream], []);
            let finish = fence.events().next().cloned().map(FinishFree);
            let entry = (Kind::Tensor, stream.device(), bytes);
            drop_after(entry, [&fence], None, finish);
            Ok(())
        };
        if let Err(error) = self.context.device().cuda().beside_captures(free) {
            log_at!(Debug, "results wait for the GPU to be idle: {error}");
        }
    }
}

/// The driver gives plain memory back only once a thread has waited for its free. A query does not
/// count.
struct FinishFree(Completion);

impl Drop for FinishFree {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
    }
}

/// Rounds a size that may be kept up by at most an eighth, so that close sizes share buffers.
fn size_class(bytes: usize) -> usize {
    if bytes > MOST_KEPT_BYTES {
        return bytes;
    }
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(GRANULE))
}

impl Idle {
    fn take(&mut self, bytes: usize) -> Option<DeviceBuffer<u8>> {
        let buffer = self.buffers.get_mut(&bytes)?.pop_back()?;
        self.bytes -= bytes;
        Some(buffer)
    }

    fn keep(&mut self, buffer: DeviceBuffer<u8>) {
        self.bytes += buffer.len();
        self.buffers
            .entry(buffer.len())
            .or_default()
            .push_back(buffer);
    }
}

impl ResultMemory {
    /// The address, and the bytes that were allocated.
    pub(crate) fn extent(&self) -> (u64, usize) {
        (self.buffer.as_ref()).map_or((0, 0), |it| (it.address(), it.len()))
    }
}

impl Drop for ResultMemory {
    fn drop(&mut self) {
        // A forked child may not take the cache's lock.
        let is_usable = self.cache.context.device().cuda().ensure_usable().is_ok();
        if let Some(buffer) = self.buffer.take().filter(|it| is_usable && !it.is_empty()) {
            self.cache.put(buffer);
        }
    }
}
