//! Peer access between contexts. It runs one way: the accessor reaches the owner's memory.

use cuda_sys_lazy::sys::CUresult;

use super::{PeerPlan, UnreachablePeers, plan_peer_access};
use crate::context::Context;
use crate::device::Device;
use crate::error::{Result, log_failure};

/// What enabling peer access found.
///
/// Access is a flag, not a count, and other libraries remember that they set it. So only disable
/// access that you newly enabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAccess {
    /// This call turned it on.
    NewlyEnabled,
    /// It was on already.
    AlreadyEnabled,
}

impl Device {
    /// Whether the driver says that this device can reach `owner`'s memory
    /// (`cuDeviceCanAccessPeer`). A device is not its own peer.
    #[doc(alias = "cuDeviceCanAccessPeer")]
    pub fn can_access_memory_of(self, owner: Device) -> Result<bool> {
        self.ensure_same_driver("the owner", owner)?;
        let mut answer = 0;
        // SAFETY: `answer` is a valid output.
        self.call(|driver| unsafe {
            driver.cuDeviceCanAccessPeer(&mut answer, self.raw(), owner.raw())
        })?;
        Ok(answer != 0)
    }
}

impl Context {
    /// Lets this context reach `owner`'s memory (`cuCtxEnablePeerAccess`). Memory from pools
    /// follows [`Pool::set_accessors`](crate::Pool::set_accessors) instead.
    ///
    /// Success does not prove that the link works: see [`StreamRef::copy`](crate::StreamRef::copy).
    #[doc(alias = "cuCtxEnablePeerAccess")]
    pub fn enable_access_to(&self, owner: &Context) -> Result<PeerAccess> {
        self.device()
            .ensure_same_driver("the owner", owner.device())?;
        match self
            .raw()
            // SAFETY: both contexts are alive.
            .call(|driver| unsafe { driver.cuCtxEnablePeerAccess(owner.as_raw(), 0) })
        {
            Err(error)
                if error.status() == Some(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) =>
            {
                Ok(PeerAccess::AlreadyEnabled)
            }
            result => result.map(|()| PeerAccess::NewlyEnabled),
        }
    }

    /// Ends this context's access to `owner`'s memory, and says whether it had any
    /// (`cuCtxDisablePeerAccess`). Queued work that still needs it will fault, as will a graph.
    #[doc(alias = "cuCtxDisablePeerAccess")]
    pub fn disable_access_to(&self, owner: &Context) -> Result<bool> {
        self.device()
            .ensure_same_driver("the owner", owner.device())?;
        match self
            .raw()
            // SAFETY: both contexts are alive.
            .call(|driver| unsafe { driver.cuCtxDisablePeerAccess(owner.as_raw()) })
        {
            Err(error) if error.status() == Some(CUresult::CUDA_ERROR_PEER_ACCESS_NOT_ENABLED) => {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }
}

/// Changes who besides `own` may reach memory of `holder`, through `apply`, wholly or not at all.
pub(crate) fn change_accessors(
    (own, holder): (Device, Device),
    current: &[Device],
    requested: &[Device],
    apply: impl Fn(Device, bool) -> Result<()>,
) -> Result<PeerPlan> {
    let mut able = vec![holder.ordinal()];
    for &accessor in requested {
        let is_new = ![own, holder].contains(&accessor) && !current.contains(&accessor);
        if is_new && accessor.can_access_memory_of(holder)? {
            able.push(accessor.ordinal());
        }
    }
    let plan = plan_peer_access(
        own.ordinal(),
        current.iter().map(|device| device.ordinal()),
        requested.iter().map(|device| device.ordinal()),
        |accessor, _| able.contains(&accessor),
    );
    let owner = holder.ordinal();
    let plan = plan.map_err(|unreachable| UnreachablePeers {
        owner,
        ..unreachable
    })?;
    let added = plan.add.iter().map(|&peer| (peer, true));
    let changes = added.chain(plan.remove.iter().map(|&peer| (peer, false)));
    let apply = |peer, allowed| apply(own.cuda().device(peer)?, allowed);
    for (applied, (peer, allowed)) in changes.clone().enumerate() {
        if let Err(error) = apply(peer, allowed) {
            for (peer, allowed) in changes.clone().take(applied) {
                log_failure("restoring peers' access", apply(peer, !allowed));
            }
            return Err(error);
        }
    }
    Ok(plan)
}
