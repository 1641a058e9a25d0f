//! Freeing an allocation, after the work pending on it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use cuda_sys_lazy::Driver;

use super::allocation::{Allocation, Origin};
use crate::error::{Result, log_failure, retry};
use crate::process;
use crate::raw::RawContext;
use crate::release::{Kind, Label};
use crate::track::{Access, TrackedStream};

impl Allocation {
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
