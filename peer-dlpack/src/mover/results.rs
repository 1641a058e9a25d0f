//! Moves into new tensors.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{mem, slice};

use cuda_safe::internal::{Backoff, Interrupt, Kind, Label};

use super::Mover;
use super::copy::refuse_capture;
use crate::device::Device;
use crate::error::{Error, Result, unless_full};
use crate::headroom::ensure_headroom;
use crate::host::HostMemory;
use crate::options::Options;
use crate::pool::Gpu;
use crate::tensor::{Storage, Tensor, are_exports_put_off, force_exports};

/// New results wait while dropped ones hold more than this, or than they need themselves.
const MOST_DROPPED_BYTES: usize = 256 << 20;
/// How long that wait lasts. The work that the dropped ones wait for may be waiting for the caller.
const WAIT_FOR_DROPPED: Duration = Duration::from_secs(5);

impl Mover {
    /// A copy of `src` on `device`, even if it is there already.
    ///
    /// A dense tensor keeps its strides, in whichever order its axes are. Any other becomes
    /// row-major. While dropped results hold over 256 MiB of the GPU, or it is full, this waits
    /// for them to be freed.
    pub fn to(&self, src: &Tensor, device: Device, options: &Options<'_>) -> Result<Tensor> {
        Ok(self
            .to_many(slice::from_ref(src), device, options)?
            .remove(0))
    }

    /// Copies of `srcs` on `device`, as one batch. Each owns its memory, and frees it when dropped.
    pub fn to_many(
        &self,
        srcs: &[Tensor],
        device: Device,
        options: &Options<'_>,
    ) -> Result<Vec<Tensor>> {
        refuse_capture(options)?;
        srcs.iter().try_for_each(|src| self.ensure_real(src))?;
        let mut results = match device {
            Device::Cpu => new_results(srcs, device, |bytes| {
                let memory = HostMemory::new(bytes)?;
                Ok((memory.address(), Storage::new(Box::new(memory))))
            })?,
            Device::Cuda(gpu) => {
                let gpu = self.devices()?.gpu(gpu)?;
                let total = (srcs.iter().map(Tensor::byte_len)).fold(0, usize::saturating_add);
                let allocate = |bytes| allocate(gpu, bytes, options.interrupt);
                gpu.context.device().cuda().beside_captures(|| {
                    limit_dropped(gpu, total.max(MOST_DROPPED_BYTES), options.interrupt)?;
                    new_results(srcs, device, allocate)
                })?
            }
        };
        self.copy_all(&mut results, srcs, &[], options)?;
        Ok(results)
    }

    /// Check a source before allocating, so that a false shape is not refused as a lack of memory.
    pub(super) fn ensure_real(&self, src: &Tensor) -> Result<()> {
        match src.device() {
            Device::Cuda(_) if !src.is_empty() => self.devices()?.locate("source", src).map(drop),
            _ => Ok(()),
        }
    }
}

/// A tensor like each of `srcs`, in the memory that `allocate` gives for its size. Its bytes are
/// uninitialised, so it must not be seen before a copy into it has succeeded.
fn new_results(
    srcs: &[Tensor],
    device: Device,
    allocate: impl Fn(usize) -> Result<(u64, Storage)>,
) -> Result<Vec<Tensor>> {
    /// The results use the headroom up, as the driver does for them. So it is checked again after
    /// this many, and whenever one lies in another block of addresses.
    const CHECK_EVERY: usize = 256;
    const BLOCK: u64 = 1 << 20;
    ensure_headroom(srcs.len(), size_of::<Tensor>())?;
    let (mut results, mut block) = (Vec::with_capacity(srcs.len()), 0);
    for src in srcs {
        let (address, storage) = allocate(src.byte_len())?;
        let is_new = mem::replace(&mut block, address / BLOCK) != block;
        if is_new || results.len().is_multiple_of(CHECK_EVERY) {
            ensure_headroom(srcs.len(), 0)?;
        }
        results.push(src.like(src.layout.of_copy(), device, address, storage));
    }
    Ok(results)
}

/// The bytes of dropped tensors that wait to be freed on `gpu`, after freeing those that can be.
fn dropped_bytes(gpu: &Gpu) -> usize {
    let device = gpu.context.device();
    let is_tensor = |it: &Label| matches!(it.kind, Kind::Tensor | Kind::Export);
    device.cuda().release_queue().collect(Kind::Export);
    device
        .cuda()
        .release_queue()
        .bytes(|it| is_tensor(it) && it.gpu == device.ordinal())
}

/// Whether those bytes may be waiting for something that the caller has yet to do.
fn may_wait_for_caller(gpu: &Gpu) -> bool {
    are_exports_put_off(&gpu.context) || gpu.context.device().cuda().release_queue().is_stalled()
}

/// Waits until at most `most` bytes are dropped, so that a host far ahead of the GPU cannot fill
/// it. After one wait in vain it waits no more, until the bytes have fallen again.
fn limit_dropped(gpu: &Gpu, most: usize, interrupt: Interrupt<'_>) -> Result<()> {
    let queue = gpu.context.device().cuda().release_queue();
    let is_within = || {
        queue.total_bytes(Kind::Tensor) + queue.total_bytes(Kind::Export) <= most
            || dropped_bytes(gpu) <= most
    };
    let is_in_vain = !is_within()
        && (gpu.results.is_over_limit.load(Relaxed)
            || !(Backoff::new(interrupt).timeout(WAIT_FOR_DROPPED))
                .until(|| Ok::<_, Error>(is_within() || may_wait_for_caller(gpu)))?);
    gpu.results.is_over_limit.store(is_in_vain, Relaxed);
    Ok(())
}

/// Memory for one result. On a full GPU it waits for dropped tensors, as long as they could help.
fn allocate(gpu: &Gpu, bytes: usize, interrupt: Interrupt<'_>) -> Result<(u64, Storage)> {
    let mut memory = unless_full(gpu.results.allocate(bytes))?;
    if memory.is_none() {
        let start = Instant::now();
        force_exports(Some(gpu.context.device().cuda()), Duration::ZERO);
        Backoff::new(interrupt).until(|| -> Result<bool> {
            gpu.results.trim();
            // Count the dropped bytes first: those that go meanwhile then show as free.
            let (dropped, free) = (dropped_bytes(gpu), gpu.context.memory_info()?.free);
            if free >= bytes {
                memory = unless_full(gpu.results.allocate(bytes))?;
            }
            let is_stuck = start.elapsed() > WAIT_FOR_DROPPED && may_wait_for_caller(gpu);
            let coming = dropped + gpu.results.cached_bytes();
            // Half, since the driver rounds up: freeing small tensors gives more than their bytes.
            let is_hopeless = coming == 0 || coming + free < bytes / 2;
            Ok(memory.is_some() || is_hopeless || is_stuck)
        })?;
    }
    let memory = memory.map_or_else(|| gpu.results.allocate(bytes), Ok)?;
    let (address, context) = (memory.address(), gpu.context.clone());
    Ok((address, Storage::on_gpu(Box::new(memory), context, bytes)))
}
