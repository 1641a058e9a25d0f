//! The tracker, for memory and work that the layer above describes by fences.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Allocation, DeviceBuffer, View, ViewMut};
use crate::context::Context;
use crate::error::Result;
use crate::process;
use crate::release::Kind;
use crate::stream::{Completion, Fence, Fences};
use crate::track::{Access, BorrowedGraphs, Operand, Retained, TrackedStream, Usage, WHOLE_GRAPH};

/// A record of the work on some memory, which views of that memory share.
pub struct TrackedMemory(Record);

enum Record {
    /// It starts at address zero and has no end, so that a view can lie anywhere.
    Own(Allocation),
    Buffer(Allocation),
    /// A range of a buffer's.
    Borrowed {
        allocation: NonNull<Allocation>,
        extent: (u64, usize),
        _retained: Retained,
    },
}

// SAFETY: the pointer stands for a shared reference to an allocation, which is `Sync`.
unsafe impl Send for TrackedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for TrackedMemory {}

impl TrackedMemory {
    /// A new record, for memory of `context` or for pinned memory.
    pub fn new(context: &Context, is_on_host: bool) -> Self {
        let mut allocation = Allocation::owned(context, (0, 0), Kind::Buffer, ());
        allocation.is_on_host = is_on_host;
        Self(Record::Own(allocation))
    }

    /// The record of `buffer`, which it frees.
    pub fn of_buffer<T: Pod>(buffer: DeviceBuffer<T>) -> Self {
        Self(Record::Buffer(buffer.into_allocation()))
    }

    /// The record of `view`, whose memory lives at least as long as the result.
    ///
    /// # Safety
    ///
    /// Once the borrow of `view` has ended, the result may only be dropped, with an owner or without.
    pub unsafe fn of_view(view: View<'_, u8>) -> Self {
        Self(Record::Borrowed {
            allocation: NonNull::from(view.allocation),
            extent: (view.address(), view.len()),
            _retained: view.allocation.usage.retain(),
        })
    }

    pub(crate) fn whole(&self) -> View<'_, u8> {
        match &self.0 {
            Record::Own(allocation) | Record::Buffer(allocation) => {
                View::whole(allocation, usize::MAX)
            }
            Record::Borrowed {
                allocation, extent, ..
            } => {
                // SAFETY: the promise made to `of_view`.
                View::at(unsafe { allocation.as_ref() }, extent.0, extent.1)
            }
        }
    }

    /// Whether its views are of device memory of `context`.
    pub fn is_of(&self, context: &Context) -> bool {
        let allocation = self.whole().allocation;
        !allocation.is_on_host && allocation.context == *context
    }

    /// Begins a read of all that it covers, or if `writes` a write, outside the tracker.
    pub fn begin_use(&self, writes: bool) -> Result<MemoryUse<'_>> {
        MemoryUse::new(self.whole(), writes)
    }

    /// `len` elements at `address`.
    ///
    /// # Safety
    ///
    /// They must be aligned memory of this record's kind, valid until the record drops the owner
    /// that it is [given](Self::with_owner). All other work on them must be noted here. None may
    /// write them while the view lives, or use them while one from [`Self::view_mut`] does.
    pub unsafe fn view<T: Pod>(&self, address: u64, len: usize) -> View<'_, T> {
        View::at(self.whole().allocation, address, len)
    }

    /// # Safety
    ///
    /// As for [`view`](Self::view).
    pub unsafe fn view_mut<T: Pod>(&self, address: u64, len: usize) -> ViewMut<'_, T> {
        // SAFETY: the caller's promise.
        ViewMut::exclusive(unsafe { self.view(address, len) })
    }

    /// Makes the drop of this record also drop `owner`, which holds `bytes`, once no work or graph
    /// uses the memory. The record of a buffer needs no owner.
    pub fn with_owner(mut self, (kind, bytes): (Kind, usize), owner: impl Send + 'static) -> Self {
        if let Record::Own(allocation) = &mut self.0 {
            allocation.bytes = bytes;
            allocation.set_owner(kind, owner);
        }
        self
    }
}

/// A use of memory that no stream of the tracker's makes. No graph that conflicts with it is
/// launched until it is dropped.
pub struct MemoryUse<'a> {
    operand: Operand<'a>,
    context: &'a Context,
    graphs: BorrowedGraphs,
}

impl<'a> MemoryUse<'a> {
    pub(super) fn new(view: View<'a, u8>, writes: bool) -> Result<Self> {
        process::may_call_driver()?;
        let operand = view.operand(Access::of(writes));
        let mut graphs = BorrowedGraphs::default();
        graphs.extend(operand.usage, operand.access, &operand.bytes);
        Ok(Self {
            operand,
            context: view.context(),
            graphs,
        })
    }

    /// The memory's own record and those of the graphs, each with this use of it.
    fn records(&self) -> impl Iterator<Item = (&Usage, Access, &Range<usize>)> {
        let of_graphs = (self.graphs.usages()).map(|it| (it, Access::Read, &WHOLE_GRAPH));
        let own = &self.operand;
        of_graphs.chain([(own.usage, own.access, &own.bytes)])
    }

    /// Fails with `remedy` if such a graph could be launched after the drop, or if `is_scoped` before.
    pub fn ensure_no_launch(&self, is_scoped: bool, remedy: &str) -> Result<()> {
        self.graphs.ensure_no_launch(is_scoped, remedy)
    }

    pub(super) fn wait_on_host(&self) -> Result<()> {
        (self.records()).try_for_each(|(usage, access, bytes)| usage.wait_for_host(access, bytes))
    }

    /// Adds the unfinished work that it must follow.
    pub fn add_pending(&self, fences: &mut Fences) -> Result<()> {
        for (usage, access, bytes) in self.records() {
            for (stream, operation) in usage.conflicts(access, bytes) {
                let end = stream
                    .mark_behind(operation)?
                    .map(|it| Completion(it.event));
                let is_known = |end: &Completion| fences.iter().any(|it| it.ends_at(end));
                fences.extend(end.filter(|end| !is_known(end)).map(Fence::at));
            }
        }
        Ok(())
    }

    /// Notes that it lasts until `fence`.
    pub fn note(&self, fence: &Fence) {
        for end in fence.ends() {
            let end = end.map(|it| Arc::clone(&it.0));
            let (stream, operation) = TrackedStream::ending_at(self.context.raw(), end);
            for (usage, access, bytes) in self.records() {
                usage.record(&stream, operation, access, bytes);
            }
        }
    }
}
