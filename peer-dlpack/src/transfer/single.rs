//! Paths that need no staging: one driver call for each tensor, or none.

use cuda_safe::StreamRef;
use cuda_safe::internal::Backoff;

use super::Transfer;
use super::engines::{MOST_TRANSFERS, copy_all_by_engine, copy_by_engine};
use crate::error::Result;
use crate::host::{HostCopyJob, configure};
use crate::plan::{BatchLayout, Chunks, CopyPlan, Packed, Segment};
use crate::pool::Gpu;

impl<'a> Transfer<'a, '_> {
    /// Copies within host memory.
    pub(crate) fn on_host(&mut self) -> Result<()> {
        self.wait_on_host(true)?;
        let chunks = Chunks::unstaged(BatchLayout::bytes_of(self.plans));
        let config = configure(self.plans, &self.staging.threads, false);
        let job = HostCopyJob::new(self.plans, Packed::Neither, &chunks, &config, None)?;
        // SAFETY: the transfer's promise, and the wait above.
        unsafe { job.open(0) };
        let mut backoff = Backoff::new(self.options.interrupt).awake();
        while !job.has_finished(0) {
            if job.copy_a_piece() {
                backoff.progressed()
            } else {
                backoff.idle()
            }?;
        }
        Ok(())
    }

    /// Copies within a GPU, or if `crosses_link` between it and pinned memory that it reaches.
    pub(crate) fn on_gpu(&mut self, gpu: &'a Gpu, crosses_link: bool) -> Result<()> {
        let max_pitch = gpu.context.capabilities().max_pitch;
        // Within a GPU, a kernel outruns a 2D copy.
        let wants_kernel = |segment: &Segment<'_>| {
            !(segment.is_flat() || (crosses_link && segment.suits_copy_engine(max_pitch)))
        };
        let segments = self.plans.iter().map(CopyPlan::whole);
        let mut strided = segments.clone().filter(wants_kernel).peekable();
        let (blocks, interrupt) = (self.options.blocks(), self.options.interrupt);
        let is_list = crosses_link && self.plans.len() > MOST_TRANSFERS;
        let kernels = match strided.peek() {
            Some(_) => gpu.kernels_for(strided)?,
            None if is_list && self.may_batch(gpu) => {
                let suits = |stream: &StreamRef| !stream.as_raw().is_default();
                // SAFETY: the transfer's promise.
                return self.run_on(gpu, suits, blocks, |stream| unsafe {
                    copy_all_by_engine(stream, segments, interrupt)
                });
            }
            None => None,
        };
        self.run_each(gpu, blocks, |stream, segment| {
            // SAFETY: the transfer's promise.
            unsafe {
                match kernels.filter(|_| wants_kernel(segment)) {
                    Some(kernels) => kernels.copy(stream, segment),
                    None => copy_by_engine(stream, segment, interrupt),
                }
            }
        })
    }

    /// Copies flat tensors between two GPUs, by peer access that is proved for their memory.
    pub(crate) fn direct(&mut self, src: &'a Gpu, dst: &'a Gpu) -> Result<()> {
        self.fault_check = Some(dst.fault_check()?);
        self.run_each(src, self.options.blocks(), |stream, segment| {
            let (to, from) = ((&dst.context, segment.dst), (&src.context, segment.src));
            // SAFETY: the transfer's promise.
            Ok(unsafe { stream.copy_peer_raw(to, from, segment.run) }?)
        })
    }

    /// Leaves small flat copies of pageable memory to the driver, which stages them itself.
    pub(crate) fn by_driver(&mut self, gpu: &'a Gpu) -> Result<()> {
        // The driver would do this waiting too, but could not be interrupted.
        self.wait_on_host(self.options.interrupt.is_some())?;
        // SAFETY: the transfer's promise; this blocks, as the driver need not be done on return.
        self.run_each(gpu, true, |stream, segment| unsafe {
            copy_by_engine(stream, segment, None)
        })
    }

    /// Queues each copy on the caller's stream of `gpu`, or else on one of ours.
    fn run_each(
        &mut self,
        gpu: &'a Gpu,
        blocks: bool,
        enqueue: impl Fn(&StreamRef, &Segment<'_>) -> Result<()>,
    ) -> Result<()> {
        let plans = self.plans;
        let each =
            |stream: &StreamRef| plans.iter().try_for_each(|it| enqueue(stream, &it.whole()));
        self.run_on(gpu, |_| true, blocks, each)
    }

    /// Runs `enqueue` on the caller's stream of `gpu` if that `suits`, or else on one of ours.
    pub(super) fn run_on(
        &mut self,
        gpu: &'a Gpu,
        suits: impl Fn(&StreamRef) -> bool,
        blocks: bool,
        enqueue: impl FnOnce(&StreamRef) -> Result<()>,
    ) -> Result<()> {
        let stream = self.choose_stream(gpu, suits)?;
        let stream = self.stream(stream);
        (gpu.context).with_current(|| self.run(&[stream], blocks, || enqueue(stream)))?
    }
}
