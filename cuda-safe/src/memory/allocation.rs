//! One allocation of any kind, and its release after the work pending on it.

use std::ptr;
use std::sync::Arc;

use cuda_sys_lazy::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};

use super::raw_pool::RawPool;
use crate::context::Context;
use crate::error::{Error, Result, log_failure};
use crate::process;
use crate::raw::RawContext;
use crate::release::{Kind, Label};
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
    /// From this pool, or from the device's current one.
    Pooled(Option<Arc<RawPool>>),
    /// Lent by another library, which frees it.
    #[cfg(feature = "cudarc")]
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

    /// Host memory that every context can reach.
    pub(crate) fn pinned(context: &Context, bytes: usize) -> Result<Self> {
        Self::blocking(context, bytes, Origin::Pinned, |driver| {
            let mut pointer = ptr::null_mut();
            let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: `pointer` is a valid output.
            unsafe { driver.cuMemHostAlloc(&mut pointer, bytes, flags) }
                .map(|()| pointer.expose_provenance() as u64)
        })
    }

    fn blocking(
        context: &Context,
        bytes: usize,
        origin: Origin,
        allocate: impl Fn(cuda_sys_lazy::Driver) -> Result<u64, cuda_sys_lazy::Error>,
    ) -> Result<Self> {
        process::may_call_driver()?;
        let releases = context.device().cuda().releases();
        releases.reclaim_if_large();
        // The driver refuses a size of zero.
        let address = if bytes == 0 {
            0
        } else {
            releases.retry_when_full(None, || context.raw().call(&allocate))?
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
        let (mut address, mut created) = (0, 0);
        if bytes > 0 {
            // SAFETY: the stream and the pool are alive, and `address` is a valid output.
            let mut allocate = |driver: cuda_sys_lazy::Driver, stream| unsafe {
                match pool {
                    Some(pool) => {
                        driver.cuMemAllocFromPoolAsync(&mut address, bytes, pool.handle(), stream)
                    }
                    None => driver.cuMemAllocAsync(&mut address, bytes, stream),
                }
            };
            let device = stream.device();
            device
                .cuda()
                .releases()
                .retry_when_full(Some(device.ordinal()), || {
                    if stream.tracked.is_owned() {
                        stream.tracked.call(&mut allocate)?;
                        created = stream.tracked.timeline.number();
                        return Ok(());
                    }
                    stream.numbered(
                        WorkKind::Light,
                        || stream.tracked.call(&mut allocate),
                        |number| created = number,
                    )
                })?;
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
        matches!(self.origin, Origin::Pinned)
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
        if self.bytes > 0 {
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
        // With no use on record, its drop takes the path above.
        let unused = Self {
            usage: Usage::default(),
            origin: self.origin.clone(),
            context: self.context.clone(),
            ..*self
        };
        let label = Label::new(Kind::Buffer, device.ordinal(), self.bytes);
        device
            .cuda()
            .releases()
            .defer(label, points, |_| drop(unused));
        Ok(())
    }

    #[cold]
    fn free_when_idle(&mut self) {
        let (address, origin) = (self.address, self.origin.clone());
        self.usage
            .destroy_later(self.context.raw(), self.bytes, move |context| {
                // SAFETY: the owner is gone, and the release queue has waited for every use.
                let freed = unsafe { free_now(context, address, &origin) };
                log_failure("freeing memory", freed);
            });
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

/// # Safety
///
/// `address` must be a live allocation of this origin that nothing uses any more.
unsafe fn free_now(context: &RawContext, address: u64, origin: &Origin) -> Result<()> {
    // SAFETY: the caller's promise. `cuMemFree` also takes memory from a pool.
    context.call_to_release(|driver| unsafe {
        match origin {
            Origin::Pinned => {
                driver.cuMemFreeHost(ptr::with_exposed_provenance_mut(address as usize))
            }
            Origin::Plain | Origin::Pooled(_) => driver.cuMemFree_v2(address),
            #[cfg(feature = "cudarc")]
            Origin::Lent => Ok(()),
        }
    })
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        #[cfg(feature = "cudarc")]
        if matches!(self.origin, Origin::Lent) {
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
