//! The owner of a context handle, which makes it current around calls.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::{CUcontext, CUevent, CUresult};

use super::Handle;
use crate::device::{Capabilities, Device};
use crate::error::{DriverResult, Result, log_failure, retry};
use crate::process::lock;

/// A live context. Records of pending work hold this rather than a [`Context`](crate::Context),
/// so that the user's last handle can clear those records away.
pub(crate) struct RawContext {
    pub(crate) device: Device,
    pub(crate) capabilities: Capabilities,
    pub(crate) ownership: Ownership,
    /// The user's last handle has gone, so no later call on it will reclaim.
    pub(crate) is_closed: Arc<AtomicBool>,
    handle: Handle<CUcontext>,
    /// Untimed events that are kept for reuse.
    pub(super) idle_events: Mutex<Vec<Handle<CUevent>>>,
}

/// How a context came to us, which decides how it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ownership {
    Primary,
    Created,
    /// Another library's, which may end it right after our use. So no event of it is pooled.
    Borrowed,
}

impl RawContext {
    pub(crate) fn retain_primary(device: Device) -> Result<Self> {
        let capabilities = device.capabilities()?;
        let mut handle = ptr::null_mut();
        device
            // SAFETY: `handle` is a valid output.
            .call(|driver| unsafe { driver.cuDevicePrimaryCtxRetain(&mut handle, device.raw()) })?;
        Ok(Self::own(device, capabilities, handle, Ownership::Primary))
    }

    pub(crate) fn create(device: Device) -> Result<Self> {
        let capabilities = device.capabilities()?;
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` is a valid output, and the parameters may be null.
        device.call(|driver| unsafe {
            driver.cuCtxCreate_v4(&mut handle, ptr::null_mut(), 0, device.raw())
        })?;
        let context = Self::own(device, capabilities, handle, Ownership::Created);
        // Creating made it current. If this fails, destroying it pops it instead.
        pop(device)?;
        Ok(context)
    }

    /// `handle` if it is a context of this one's GPU. It must outlive the result.
    pub(crate) fn sibling(&self, handle: CUcontext) -> Result<Option<Self>> {
        let (device, mut ordinal) = (self.device, 0);
        let _entered = enter(device, Handle::new(handle))?;
        // SAFETY: `ordinal` is a valid output.
        device.call(|driver| unsafe { driver.cuCtxGetDevice(&mut ordinal) })?;
        let borrow = || Self::own(device, self.capabilities, handle, Ownership::Borrowed);
        Ok((ordinal == device.raw()).then(borrow))
    }

    fn own(
        device: Device,
        capabilities: Capabilities,
        handle: CUcontext,
        ownership: Ownership,
    ) -> Self {
        Self {
            device,
            capabilities,
            ownership,
            is_closed: Arc::default(),
            handle: Handle::new(handle),
            idle_events: Default::default(),
        }
    }

    #[inline]
    pub(crate) fn handle(&self) -> CUcontext {
        self.handle.get()
    }

    /// Whether both own the same context, as two references to a primary one do.
    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.handle() == other.handle() && self.device.cuda() == other.device.cuda()
    }

    /// Makes the context current until the guard drops.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        enter(self.device, self.handle)
    }

    /// As [`enter`](Self::enter), but also undoes a `cuCtxSetCurrent` made under the guard.
    #[inline]
    pub(crate) fn push(&self) -> Result<Entered> {
        push(self.device, self.handle)
    }

    /// Makes a destructor's call, which has no caller to try again or to take an error.
    pub(crate) fn call_to_release(&self, doing: &str, call: impl FnOnce(Driver) -> DriverResult) {
        log_failure(
            doing,
            retry(|| self.enter()).and_then(|_entered| self.device.call(call)),
        );
    }

    /// Makes a driver call with this context current.
    #[inline]
    pub(crate) fn call<R>(&self, call: impl FnOnce(Driver) -> DriverResult<R>) -> Result<R> {
        let _entered = self.enter()?;
        self.device.call(call)
    }

    /// Makes a call whose context follows from its handles. A driver that wants one current all
    /// the same is asked again with it.
    #[inline]
    pub(crate) fn call_on_handle<R>(
        &self,
        mut call: impl FnMut(Driver) -> DriverResult<R>,
    ) -> Result<R> {
        match self.device.call(&mut call) {
            Err(error) if error.status() == Some(CUresult::CUDA_ERROR_INVALID_CONTEXT) => {
                self.call(call)
            }
            result => result,
        }
    }

    /// Destroys a handle of this context now, later if this is a host function, or never in a
    /// forked child.
    pub(crate) fn destroy(
        self: &Arc<Self>,
        doing: &'static str,
        call: impl FnMut(Driver) -> DriverResult + Send + 'static,
    ) {
        let (context, device) = (Arc::clone(self), self.device);
        let destroy = move || log_failure(doing, context.call_on_handle(call));
        device
            .cuda()
            .release_queue()
            .dispose(device.ordinal(), destroy);
    }
}

impl Drop for RawContext {
    fn drop(&mut self) {
        if self.ownership == Ownership::Borrowed {
            return;
        }
        let (device, handle) = (self.device, self.handle);
        let is_primary = self.ownership == Ownership::Primary;
        let idle_events = mem::take(&mut *lock(&self.idle_events));
        let destroy = move || {
            let entered = retry(|| enter(device, handle));
            for event in idle_events {
                // SAFETY: the pool owned the event, and its context is still alive.
                let destroyed = device.call(|it| unsafe { it.cuEventDestroy_v2(event.get()) });
                log_failure("destroying an event", destroyed);
            }
            if !is_primary && entered.is_ok() {
                // Frees that are still queued belong to the device's pool, which outlives us.
                // SAFETY: the context is current.
                let idle = device.call(|driver| unsafe { driver.cuCtxSynchronize() });
                log_failure("finishing a context's work", idle);
            }
            drop(entered);
            // SAFETY: this is the one reference that we took, and nothing of ours uses it now.
            let released = device.call(|driver| unsafe {
                match is_primary {
                    true => driver.cuDevicePrimaryCtxRelease_v2(device.raw()),
                    false => driver.cuCtxDestroy_v2(handle.get()),
                }
            });
            log_failure("releasing a context", released);
        };
        let queue = device.cuda().release_queue();
        queue.close(device.ordinal(), destroy);
    }
}

/// Restores the thread's context when dropped, if one was pushed on this device.
pub(crate) struct Entered(Option<Device>);

#[inline]
fn enter(device: Device, context: Handle<CUcontext>) -> Result<Entered> {
    // Asked every time, because other libraries change it.
    let mut current = ptr::null_mut();
    // SAFETY: `current` is a valid output.
    device.call(|driver| unsafe { driver.cuCtxGetCurrent(&mut current) })?;
    if current == context.get() {
        Ok(Entered(None))
    } else {
        push(device, context)
    }
}

#[inline]
fn push(device: Device, context: Handle<CUcontext>) -> Result<Entered> {
    // SAFETY: the caller keeps the context alive.
    device.call(|driver| unsafe { driver.cuCtxPushCurrent_v2(context.get()) })?;
    Ok(Entered(Some(device)))
}

fn pop(device: Device) -> Result<()> {
    let mut popped = ptr::null_mut();
    // SAFETY: `popped` is a valid output.
    retry(|| device.call(|driver| unsafe { driver.cuCtxPopCurrent_v2(&mut popped) }))
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(device) = self.0 {
            log_failure("restoring the thread's context", pop(device));
        }
    }
}
