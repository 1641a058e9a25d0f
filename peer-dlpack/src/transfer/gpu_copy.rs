//! The GPU's end of a copy: by copy engine where the layout suits it, and otherwise by kernel.
//! With no kernels or no scratch memory it is slower, and still exact.

use std::cell::OnceCell;
use std::ops::Range;

use cuda_safe::internal::{Interrupt, takes_batches};

use super::Transfer;
use super::engines::{MOST_TRANSFERS, copy_all_by_engine, copy_by_engine};
use crate::error::{Result, unless_full};
use crate::kernels::Kernels;
use crate::plan::{BatchLayout, Packed, Segment};
use crate::pool::{CopyStream, Gpu};

/// A stream's queue holds about six times as many copies, and a kernel packs hundreds in one call.
const MOST_BATCHED: usize = 4096;

impl Gpu {
    /// The kernels, if they are to be used for a move of `segments`.
    pub(super) fn kernels_for<'a>(
        &self,
        segments: impl Iterator<Item = Segment<'a>>,
    ) -> Result<Option<&Kernels>> {
        let max_pitch = self.context.capabilities().max_pitch;
        let times = segments.map(|segment| segment.rectangle_time(max_pitch));
        self.kernels.if_worth(|| times.sum())
    }
}

/// The tensors of one GPU in a pipeline, and the stream that serves them.
pub(super) struct GpuEnd<'a> {
    gpu: &'a Gpu,
    pub(super) stream: &'a CopyStream,
    pub(super) batch: BatchLayout,
    interrupt: Interrupt<'a>,
    /// Whether many copies to or from the slots are one driver call.
    takes_batches: bool,
    /// Each is asked for once in a move, when first needed.
    kernels: OnceCell<Result<Option<&'a Kernels>>>,
    scratch: OnceCell<Result<Option<u64>>>,
}

impl Transfer<'_, '_> {
    /// The end for its `index`th leased stream, which must be of `gpu`. It makes no batches.
    pub(super) fn end<'e>(
        &'e self,
        gpu: &'e Gpu,
        index: usize,
        packed: Packed,
    ) -> Result<GpuEnd<'e>> {
        let cuda = gpu.context.device().cuda();
        let mut batch = BatchLayout::new(self.plans, packed)?;
        batch.join_neighbours(|address| Ok(cuda.pointer_info(address)?.map(|it| it.range.end)))?;
        Ok(GpuEnd {
            gpu,
            stream: self.streams[index].get(),
            batch,
            takes_batches: false,
            interrupt: self.options.interrupt,
            kernels: OnceCell::new(),
            scratch: OnceCell::new(),
        })
    }

    /// As [`end`](Self::end), for copies to or from the slots, in batches where those serve.
    pub(super) fn end_at_slots<'e>(
        &'e self,
        gpu: &'e Gpu,
        index: usize,
        packed: Packed,
    ) -> Result<GpuEnd<'e>> {
        let mut end = self.end(gpu, index, packed)?;
        end.takes_batches =
            self.is_device_memory && takes_batches(end.stream) && self.are_slots_pinned();
        if end.takes_batches && end.batch.copies() > MOST_BATCHED {
            // Behind a stalled stream they would fill the driver's queue, where no interrupt is seen.
            end.takes_batches = self.options.blocks();
            if end.takes_batches && self.options.interrupt.is_some() {
                self.wait_on_host(true)?;
            }
        }
        Ok(end)
    }
}

impl<'a> GpuEnd<'a> {
    fn kernels(&self) -> Result<Option<&'a Kernels>> {
        let all = || self.batch.segments(0..self.batch.bytes(), 0);
        self.kernels
            .get_or_init(|| self.gpu.kernels_for(all()))
            .clone()
    }

    fn scratch(&self) -> Result<Option<u64>> {
        self.scratch
            .get_or_init(|| unless_full(self.stream.scratch()))
            .clone()
    }

    /// Queues moving `window` between the tensors and the host memory at `staging`.
    ///
    /// # Safety
    ///
    /// The tensors and that memory must stay valid and free of conflicting access until the copies
    /// have run, and the window must fit a slot.
    pub(super) unsafe fn cross_link(&self, window: Range<usize>, staging: u64) -> Result<()> {
        let (stream, context) = (self.stream, &self.gpu.context);
        let mut segments = self.batch.segments(window.clone(), staging);
        let suits =
            |segment: Segment<'_>| segment.suits_copy_engine(context.capabilities().max_pitch);
        let is_few = segments.clone().nth(MOST_TRANSFERS).is_none();
        let is_simple = segments.clone().all(suits)
            && (is_few || self.takes_batches || self.kernels()?.is_none());
        // SAFETY: the caller's promise. Only this stream uses its scratch, which fits a slot.
        unsafe {
            if is_simple && !is_few && self.takes_batches {
                return copy_all_by_engine(stream, segments, self.interrupt);
            } else if !is_simple {
                if let Some(scratch) = self.scratch()? {
                    let bytes = window.len();
                    return if self.batch.packed() == Packed::Dst {
                        self.repack(window, scratch)?;
                        Ok(stream.copy_raw(staging, scratch, bytes)?)
                    } else {
                        stream.copy_raw(scratch, staging, bytes)?;
                        self.repack(window, scratch)
                    };
                }
                if context.can_reach(staging)? {
                    return self.repack(window, staging);
                }
            }
            segments.try_for_each(|segment| copy_by_engine(stream, &segment, self.interrupt))
        }
    }

    /// Queues moving `window` between the tensors and memory at `packed` that kernels reach.
    ///
    /// # Safety
    ///
    /// As for [`cross_link`](Self::cross_link).
    pub(super) unsafe fn repack(&self, window: Range<usize>, packed: u64) -> Result<()> {
        let stream = self.stream;
        let mut segments = self.batch.segments(window, packed);
        let mut flat = segments.clone().filter(Segment::is_flat);
        let mut strided = segments.clone().filter(|it| !it.is_flat()).peekable();
        let is_many = flat.clone().nth(MOST_TRANSFERS).is_some();
        let kernels = if is_many || strided.peek().is_some() {
            self.kernels()?
        } else {
            None
        };
        // SAFETY: the caller's promise; a window is far shorter than 4 GiB.
        unsafe {
            let Some(kernels) = kernels else {
                return segments
                    .try_for_each(|segment| copy_by_engine(stream, &segment, self.interrupt));
            };
            if is_many {
                kernels.copy_all(stream, flat, packed, self.batch.packed() == Packed::Dst)?;
            } else {
                flat.try_for_each(|segment| copy_by_engine(stream, &segment, self.interrupt))?;
            }
            strided.try_for_each(|segment| kernels.copy(stream, &segment))
        }
    }
}
