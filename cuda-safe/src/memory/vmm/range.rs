//! Physical memory mapped end to end, and which devices may reach it.

use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};

use super::physical::{RawPhysical, Source};
use super::reservation::RawReservation;
use crate::context::Context;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, log_failure, retry};
use crate::memory::Allocation;
use crate::memory::raw_pool::describe_access;
use crate::peer::{PeerPlan, change_accessors};
use crate::process::{self, lock};
use crate::release::Kind;

/// The memory of one mapped allocation. Its drop unmaps it, so no work may use it by then, and a
/// driver call must be defined.
pub(crate) struct MappedRange {
    reservation: Arc<RawReservation>,
    pub(crate) start: u64,
    /// The GPU that holds the memory. That of the reservation always has access.
    holder: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with its address, in order.
    pieces: Vec<(u64, Arc<RawPhysical>)>,
    accessors: Vec<Device>,
}

impl MappedRange {
    pub(super) fn new(reservation: &Arc<RawReservation>, start: u64, holder: Device) -> Self {
        Self {
            reservation: Arc::clone(reservation),
            start,
            holder,
            state: Mutex::default(),
        }
    }

    /// Its first `bytes`, which must be mapped, as memory of `context` that keeps it.
    pub(super) fn allocation(self: &Arc<Self>, context: &Context, bytes: usize) -> Allocation {
        Allocation::owned(context, (self.start, bytes), Kind::Buffer, Arc::clone(self))
    }

    fn own_device(&self) -> Device {
        self.reservation.context.device
    }

    /// Maps `physical` at `address`, where the range ends. After an error nothing has changed.
    pub(super) fn push(&self, address: u64, physical: &Arc<RawPhysical>) -> Result<()> {
        process::may_call_driver()?;
        let (part, own) = (address..address + physical.bytes as u64, self.own_device());
        // What is in the way may have been dropped, and be ready to go.
        let claim = |claim: &dyn Fn() -> bool, what: &str| {
            let again = || {
                own.cuda().release_queue().settle();
                claim()
            };
            if claim() || again() {
                return Ok(());
            }
            Err(Error::invalid(format!(
                "{own}: {what} is mapped already; `unmap` that mapping first, since a dropped one \
                 stays until its work has ended"
            )))
        };
        claim(&|| physical.claim(), "the physical memory")?;
        let unclaim = |_: &Error| physical.is_mapped.store(false, Release);
        claim(&|| self.reservation.claim(&part), "part of the range").inspect_err(unclaim)?;
        // SAFETY: the range is reserved and free, and the driver checks the size.
        let mapped = self.reservation.context.call_on_handle(|driver| unsafe {
            driver.cuMemMap(address, physical.bytes, 0, physical.handle, 0)
        });
        mapped.map_err(|error| {
            unclaim(&error);
            self.reservation.unclaim(address);
            match (physical.source, error.kind()) {
                (Source::Imported, ErrorKind::Unsupported | ErrorKind::InvalidArgument) => error
                    .restated(
                        ErrorKind::InvalidArgument,
                        "import the memory with its exact size",
                    ),
                _ => error,
            }
        })?;
        let mut state = lock(&self.state);
        let mut devices = [own].into_iter().chain(state.accessors.iter().copied());
        let allowed = devices.try_for_each(|it| self.set_access(address, physical.bytes, it, true));
        match allowed {
            Ok(()) => state.pieces.push((address, Arc::clone(physical))),
            Err(_) => log_failure("unmapping memory", self.unmap(address, physical)),
        }
        allowed
    }

    /// Whether any piece lies wholly at or past `end`.
    pub(super) fn has_piece_from(&self, end: u64) -> bool {
        (lock(&self.state).pieces.last()).is_some_and(|(address, _)| end <= *address)
    }

    /// Unmaps the pieces that lie wholly at or past `end`, and keeps `bytes` at what is left.
    ///
    /// # Safety
    ///
    /// No work may use those pieces, now or later.
    pub(super) unsafe fn truncate(&self, end: u64, bytes: &mut usize) -> Result<()> {
        let mut state = lock(&self.state);
        while let Some((address, physical)) = state.pieces.last().filter(|it| end <= it.0) {
            self.unmap(*address, physical)?;
            *bytes = (address - self.start) as usize;
            state.pieces.pop();
        }
        Ok(())
    }

    pub(super) fn accessors(&self) -> Result<Vec<Device>> {
        process::may_call_driver().map(|()| lock(&self.state).accessors.clone())
    }

    pub(super) fn set_accessors(&self, accessors: &[Device]) -> Result<PeerPlan> {
        process::may_call_driver()?;
        let (mut state, own) = (lock(&self.state), self.own_device());
        let bytes = state.pieces.iter().map(|it| it.1.bytes).sum();
        let apply = |device, is_allowed| match bytes {
            0 => Ok(()),
            _ => self.set_access(self.start, bytes, device, is_allowed),
        };
        let plan = change_accessors((own, self.holder), &state.accessors, accessors, apply)?;
        let devices = plan.target.iter().map(|&it| own.cuda().device(it));
        state.accessors = devices.collect::<Result<_>>()?;
        Ok(plan)
    }

    fn set_access(&self, address: u64, bytes: usize, device: Device, allow: bool) -> Result<()> {
        let access = describe_access(device, allow);
        // SAFETY: the range is made of whole mappings, and `access` is one description.
        (self.reservation.context)
            .call_on_handle(|driver| unsafe { driver.cuMemSetAccess(address, bytes, &access, 1) })
    }

    fn unmap(&self, address: u64, physical: &RawPhysical) -> Result<()> {
        let context = &self.reservation.context;
        // SAFETY: it is one whole mapping, which no work uses.
        retry(|| context.call_on_handle(|it| unsafe { it.cuMemUnmap(address, physical.bytes) }))?;
        physical.is_mapped.store(false, Release);
        self.reservation.unclaim(address);
        Ok(())
    }
}

impl Drop for MappedRange {
    fn drop(&mut self) {
        // SAFETY: see the type.
        log_failure("unmapping memory", unsafe { self.truncate(0, &mut 0) });
    }
}
