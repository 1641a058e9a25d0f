//! What a transfer does otherwise when it is captured into a graph, and so runs at any later time.

use std::sync::Arc;

use cuda_safe::internal::keep_in_graph;
use cuda_safe::{Pod, StreamRef};
use smallvec::SmallVec;

use super::Transfer;
use super::engines::MOST_TRANSFERS;
use crate::error::Result;
use crate::plan::{BatchLayout, CopyPlan};
use crate::pool::{Gpu, LARGEST_SLOT};

impl Transfer<'_, '_> {
    /// Whether to load the kernels at once: every launch would lose what a move loses without them.
    pub(crate) fn must_load_kernels(&self) -> bool {
        let copies = self.plans.len() * self.blocks.map_or(1, |it| it.count());
        self.options.capture.is_some()
            && (copies > MOST_TRANSFERS || !self.plans.iter().all(CopyPlan::is_flat))
    }

    /// As [`lease_slots`](Self::lease_slots). A ring uses its slots from the start, and never more
    /// bytes than it moves, so the last may be short.
    pub(super) fn graph_slots(
        &self,
        gpu: &Gpu,
        stream: &StreamRef,
        wanted: impl Fn(usize) -> usize,
    ) -> Result<(SmallVec<[u64; 8]>, usize)> {
        let (count, total) = (wanted(LARGEST_SLOT), BatchLayout::bytes_of(self.plans));
        let start = pin_for_graph::<u8>(gpu, stream, total.min(count * LARGEST_SLOT))?;
        let slots = (0..count).map(|slot| start + (slot * LARGEST_SLOT) as u64);
        Ok((slots.collect(), LARGEST_SLOT))
    }
}

/// The address of `len` new pinned elements, which the graph of `stream` keeps.
pub(super) fn pin_for_graph<T: Pod + Send + Sync>(
    gpu: &Gpu,
    stream: &StreamRef,
    len: usize,
) -> Result<u64> {
    let buffer = Arc::new(gpu.context.alloc_pinned::<T>(len)?);
    keep_in_graph(stream, &buffer)?;
    Ok(buffer.address())
}

/// As [`Transfer::run`], for `streams` that are `caller` or its new forks.
pub(super) fn run(
    caller: &StreamRef,
    streams: &[&StreamRef],
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let queued = enqueue();
    let mut forks = (streams.iter()).filter(|it| it.stream_info() != caller.stream_info());
    queued.and(Ok(forks.try_for_each(|fork| caller.join(fork))?))
}
