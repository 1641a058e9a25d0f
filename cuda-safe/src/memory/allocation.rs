//! One allocation of any kind, and its release after the work pending on it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};

use super::Registration;
use super::raw_pool::RawPool;
use super::vmm::MappedRange;
use crate::context::Context;
use crate::error::{DriverResult, Error, Result, log_failure, retry};
use crate::process;
use crate::raw::RawContext;
use crate::release::{Kind, Label, Points};
use crate::stream::{StreamRef, WorkKind};
use crate::track::{TrackedStream, Usage};

/// Memory and the work pending on it. Its drop never waits, and frees only after that work.
pub(crate) struct Allocation {
    /// Valid on the host too if pinned: every supported platform has unified addressing.
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) usage: Usage,
    origin: Origin,
    pub(crate) context: Context,
}

/// Which call made the memory, and so which one frees it.
#[derive(Clone)]
enum Origin {
    Plain,
    Pinned,
    /// Host memory that the registration owns.
    Registered(Arc<Registration>),
    /// From this pool, or from the device's current one.
    Pooled(Option<Arc<RawPool>>),
    /// Virtual memory, which the range unmaps.
    Mapped(#[expect(dead_code, reason = "it is only dropped")] Arc<MappedRange>),
    /// Another owner frees it, such as the library that lent it.
    Lent,
}

/// The size of `len` elements, if a slice could have it.
#[inline]
pub(crate) fn byte_len<T>(len: usize) -> Result<usize> {
    len.checked_mul(size_of::<T>())
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| {
            Error::invalid(format!(
                "{len} elements of {} bytes overflow the address space",
                size_of::<T>()
            ))
        })
}

impl Allocation {
    pub(crate) fn plain(context: &Context, bytes: usize) -> Result<Self> {
        Self::blocking(context, bytes, Origin::Plain, |driver| {
            let mut address = 0;
            // SAFETY: `address` is a valid output.
            unsafe { driver.cuMemAlloc_v2(&mut address, bytes) }.map(|()| address)
        })
    }

    /// Zeroed host memory that every context can reach.
    pub(crate) fn pinned(context: &Context, bytes: usize) -> Result<Self> {
        /// Below this, starting threads and listing mappings cost much of what huge pages gain.
        const WORTH_HUGE_PAGES: usize = 16 << 20;
        process::may_call_driver()?;
        if bytes >= WORTH_HUGE_PAGES
            && let Some((address, registration)) = Registration::of_new_pages(context, bytes)
        {
            return Ok(Self::registered(context, address, bytes, registration));
        }
        let allocation = Self::blocking(context, bytes, Origin::Pinned, |driver| {
            let mut pointer = ptr::null_mut();
            let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: `pointer` is a valid output.
            unsafe { driver.cuMemHostAlloc(&mut pointer, bytes, flags) }
                .map(|()| pointer.expose_provenance() as u64)
        })?;
        // SAFETY: the allocation is new, and this long.
        unsafe { allocation.host_pointer::<u8>().write_bytes(0, bytes) };
        Ok(allocation)
    }

    /// The host memory that `registration` owns.
    pub(crate) fn registered(
        context: &Context,
        address: u64,
        bytes: usize,
        registration: Registration,
    ) -> Self {
        Self {
            address,
            bytes,
            usage: Usage::default(),
            origin: Origin::Registered(Arc::new(registration)),
            context: context.clone(),
        }
    }

    /// The first `bytes` of `range`, which must be mapped.
    pub(super) fn mapped(context: &Context, range: &Arc<MappedRange>, bytes: usize) -> Self {
        Self {
            address: range.start,
            bytes,
            usage: Usage::default(),
            origin: Origin::Mapped(Arc::clone(range)),
            context: context.clone(),
        }
    }

    fn blocking(
        context: &Context,
        bytes: usize,
        origin: Origin,
        allocate: impl Fn(Driver) -> DriverResult<u64>,
    ) -> Result<Self> {
        process::may_call_driver()?;
        let releases = context.device().cuda().release_queue();
        releases.reclaim_if_large();
        // The driver refuses a size of zero.
        let call = || context.raw().call(&allocate);
        let address = match bytes {
            0 => 0,
            _ => releases.retry_when_full(context.device().ordinal(), call)?,
        };
        Ok(Self {
            address,
            bytes,
            usage: Usage::default(),
            origin,
            context: context.clone(),
        })
    }

    // So that the result is built in place. It is large enough for a move to show.
    #[inline(always)]
    pub(crate) fn pooled(
        stream: &StreamRef,
        pool: Option<&Arc<RawPool>>,
        bytes: usize,
    ) -> Result<Self> {
        stream.ensure_trackable()?;
        let (mut address, mut created, tracked) = (0, 0, &stream.tracked);
        // SAFETY: the stream and the pool are alive, and `address` is a valid output.
        let mut call = |driver: Driver, stream| unsafe {
            match pool.map(|pool| pool.handle()) {
                Some(pool) => driver.cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream),
                None => driver.cuMemAllocAsync(&mut address, bytes, stream),
            }
        };
        let allocate = || match tracked.is_owned() {
            true => (tracked.call(&mut call)).map(|()| created = tracked.timeline.number()),
            false => stream.numbered(
                WorkKind::Light,
                || tracked.call(&mut call),
                |it| created = it,
            ),
        };
        if bytes > 0 {
            let device = stream.device();
            (device.cuda().release_queue()).retry_when_full(device.ordinal(), allocate)?;
        }
        Ok(Self {
            address,
            bytes,
            usage: Usage::created_by(&stream.tracked, created),
            origin: Origin::Pooled(pool.cloned()),
            context: stream.context().clone(),
        })
    }

    /// Another library's device memory, which may be used after this point of `stream`.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until all the work that the result records has run.
    #[cfg(feature = "cudarc")]
    pub(crate) unsafe fn lent(stream: &StreamRef, address: u64, bytes: usize) -> Result<Self> {
        let mut created = 0;
        stream.numbered(WorkKind::Light, || Ok(()), |number| created = number)?;
        Ok(Self {
            address,
            bytes,
            usage: Usage::created_by(&stream.tracked, created),
            origin: Origin::Lent,
            context: stream.context().clone(),
        })
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        matches!(self.origin, Origin::Pinned | Origin::Registered(_))
    }

    /// The host's pointer to pinned memory.
    pub(crate) fn host_pointer<T>(&self) -> *mut T {
        if self.bytes == 0 {
            ptr::dangling_mut()
        } else {
            ptr::with_exposed_provenance_mut(self.address as usize)
        }
    }

    /// Queues the free on `stream`, behind every use, and leaves the allocation empty.
    pub(crate) fn free_on(&mut self, stream: &Arc<TrackedStream>) -> Result<()> {
        // Mapped memory has no free in stream order, and its drop waits for nothing either.
        if self.bytes > 0 && !matches!(self.origin, Origin::Mapped(_)) {
            self.usage.order_all(stream)?;
            // SAFETY: the caller owns the memory, and the stream is now ordered after every use.
            unsafe { free_async(stream, self.address, &self.origin) }?;
            self.bytes = 0;
        }
        match self.origin {
            Origin::Pooled(Some(_)) if !stream.is_owned() => stream.mark_if_unmarked(),
            _ => Ok(()),
        }
    }

    /// Frees pooled memory, with no wait on the host or on any stream.
    #[inline]
    fn free_pooled(&mut self) -> Result<()> {
        let context = self.context.as_raw();
        let is_ours = |it: &TrackedStream| it.is_owned() && it.context.handle() == context;
        match self.usage.last_stream(is_ours) {
            // SAFETY: the owner is gone, and the stream is ordered after every use.
            Some(stream) => unsafe { free_async(stream, self.address, &self.origin) },
            None => self.free_after_uses(),
        }
    }

    /// Frees pooled memory that no one stream of ours can free in order.
    #[cold]
    fn free_after_uses(&mut self) -> Result<()> {
        let (points, device) = (self.usage.points(true), self.context.device());
        let stream = Arc::clone(self.context.free_stream()?);
        if points.is_empty() {
            // SAFETY: the owner is gone, and every use has ended.
            return unsafe { free_async(&stream, self.address, &self.origin) };
        }
        let (address, bytes, origin) = (self.address, self.bytes, self.origin.clone());
        let mut label = Label::new(Kind::Buffer, device.ordinal(), bytes);
        label.is_closed = Some(Arc::clone(&stream.context.is_closed));
        let queue = device.cuda().release_queue();
        queue.defer(label, points, move |_| {
            // SAFETY: the owner is gone, and the release queue has waited for every use.
            let freed = retry(|| unsafe { free_async(&stream, address, &origin) });
            log_failure("freeing memory", freed);
            let is_closed = stream.context.is_closed.load(Ordering::Relaxed);
            // A closed context gets no later call, so its pool's last buffer must reclaim the pool.
            if let Origin::Pooled(Some(pool)) = origin
                && Arc::into_inner(pool).map(drop).is_some()
                && is_closed
            {
                queue.reclaim_closed(device.ordinal());
            }
        });
        Ok(())
    }

    /// Unmaps now if the work is known to be over, and else through the release queue.
    #[cold]
    fn unmap_after_uses(&mut self) {
        let (range, device) = (
            mem::replace(&mut self.origin, Origin::Lent),
            self.context.device(),
        );
        if process::is_forked() {
            return mem::forget(range);
        }
        if process::in_host_function() {
            return self.defer_unmap(self.usage.points(false), range);
        }
        device
            .cuda()
            .beside_captures(|| match self.usage.points(true) {
                points if points.is_empty() => drop(range),
                points => self.defer_unmap(points, range),
            });
    }

    fn defer_unmap(&self, points: Points, range: Origin) {
        let device = self.context.device();
        let mut label = Label::new(Kind::Buffer, device.ordinal(), self.bytes);
        label.is_closed = Some(Arc::clone(&self.context.raw().is_closed));
        (device.cuda().release_queue()).defer(label, points, move |_| drop(range));
    }

    #[cold]
    fn free_when_idle(&mut self) {
        if let Origin::Registered(registration) = &self.origin {
            // A forked child may not take the locks, and unregisters nothing.
            if !process::is_forked() {
                registration.keep_until(&self.usage.points(false));
            }
            return;
        }
        let (address, origin) = (self.address, self.origin.clone());
        // SAFETY: the owner is gone, and the release queue waits for every use. `cuMemFree` also
        // takes memory from a pool, which `origin` keeps alive.
        let free = move |driver: Driver| unsafe {
            match origin {
                Origin::Pinned => {
                    driver.cuMemFreeHost(ptr::with_exposed_provenance_mut(address as _))
                }
                _ => driver.cuMemFree_v2(address),
            }
        };
        let destroy = |context: &RawContext| context.call_to_release("freeing memory", free);
        (self.usage).destroy_later(self.context.raw(), self.bytes, destroy);
    }
}

/// # Safety
///
/// `address` must be a live allocation of this origin, whose every use `stream` is ordered after.
#[inline]
unsafe fn free_async(stream: &Arc<TrackedStream>, address: u64, origin: &Origin) -> Result<()> {
    // SAFETY: the caller's promise.
    stream.call(|driver, stream| unsafe { driver.cuMemFreeAsync(address, stream) })?;
    if let Origin::Pooled(Some(pool)) = origin {
        pool.usage.hold_until_now(stream);
    }
    Ok(())
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if matches!(self.origin, Origin::Mapped(_)) {
            return self.unmap_after_uses();
        }
        if self.bytes == 0 || matches!(self.origin, Origin::Lent) {
            return;
        }
        if matches!(self.origin, Origin::Pooled(_)) && process::may_call_driver().is_ok() {
            // A garbage collector may drop a buffer during any thread's capture.
            match (self.context.device().cuda()).beside_captures(|| self.free_pooled()) {
                Ok(()) => return,
                failed => log_failure("freeing memory in stream order", failed),
            }
        }
        self.free_when_idle();
    }
}
