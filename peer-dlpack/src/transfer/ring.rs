//! GPU to GPU in chunks: one stream fills the cells of a ring while another drains them.
//!
//! The streams wait on each other's events, so the host queues the whole move without waiting.

use std::ops::Range;

use cuda_safe::internal::{Backoff, Fence};
use smallvec::SmallVec;

use super::Transfer;
use super::gpu_copy::GpuEnd;
use crate::error::{Result, unless_full};
use crate::plan::{BatchLayout, Chunks, CopyPlan, Packed};
use crate::pool::{Gpu, LARGEST_SLOT, SCRATCH_BYTES, SlotUse};

/// Two cells would do if both directions kept exact pace.
const STAGED_DEPTH: usize = 4;
/// How far an interruptible call runs ahead. A full queue blocks inside the driver.
const CHUNKS_AHEAD: usize = 64;

impl<'a> Transfer<'a, '_> {
    /// Through pinned host memory, using both GPUs' links at once.
    pub(crate) fn staged(&mut self, src: &'a Gpu, dst: &'a Gpu) -> Result<()> {
        let total = BatchLayout::bytes_of(self.plans);
        let wanted = |slot_bytes| Chunks::slots_wanted(total, slot_bytes, STAGED_DEPTH);
        let usage = if self.options.blocks() {
            SlotUse::Blocking(total)
        } else {
            SlotUse::Queued
        };
        let (slots, slot_bytes) = self.lease_slots(src, usage, wanted)?;
        let chunks = Chunks::new(total, &slots, slot_bytes, STAGED_DEPTH);
        if let ([plan], 1) = (self.plans, chunks.count())
            && plan.is_flat()
        {
            return self.staged_whole([src, dst], plan, chunks.staging(0));
        }
        self.lease_stream(src)
            .and_then(|()| self.lease_stream(dst))?;
        // SAFETY: the transfer's promise; the slots are leased, and `ring` orders each cell.
        let cross = |end: &GpuEnd<'_>, window, cell| unsafe { end.cross_link(window, cell) };
        let source = self.end_at_slots(src, 0, Packed::Dst)?;
        let target = self.end_at_slots(dst, 1, Packed::Src)?;
        self.ring([&source, &target], &chunks, cross, cross)
    }

    /// A flat copy that fills one `cell`. Nothing can overlap, so the caller's own streams serve.
    fn staged_whole(&mut self, [src, dst]: [&'a Gpu; 2], plan: &CopyPlan, cell: u64) -> Result<()> {
        let mut chosen = SmallVec::<[_; 2]>::new();
        chosen.push(self.choose_stream(src, |_| true)?);
        if dst.context != src.context {
            chosen.push(self.choose_stream(dst, |_| true)?);
        }
        let streams: SmallVec<[_; 2]> = chosen.into_iter().map(|it| self.stream(it)).collect();
        let (sender, receiver) = (streams[0], streams[streams.len() - 1]);
        // SAFETY: the transfer's promise; the cell is leased, and is read after it is written.
        self.run(&streams, self.options.blocks(), || unsafe {
            sender.copy_raw(cell, plan.src, plan.run)?;
            if streams.len() > 1 {
                receiver.join(sender)?;
            }
            Ok(receiver.copy_raw(plan.dst, cell, plan.run)?)
        })
    }

    /// By peer access, from scratch to scratch. It serves strided tensors, and any kind of memory
    /// for which direct copies have not been proved. With no room for that, it stages if it `may`.
    pub(crate) fn relayed(&mut self, src: &'a Gpu, dst: &'a Gpu, may_stage: bool) -> Result<()> {
        self.lease_stream(src)
            .and_then(|()| self.lease_stream(dst))?;
        let scratch = |index: usize| self.streams[index].get().scratch();
        let both = scratch(0).and_then(|outgoing| Ok((outgoing, scratch(1)?)));
        let both = if may_stage {
            unless_full(both)?
        } else {
            Some(both?)
        };
        let Some((outgoing, incoming)) = both else {
            self.streams.clear();
            return self.staged(src, dst);
        };
        let cells: [u64; SCRATCH_BYTES / LARGEST_SLOT] =
            std::array::from_fn(|cell| incoming + (cell * LARGEST_SLOT) as u64);
        let total = BatchLayout::bytes_of(self.plans);
        let chunks = Chunks::new(total, &cells, LARGEST_SLOT, STAGED_DEPTH);
        // SAFETY: the transfer's promise; the streams are leased, only the sender's uses its
        // scratch memory, and `ring` orders each cell of the receiver's.
        let send = |end: &GpuEnd<'_>, window: Range<usize>, cell| unsafe {
            let (bytes, to, from) = (window.len(), (&dst.context, cell), (&src.context, outgoing));
            end.repack(window, outgoing)?;
            Ok(end.stream.copy_peer_raw(to, from, bytes)?)
        };
        // SAFETY: as above.
        let receive = |end: &GpuEnd<'_>, window, cell| unsafe { end.repack(window, cell) };
        let source = self.end(src, 0, Packed::Dst)?;
        let target = self.end(dst, 1, Packed::Src)?;
        self.ring([&source, &target], &chunks, send, receive)
    }

    /// Passes every chunk from the source's stream, which fills its cell, to the target's.
    fn ring(
        &self,
        [source, target]: [&GpuEnd<'_>; 2],
        chunks: &Chunks,
        fill: impl Fn(&GpuEnd<'_>, Range<usize>, u64) -> Result<()>,
        drain: impl Fn(&GpuEnd<'_>, Range<usize>, u64) -> Result<()>,
    ) -> Result<()> {
        let (sender, receiver) = (source.stream, target.stream);
        let (blocks, interrupt) = (self.options.blocks(), self.options.interrupt);
        self.run(&[sender, receiver], blocks, || {
            let (mut backoff, mut last_fence) = (Backoff::new(interrupt), None);
            for chunk in 0..chunks.count() {
                let cell = chunks.cell(chunk);
                let (filled, drained) = (&sender.events[cell], &receiver.events[cell]);
                if chunk >= chunks.depth() {
                    sender.wait(drained)?;
                }
                fill(source, chunks.window(chunk), chunks.staging(chunk))?;
                sender.record(filled)?;
                receiver.wait(filled)?;
                drain(target, chunks.window(chunk), chunks.staging(chunk))?;
                if chunk + chunks.depth() < chunks.count() {
                    receiver.record(drained)?;
                }
                if blocks && interrupt.is_some() && (chunk + 1).is_multiple_of(CHUNKS_AHEAD) {
                    let earlier = last_fence.replace(Fence::record(&[receiver], []));
                    earlier.map_or(Ok(()), |it| it.wait(interrupt))?;
                    backoff.progressed()?;
                }
            }
            Ok(())
        })
    }
}
