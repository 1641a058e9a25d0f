//! Pinning host memory where it lies.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use cuda_sys_lazy::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
    CUresult,
};

use super::MemoryKind;
use super::move_hold::MoveHold;
use super::pages::{Backing, HugePages, Mappings, forks_copy_pinned_pages, unshare};
use super::registry::{Hold, Owner};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::process;
use crate::release::Points;

/// Keeps host memory page-locked, for every GPU.
///
/// Registrations may overlap. Dropping the last one never waits: the memory is unregistered, and
/// its owner dropped, when [`Cuda::reclaim`](crate::Cuda::reclaim) says.
pub struct Registration {
    hold: Hold,
    /// After `hold`, since the last handle of a context reclaims what has been dropped.
    _context: Context,
}

impl Context {
    /// Pins the `bytes` at `address` where they lie (`cuMemHostRegister`). For a vector,
    /// [`register`](Self::register) is safe.
    ///
    /// Parts that another library has pinned stay that library's. The driver refuses a copy that
    /// starts in one registration and runs past it, so register a whole before its parts. A shared
    /// mapping that cannot be pinned for writing is pinned for reading. One that is private and
    /// read-only is refused.
    ///
    /// `owner` is dropped as the memory is unregistered, or soon after on another thread if that
    /// happens within a deferred destructor. One that holds a `Context` or a `Registration` keeps
    /// the context open until something reclaims.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped, with the same rights, until `owner` is dropped. Work that relies
    /// on its being pinned must have ended when the result is dropped.
    #[doc(alias = "cuMemHostRegister")]
    pub unsafe fn register_raw(
        &self,
        address: u64,
        bytes: usize,
        owner: impl Send + 'static,
    ) -> Result<Registration> {
        let Some(end) = address.checked_add(bytes as u64) else {
            let message = format!("{bytes} bytes at {address:#x} overflow the address space");
            return Err(Error::invalid(message));
        };
        // SAFETY: the caller's promise.
        unsafe { Registrar::new(self, true).register(address..end, owner) }
    }

    /// Work is given the host's address of registered memory, which some platforms do not map on
    /// their GPUs.
    pub(crate) fn ensure_same_host_addresses(&self, remedy: &str) -> Result<()> {
        if self.capabilities().same_host_addresses {
            return Ok(());
        }
        let device = self.device();
        let message = format!("{device} sees registered memory at another address; {remedy}");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// Registers ranges that were all mapped when it was made.
pub struct Registrar<'a> {
    context: &'a Context,
    mappings: Mappings,
    is_inherited: bool,
}

impl<'a> Registrar<'a> {
    /// With `is_inherited` a forked child gets the memory, where that is safe. Linux copies it then.
    pub fn new(context: &'a Context, is_inherited: bool) -> Self {
        Self {
            context,
            mappings: Mappings::read(),
            is_inherited: is_inherited && forks_copy_pinned_pages(),
        }
    }

    /// Whether the host can write all of `range`, as far as the system says.
    pub fn is_writable(&self, range: &Range<u64>) -> bool {
        let is_read_only = |it| matches!(it, Backing::PrivateReadOnly | Backing::SharedReadOnly);
        !self.mappings.of(range).any(is_read_only)
    }

    /// # Safety
    ///
    /// As for [`Context::register_raw`].
    pub unsafe fn register(
        &self,
        range: Range<u64>,
        owner: impl Send + 'static,
    ) -> Result<Registration> {
        process::may_call_driver()?;
        let (cuda, owner) = (self.context.device().cuda(), Arc::new(Mutex::new(owner)));
        if Hold::is_split_by_dropped(cuda, &range) {
            cuda.release_queue().reclaim();
        }
        let mut hold = Hold::new(cuda);
        if !range.is_empty() {
            // Hold first, so that the reclaim leaves what can be used again.
            hold.extend(&range)?;
            cuda.release_queue().reclaim_if_large();
            // SAFETY: the caller's promise.
            let fill = || unsafe { self.fill(&mut hold, range.clone(), &(owner as Owner)) };
            cuda.beside_captures(fill)?;
        }
        let _context = self.context.clone();
        Ok(Registration { hold, _context })
    }

    /// Registers each part of `rest` that neither `hold` nor another library has.
    ///
    /// # Safety
    ///
    /// As for [`Context::register_raw`].
    unsafe fn fill(&self, hold: &mut Hold, mut rest: Range<u64>, owner: &Owner) -> Result<()> {
        let (raw, device) = (self.context.raw(), self.context.device());
        let add = |hold: &mut Hold, gap: &Range<u64>| {
            // SAFETY: the caller's promise.
            let register = || unsafe { self.call_driver(gap) };
            let add = || hold.add((raw, owner), gap, self.is_inherited, register);
            (device.cuda().release_queue()).retry_when_full(device.ordinal(), add)?;
            MoveHold::extend_all(device.cuda(), gap)
        };
        while let mut gap = hold.first_gap(&rest)
            && !gap.is_empty()
        {
            rest.start = gap.start;
            let changes = Hold::changes();
            if let Some(foreign) = self.pinned_at(gap.start)? {
                // It may be another thread's new piece, and may even have gone again.
                hold.extend(&(gap.start..gap.start + 1))?;
                if Hold::changes() == changes {
                    rest.start = if foreign.is_empty() {
                        gap.end
                    } else {
                        foreign.end
                    };
                }
                continue;
            }
            while !gap.is_empty()
                && let Err(error) = add(hold, &gap)
            {
                let is_taken = Some(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
                let foreign = match error.status() == is_taken {
                    true => self.first_pinned(&gap)?,
                    false => None,
                };
                gap.end = foreign.ok_or(error)?;
            }
        }
        Ok(())
    }

    /// The pinned allocation around `address`, which is empty if the driver gives no bounds.
    fn pinned_at(&self, address: u64) -> Result<Option<Range<u64>>> {
        match self.context.device().cuda().pointer_info(address)? {
            Some(info) if info.kind != MemoryKind::Pinned => Err(Error::invalid(format!(
                "{address:#x} is device or managed memory of {}; only host memory can be pinned",
                info.device
            ))),
            info => Ok(info.map(|it| it.range)),
        }
    }

    /// Where pinned memory begins inside `gap`, even at its start, which another thread may just
    /// have pinned. The driver can only be asked about one address.
    fn first_pinned(&self, gap: &Range<u64>) -> Result<Option<u64>> {
        for address in gap.clone().step_by(4096).chain([gap.end - 1]) {
            if let Some(pinned) = self.pinned_at(address)? {
                return Ok((!pinned.is_empty()).then(|| pinned.start.max(gap.start)));
            }
        }
        Ok(None)
    }

    /// # Safety
    ///
    /// As for [`Context::register_raw`].
    unsafe fn call_driver(&self, range: &Range<u64>) -> Result<()> {
        let (device, bytes) = (self.context.device(), (range.end - range.start) as usize);
        let has = |backing| self.mappings.of(range).any(|it| it == backing);
        if has(Backing::PrivateReadOnly) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "{device}: cuMemHostRegister cannot pin the private, read-only mapping at \
                     {:#x}; map it shared or writable, or move it unpinned",
                    range.start
                ),
            ));
        }
        if has(Backing::PrivateFile) {
            unshare(range);
        }
        let start = ptr::with_exposed_provenance_mut(range.start as usize);
        let register = |access| {
            let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | access;
            self.context.raw().call(|driver| {
                // SAFETY: the caller's promise.
                unsafe { driver.cuMemHostRegister_v2(start, bytes, flags) }
            })
        };
        let is_shared = (has(Backing::Shared) || has(Backing::SharedReadOnly))
            && !(has(Backing::Anonymous) || has(Backing::PrivateFile));
        let result = match is_shared && has(Backing::SharedReadOnly) {
            true => register(CU_MEMHOSTREGISTER_READ_ONLY),
            // Linux pins no page of a file on disk for writing.
            false => register(0).or_else(|error| {
                match is_shared && error.kind() != ErrorKind::OutOfMemory {
                    true => register(CU_MEMHOSTREGISTER_READ_ONLY),
                    false => Err(error),
                }
            }),
        };
        result.map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Unsupported | ErrorKind::Driver => error
                .restated(
                    ErrorKind::Unsupported,
                    "this memory cannot be pinned where it lies, so copy it to pinned memory or \
                     move it unpinned",
                ),
            _ => error,
        })
    }
}

impl Registration {
    /// New zeroed memory and its address. None where the driver's own allocation must serve.
    pub(super) fn of_new_pages(context: &Context, bytes: usize) -> Option<(u64, Self)> {
        if !context.capabilities().same_host_addresses {
            return None;
        }
        // Free first what is to be freed, so that the two are not held at once.
        (context.device().cuda().release_queue()).reclaim_if_large();
        let pages = HugePages::new(bytes)?;
        let range = pages.0.clone();
        // SAFETY: `pages` keeps the mapping.
        let registered = unsafe { Registrar::new(context, true).register(range.clone(), pages) };
        let registration = registered.ok()?;
        (context.can_reach(range.start).ok()?).then_some((range.start, registration))
    }

    /// Keeps the memory registered until `points` have passed, also once this is dropped.
    pub(super) fn keep_until(&self, points: &Points) {
        self.hold.until(points);
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").finish_non_exhaustive()
    }
}
