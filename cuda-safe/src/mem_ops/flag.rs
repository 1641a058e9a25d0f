//! A word of memory that streams and the host signal through.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, ptr};

use super::{FlagValue, Until};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Allocation;
use crate::process;
use crate::track::Usage;

/// A 32- or 64-bit flag in host or device memory. Clones share it, and work that names it keeps it
/// alive.
///
/// The GPU's scheduler cannot see the order that a flag imposes, so a wait queued before the GPU
/// work that satisfies it can deadlock. A wait also orders no buffer: a stream that then uses one
/// still waits for the conflicting work queued before that use.
///
/// ```
/// # use cuda_safe::Until;
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// # let stream = context.create_stream()?;
/// let go = context.create_host_flag(0_u32)?;
/// stream.wait_flag(&go, Until::AtLeast(1))?;
/// go.store(1)?;
/// stream.synchronize()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Flag<T> {
    pub(super) word: Arc<Word>,
    value: PhantomData<T>,
}

pub(super) struct Word {
    pub(super) allocation: Arc<Allocation>,
    address: u64,
    was_cancelled: AtomicBool,
}

/// What [`Flag::release`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// The signal had come, and the flag was left alone.
    Signalled,
    /// The host forced the flag. Work behind the wait runs without what it waited for.
    Cancelled,
}

impl Context {
    /// A flag in pinned host memory, which the host and every GPU can reach.
    pub fn create_host_flag<T: FlagValue>(&self, initial: T) -> Result<Flag<T>> {
        Flag::new(Allocation::pinned(self, size_of::<T>())?, initial)
    }

    /// A flag in this context's device memory. Other GPUs need peer access to it, and other
    /// contexts of this GPU cannot use it.
    pub fn create_device_flag<T: FlagValue>(&self, initial: T) -> Result<Flag<T>> {
        Flag::new(Allocation::plain(self, size_of::<T>())?, initial)
    }
}

impl<T: FlagValue> Flag<T> {
    fn new(allocation: Allocation, initial: T) -> Result<Self> {
        let flag = Self::at(&Arc::new(allocation), 0);
        flag.store(initial).map(|()| flag)
    }

    /// `allocation` must hold more than `index` flags.
    pub(super) fn at(allocation: &Arc<Allocation>, index: usize) -> Self {
        let word = Arc::new(Word {
            allocation: Arc::clone(allocation),
            address: allocation.address + (index * size_of::<T>()) as u64,
            was_cancelled: AtomicBool::new(false),
        });
        Self {
            word,
            value: PhantomData,
        }
    }

    /// The flag's address, as GPUs see it.
    pub fn address(&self) -> u64 {
        self.word.address
    }

    /// The value now, whatever is queued. For a host flag this makes no driver call.
    pub fn load(&self) -> Result<T> {
        if let Some(word) = self.on_host()? {
            // SAFETY: the flag is alive and aligned, and the host only accesses it atomically.
            return Ok(unsafe { T::load(word) });
        }
        let mut value = T::zeroed();
        // SAFETY: `value` is pageable, so the driver has written it when the call returns.
        unsafe { self.copy_now((&raw mut value).expose_provenance() as u64, self.address()) }?;
        Ok(value)
    }

    /// Sets the value now, whatever is queued. For a host flag this makes no driver call.
    pub fn store(&self, value: T) -> Result<()> {
        if let Some(word) = self.on_host()? {
            // SAFETY: the flag is alive and aligned, and the host only accesses it atomically.
            unsafe { T::store(word, value) };
            return Ok(());
        }
        let src = (&raw const value).expose_provenance() as u64;
        // SAFETY: `value` is pageable, so the driver has read it when the call returns.
        unsafe { self.copy_now(self.address(), src) }
    }

    /// Lets a stream that waits for `until` go on, as when its signaller has died.
    pub fn release(&self, until: Until<T>) -> Result<Release> {
        let current = self.load()?;
        if until.is_met_by(current) {
            return Ok(if self.was_cancelled() {
                Release::Cancelled
            } else {
                Release::Signalled
            });
        }
        let value = until
            .value_that_meets(current)
            .ok_or_else(|| Error::invalid(format!("no value meets {until:?}; check the mask")))?;
        // First, so that whoever sees the waiter pass also sees why.
        self.word.was_cancelled.store(true, Ordering::SeqCst);
        self.store(value)?;
        Ok(Release::Cancelled)
    }

    /// Whether [`release`](Self::release) has ever had to force this flag.
    pub fn was_cancelled(&self) -> bool {
        self.word.was_cancelled.load(Ordering::SeqCst)
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.word.allocation.usage
    }

    pub(crate) fn ensure_reachable_from(&self, context: &Context) -> Result<()> {
        let allocation = &self.word.allocation;
        context
            .device()
            .ensure_same_driver("the flag", allocation.context.device())?;
        if allocation.is_on_host || allocation.context == *context {
            return Ok(());
        }
        // There is no peer access within one GPU, so CUDA promises nothing for this.
        if allocation.context.device() == context.device() {
            return Err(Error::new(
                ErrorKind::WrongDevice,
                format!(
                    "the flag belongs to another context on {}; use a host flag",
                    context.device()
                ),
            ));
        }
        if context.can_reach(self.address())? {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::PeerUnreachable,
            format!(
                "a stream on {} cannot reach this flag on {}; enable peer access, or use a host flag",
                context.device(),
                allocation.context.device()
            ),
        ))
    }

    fn on_host(&self) -> Result<Option<*mut T>> {
        // A forked child does not inherit pinned memory.
        if process::is_forked() {
            process::may_call_driver()?;
        }
        let word = ptr::with_exposed_provenance_mut(self.address() as usize);
        Ok(self.word.allocation.is_on_host.then_some(word))
    }

    /// # Safety
    ///
    /// One address must be the flag's, and the other a `T` in pageable memory.
    unsafe fn copy_now(&self, dst: u64, src: u64) -> Result<()> {
        let stream = self.word.allocation.context.host_stream()?;
        // SAFETY: the caller's promise.
        stream.call_current(|driver, stream| unsafe {
            driver.cuMemcpyAsync(dst, src, size_of::<T>(), stream)
        })?;
        // In case the wait fails.
        self.usage().hold_until_now(stream);
        stream.synchronize()
    }
}

impl<T: FlagValue> fmt::Debug for Flag<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flag")
            .field("address", &format_args!("{:#x}", self.address()))
            .field("on_host", &self.word.allocation.is_on_host)
            .finish()
    }
}
