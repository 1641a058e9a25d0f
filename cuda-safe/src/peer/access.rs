//! Peer access between contexts. It runs one way: the accessor reaches the owner's memory.

use cuda_sys_lazy::sys::CUresult;

use crate::context::Context;
use crate::device::Device;
use crate::error::Result;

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
    /// (`cuCtxDisablePeerAccess`). Queued work that still needs it will fault.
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
