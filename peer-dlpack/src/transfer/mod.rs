//! Carrying out the copies of one path.
//!
//! A [`Transfer`] leases what its path needs from the pools, and queues its copies inside
//! [`Transfer::run`], which orders them after earlier moves and between the caller's streams. That
//! ends in one [`Fence`]. The tensors note the fence, and so do the leases when the transfer drops.
//! A captured transfer has no fence and no share of the pools: `captured` makes what it needs.
//!
//! `single` has the paths that need no staging, `pageable` those between pageable memory and a GPU,
//! and `ring` those between two GPUs in chunks. `gpu_copy` queues a chunk's copies on one GPU, and
//! `blocks` those that lists of indices pick. `engines` has the driver's copies that they all use.

mod blocks;
mod captured;
mod engines;
mod gpu_copy;
mod pageable;
mod ring;
mod single;

use std::cell::OnceCell;
use std::sync::Arc;

use cuda_safe::internal::{Fence, Fences, StreamInfo, has_batches};
use cuda_safe::{Completion, StreamRef};
use smallvec::SmallVec;

use crate::error::{Error, ErrorKind, Result};
use crate::host::{Narrowing, StoreTuner, ThreadLimit};
use crate::options::Options;
use crate::plan::{BatchLayout, Blocks, CopyPlan};
use crate::pool::{CopyStream, Gpu, Lease, Slot, SlotUse, StagingPool, Table};

/// What all the GPUs of a mover share.
pub(crate) struct StagingResources {
    pub(crate) pool: StagingPool,
    pub(crate) tuner: StoreTuner,
    pub(crate) threads: ThreadLimit,
}

/// Copies that take one path together, and what they have leased.
pub(crate) struct Transfer<'a, 'o> {
    staging: &'a StagingResources,
    options: &'a Options<'o>,
    plans: &'a [CopyPlan],
    /// The earlier moves of its tensors, whose faults are its own.
    after: &'a [Fence],
    /// An event on a GPU that it writes to, but has no stream on.
    fault_check: Option<&'a Completion>,
    slots: Option<Lease<'a, Slot>>,
    streams: SmallVec<[Lease<'a, CopyStream>; 2]>,
    table: Option<Lease<'a, Table>>,
    /// For plans that stand for one copy for each pair of indices.
    pub(crate) blocks: Option<Blocks<'a>>,
    /// For an upload whose plan stands for a source of twice the bytes.
    pub(crate) narrowing: Option<&'a Arc<Narrowing>>,
    /// Whether the GPUs' tensors are all in their own memory.
    pub(crate) is_device_memory: bool,
    /// Set once work may have been queued. The tensors must outlive it, also after an error.
    pub(crate) fence: OnceCell<Fence>,
}

/// A place among the options' streams, or among a transfer's leases.
#[derive(Clone, Copy)]
enum ChosenStream {
    Caller(usize),
    Leased(usize),
}

impl<'a, 'o> Transfer<'a, 'o> {
    /// # Safety
    ///
    /// The plans must describe valid memory of the kinds that the path then called expects, with no
    /// overlap. It must stay valid until that call returns and `fence` is over, and be free of
    /// conflicting access once `after` and the options' streams are waited for.
    pub(crate) unsafe fn new(
        staging: &'a StagingResources,
        options: &'a Options<'o>,
        plans: &'a [CopyPlan],
        after: &'a [Fence],
    ) -> Self {
        Self {
            staging,
            options,
            plans,
            after,
            fault_check: None,
            slots: None,
            streams: SmallVec::new(),
            table: None,
            blocks: None,
            narrowing: None,
            is_device_memory: false,
            fence: OnceCell::new(),
        }
    }

    /// Moves on one stream run in turn anyway, so they can share what they lease.
    fn caller(&self) -> Option<StreamInfo> {
        self.options.streams.first().map(|it| it.stream_info())
    }

    fn lease_stream(&mut self, gpu: &'a Gpu) -> Result<()> {
        self.streams.push(match self.options.capture {
            Some(stream) => gpu.fork_stream(stream, BatchLayout::bytes_of(self.plans))?,
            None => gpu.lease_stream(self.caller())?,
        });
        Ok(())
    }

    /// The caller's stream of `gpu` that `suits`, or else a new lease. See [`stream`](Self::stream).
    fn choose_stream(
        &mut self,
        gpu: &'a Gpu,
        suits: impl Fn(&StreamRef) -> bool,
    ) -> Result<ChosenStream> {
        let is_its = |stream: &&StreamRef| *stream.context() == gpu.context && suits(stream);
        if let Some(index) = self.options.streams.iter().position(is_its) {
            return Ok(ChosenStream::Caller(index));
        }
        self.lease_stream(gpu)?;
        Ok(ChosenStream::Leased(self.streams.len() - 1))
    }

    fn stream(&self, chosen: ChosenStream) -> &StreamRef {
        match chosen {
            ChosenStream::Caller(index) => self.options.streams[index],
            ChosenStream::Leased(index) => self.streams[index].get(),
        }
    }

    /// Leases up to `wanted(slot size)` slots, and returns their addresses and that size.
    fn lease_slots(
        &mut self,
        gpu: &Gpu,
        usage: SlotUse,
        wanted: impl Fn(usize) -> usize,
    ) -> Result<(SmallVec<[u64; 8]>, usize)> {
        if let Some(stream) = self.options.capture {
            return self.graph_slots(gpu, stream, wanted);
        }
        let (user, interrupt) = ((self.caller(), usage), self.options.interrupt);
        let lease = (self.staging.pool).lease(&gpu.context, user, interrupt, wanted)?;
        let slots = self.slots.insert(lease);
        let addresses = slots.values().map(Slot::address).collect();
        Ok((addresses, slots.get().bytes()))
    }

    /// Whether batches serve its copies. With managed memory the driver queues each copy of a batch
    /// alone, so a thousand fill the stream's queue and make the host wait.
    fn may_batch(&self, gpu: &Gpu) -> bool {
        self.is_device_memory && has_batches(&gpu.context)
    }

    fn are_slots_pinned(&self) -> bool {
        (self.slots.iter().flat_map(Lease::values)).all(Slot::is_pinned)
    }

    /// Blocks until the host may touch memory that earlier moves use, and the streams if asked.
    fn wait_on_host(&self, for_streams: bool) -> Result<()> {
        (self.after.iter()).try_for_each(|it| it.wait(self.options.interrupt))?;
        match for_streams {
            true => self.options.wait_for_streams(),
            false => Ok(()),
        }
    }

    /// Runs `enqueue` after all earlier work and before the caller's later work, and waits for it
    /// if `blocks`. Call it once.
    ///
    /// Only the first of `streams` waits for earlier work, and only the last is waited for:
    /// `enqueue` must order each stream's work after its predecessor's.
    fn run(
        &self,
        streams: &[&StreamRef],
        blocks: bool,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if let Some(caller) = self.options.capture {
            return captured::run(caller, streams, enqueue);
        }
        let first = streams[0];
        let is_other = |stream: &&&StreamRef| stream.stream_info() != first.stream_info();
        let mut earlier = Fences::from(self.after);
        let leased = self.slots.iter().flat_map(Lease::busy);
        for fence in leased.chain(self.streams.iter().flat_map(Lease::busy)) {
            if !earlier.contains(fence) {
                earlier.push(fence.clone());
            }
        }
        (earlier.iter()).try_for_each(|it| it.order_before(first, false))?;
        let others = (self.options.streams.iter()).chain(&self.options.producers);
        others.filter(is_other).try_for_each(|it| first.join(it))?;

        let queued = enqueue();
        let upstream = self.after.iter().flat_map(Fence::events);
        let record = || Fence::record(streams, upstream.chain(self.fault_check));
        let fence = self.fence.get_or_init(record);
        let mut result = queued.and(fence.ensure_recorded().map_err(Error::from));

        // After a fault on one GPU, the other may wait for ever.
        let is_abandoned =
            |error: &Error| error.is_fault() || error.kind() == ErrorKind::Interrupted;
        if blocks && !result.as_ref().is_err_and(is_abandoned) {
            result = result.and(fence.wait(self.options.interrupt).map_err(Error::from));
            if result.is_ok() {
                // The earlier moves are over too. Knowing it lets their tensors go at the drop.
                earlier.iter().for_each(|it| drop(it.is_done()));
            }
        }
        let last = streams[streams.len() - 1].stream_info();
        for stream in &self.options.streams {
            // After a failure, the last stream may not follow the others.
            let follows_all = result.is_ok() || streams.len() == 1;
            if !(stream.stream_info() == last && follows_all) {
                let ordered = fence.order_before(stream, result.is_ok());
                result = result.and(ordered.map_err(Error::from));
            }
        }
        result
    }
}

impl Drop for Transfer<'_, '_> {
    fn drop(&mut self) {
        let caller = self.caller();
        if let Some(fence) = self.fence.get() {
            (self.slots.iter_mut()).for_each(|it| it.set_busy(fence, caller));
            (self.table.iter_mut()).for_each(|it| it.set_busy(fence, caller));
            (self.streams.iter_mut()).for_each(|it| it.set_busy(fence, caller));
        }
    }
}
