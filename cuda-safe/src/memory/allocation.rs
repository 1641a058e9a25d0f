//! One allocation of any kind, and its release after the work pending on it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUmemAttach_flags};

use super::Registration;
use super::raw_pool::RawPool;
use crate::context::Context;
use crate::error::{DriverResult, Error, Result, log_failure, retry};
use crate::process;
use crate::raw::RawContext;
use crate::release::{Kind, Label};
use crate::stream::{StreamRef, WorkKind};
use crate::track::{Access, TrackedStream, Usage};

/// Memory and the work pending on it. Its drop never waits, and frees only after that work.
pub(crate) struct Allocation {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    /// Pinned or managed, so the host and every context reach it, at the same address.
    pub(crate) is_on_host: bool,
    pub(crate) usage: Usage,
    origin: Origin,
    pub(crate) context: Context,
}

/// Which call made the memory, and so which one frees it.
#[derive(Clone)]
enum Origin {
    /// Also managed memory.
    Plain,
    Pinned,
    /// Host memory that the registration owns.
    Registered(Arc<Registration>),
    /// From this pool, or from the device's current one.
    Pooled(Option<Arc<RawPool>>),
    /// Dropping the owner frees it, as a mapped range unmaps itself.
    Owned(Arc<Owner>),
    /// Another library's, for the length of a call.
    Lent,
}

struct Owner {
    /// What the release queue takes it for.
    kind: Kind,
    /// Only ever dropped. The lock is what makes a `Send` owner `Sync`.
    _value: Mutex<Box<dyn Send>>,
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
    #[inline(always)]
    fn new(
        context: &Context,
        (address, bytes): (u64, usize),
        origin: Origin,
        usage: Usage,
    ) -> Self {
        Self {
            address,
            bytes,
            is_on_host: matches!(origin, Origin::Pinned | Origin::Registered(_)),
            usage,
            origin,
            context: context.clone(),
        }
    }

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
        Ok(allocation.zeroed_on_host())
    }

    /// Zeroed memory that moves to whoever uses it.
    pub(crate) fn managed(context: &Context, bytes: usize) -> Result<Self> {
        let allocation = Self::blocking(context, bytes, Origin::Plain, |driver| {
            let (mut address, flags) = (0, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0);
            // SAFETY: `address` is a valid output.
            unsafe { driver.cuMemAllocManaged(&mut address, bytes, flags) }.map(|()| address)
        })?;
        Ok(allocation.zeroed_on_host())
    }

    /// For new memory that the host can reach.
    fn zeroed_on_host(mut self) -> Self {
        self.is_on_host = true;
        // SAFETY: the allocation is new, and this long.
        unsafe { self.host_pointer::<u8>().write_bytes(0, self.bytes) };
        self
    }

    /// The host memory that `registration` owns.
    pub(crate) fn registered(
        context: &Context,
        address: u64,
        bytes: usize,
        registration: Registration,
    ) -> Self {
        let origin = Origin::Registered(Arc::new(registration));
        Self::new(context, (address, bytes), origin, Usage::default())
    }

    /// Memory that is valid until `owner` is dropped, which a release of this `kind` may do.
    pub(crate) fn owned(
        context: &Context,
        extent: (u64, usize),
        kind: Kind,
        owner: impl Send + 'static,
    ) -> Self {
        let mut allocation = Self::new(context, extent, Origin::Lent, Usage::default());
        allocation.set_owner(kind, owner);
        allocation
    }

    /// Replaces an owner. The allocation must have nothing else to free.
    pub(super) fn set_owner(&mut self, kind: Kind, owner: impl Send + 'static) {
        let _value = Mutex::new(Box::new(owner) as _);
        self.origin = Origin::Owned(Arc::new(Owner { kind, _value }));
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
        Ok(Self::new(
            context,
            (address, bytes),
            origin,
            Usage::default(),
        ))
    }

    // So that the result is built in place. It is large enough for a move to show.
    #[inline(always)]
    pub(crate) fn pooled(
        stream: &StreamRef,
        pool: Option<&Arc<RawPool>>,
        bytes: usize,
    ) -> Result<Self> {
        if stream.tracked.capture.is_some() {
            return Self::pooled_beside(stream, pool, bytes);
        }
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
        let (origin, usage) = (
            Origin::Pooled(pool.cloned()),
            Usage::created_by(tracked, created),
        );
        Ok(Self::new(stream.context(), (address, bytes), origin, usage))
    }

    /// Allocates outside the capture of `stream`: a graph's own allocation would end with a launch.
    #[cold]
    #[inline(never)]
    fn pooled_beside(
        stream: &StreamRef,
        pool: Option<&Arc<RawPool>>,
        bytes: usize,
    ) -> Result<Self> {
        let capture = stream.tracked.capture.as_ref();
        let allocator = capture
            .map(|it| it.allocator(stream.context()))
            .transpose()?;
        Self::pooled(allocator.as_ref().unwrap_or(stream), pool, bytes)
    }

    /// Another library's device memory, which may be used after this point of `stream`.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until all the work that the result records has run.
    pub(crate) unsafe fn lent(stream: &StreamRef, address: u64, bytes: usize) -> Result<Self> {
        let mut created = 0;
        stream.numbered(WorkKind::Light, || Ok(()), |number| created = number)?;
        let usage = Usage::created_by(&stream.tracked, created);
        Ok(Self::new(
            stream.context(),
            (address, bytes),
            Origin::Lent,
            usage,
        ))
    }

    #[inline]
    pub(crate) fn is_lent(&self) -> bool {
        matches!(self.origin, Origin::Lent)
    }

    /// The host's pointer to pinned or managed memory.
    pub(crate) fn host_pointer<T>(&self) -> *mut T {
        if self.bytes == 0 {
            ptr::dangling_mut()
        } else {
            ptr::with_exposed_provenance_mut(self.address as usize)
        }
    }

    /// Queues the free on `stream`, behind every use, and leaves the allocation empty.
    pub(crate) fn free_on(&mut self, stream: &Arc<TrackedStream>) -> Result<()> {
        // A drop does the rest. It waits for nothing either.
        if self.bytes > 0 && !matches!(self.origin, Origin::Owned(_)) && !self.usage.is_retained() {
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
        // SAFETY: the owner is gone, and the stream is ordered after every use.
        let free = |stream| unsafe { free_async(stream, self.address, &self.origin) };
        match self.usage.last_stream(is_ours).map(free).transpose()? {
            Some(true) => Ok(()),
            _ => self.free_after_uses(),
        }
    }

    /// Frees pooled memory that no one stream of ours can free in order.
    #[cold]
    fn free_after_uses(&mut self) -> Result<()> {
        let (points, device) = (self.usage.points(true), self.context.device());
        let stream = Arc::clone(self.context.free_stream()?);
        if points.is_empty() {
            // SAFETY: the owner is gone, and every use has ended.
            return unsafe { free_async(&stream, self.address, &self.origin) }.map(drop);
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

    #[cold]
    fn drop_owner_after_uses(&mut self) {
        if let Origin::Owned(owner) = mem::replace(&mut self.origin, Origin::Lent) {
            (self.usage).drop_after(self.context.raw(), (owner.kind, self.bytes), owner);
        }
    }

    /// Leaves the memory to those who retain it, such as graphs.
    #[cold]
    fn orphan(&mut self) {
        let origin = mem::replace(&mut self.origin, Origin::Lent);
        let (context, extent) = (&self.context, (self.address, self.bytes));
        (self.usage).orphan(|usage| Self::new(context, extent, origin, usage));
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

/// False, with nothing done, if the stream is being captured.
///
/// # Safety
///
/// `address` must be a live allocation of this origin, whose every use `stream` is ordered after.
#[inline]
unsafe fn free_async(stream: &Arc<TrackedStream>, address: u64, origin: &Origin) -> Result<bool> {
    let pool = match origin {
        Origin::Pooled(pool) => pool.as_ref(),
        _ => None,
    };
    let free = || {
        // SAFETY: the caller's promise.
        let freed = stream.call(|driver, stream| unsafe { driver.cuMemFreeAsync(address, stream) });
        freed.map(|()| pool.map(|pool| (pool, stream.timeline.number())))
    };
    let freed = stream.unless_suspended(free).transpose()?;
    if let Some(Some((pool, operation))) = freed {
        pool.usage.record(stream, operation, Access::Hold, &(0..0));
    }
    Ok(freed.is_some())
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if self.usage.is_retained() {
            return self.orphan();
        }
        if matches!(self.origin, Origin::Owned(_)) {
            return self.drop_owner_after_uses();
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
