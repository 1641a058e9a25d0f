//! The owner of a pool handle, and the driver calls that read and change who may reach it.

use std::ptr;
use std::sync::Arc;

use cuda_sys_lazy::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationType, CUmemLocation, CUmemPoolProps,
    CUmemoryPool,
};

use crate::device::Device;
use crate::error::{Result, log_failure, retry};
use crate::raw::{Handle, RawContext};
use crate::track::Usage;

const NO_ACCESS: CUmemAccess_flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
const READ_WRITE: CUmemAccess_flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

/// A pool handle. Each of its buffers holds it, so it is destroyed after the last is freed.
pub(crate) struct RawPool {
    /// The frees that are queued: peers keep their access until those have run.
    pub(crate) usage: Usage,
    pub(crate) context: Arc<RawContext>,
    handle: Handle<CUmemoryPool>,
    is_owned: bool,
}

impl RawPool {
    pub(crate) fn create(context: &Arc<RawContext>) -> Result<Self> {
        let mut properties = CUmemPoolProps::default();
        properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(context.device);
        let mut handle = ptr::null_mut();
        // SAFETY: the reserved fields are zero, and `handle` is a valid output.
        context.call(|driver| unsafe { driver.cuMemPoolCreate(&mut handle, &properties) })?;
        let pool = Self::new(context, handle, true);
        // A recycled handle can come with the grants of a pool that another library destroyed.
        revoke_all(context, handle)?;
        Ok(pool)
    }

    pub(crate) fn default_of(context: &Arc<RawContext>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` is a valid output.
        context.call(|driver| unsafe {
            driver.cuDeviceGetDefaultMemPool(&mut handle, context.device.raw())
        })?;
        Ok(Self::new(context, handle, false))
    }

    pub(crate) fn new(context: &Arc<RawContext>, handle: CUmemoryPool, is_owned: bool) -> Self {
        Self {
            usage: Usage::default(),
            context: Arc::clone(context),
            handle: Handle::new(handle),
            is_owned,
        }
    }

    #[inline]
    pub(crate) fn handle(&self) -> CUmemoryPool {
        self.handle.get()
    }
}

fn location(device: Device) -> CUmemLocation {
    CUmemLocation::device(device.raw())
}

/// The devices that may reach `pool`, whose memory is on `owner`.
pub(super) fn accessors(
    context: &RawContext,
    owner: Device,
    pool: CUmemoryPool,
) -> Result<Vec<Device>> {
    let mut accessors = Vec::new();
    for peer in owner.cuda().devices().filter(|&peer| peer != owner) {
        let (mut flags, mut location) = (NO_ACCESS, location(peer));
        context
            // SAFETY: the pool is alive, and both pointers are valid.
            .call(|driver| unsafe { driver.cuMemPoolGetAccess(&mut flags, pool, &mut location) })?;
        if flags != NO_ACCESS {
            accessors.push(peer);
        }
    }
    Ok(accessors)
}

/// Lets `accessor` read and write a pool or a mapping, or do neither.
pub(super) fn describe_access(accessor: Device, allowed: bool) -> CUmemAccessDesc {
    let mut access = CUmemAccessDesc::default();
    access.location = location(accessor);
    access.flags = if allowed { READ_WRITE } else { NO_ACCESS };
    access
}

/// One peer for each call, because a call that names several can fail halfway.
pub(super) fn set_access(
    context: &RawContext,
    pool: CUmemoryPool,
    accessor: Device,
    allowed: bool,
) -> Result<()> {
    let access = describe_access(accessor, allowed);
    // SAFETY: the pool is alive, and `access` is one description.
    context.call(|driver| unsafe { driver.cuMemPoolSetAccess(pool, &access, 1) })
}

fn revoke_all(context: &RawContext, pool: CUmemoryPool) -> Result<()> {
    accessors(context, context.device, pool)?
        .into_iter()
        .try_for_each(|peer| set_access(context, pool, peer, false))
}

impl Drop for RawPool {
    fn drop(&mut self) {
        // A pool may cache any amount, so it counts as large.
        const ASSUMED_BYTES: usize = 1 << 30;
        if !self.is_owned {
            return;
        }
        let handle = self.handle;
        let destroy = move |context: &RawContext| {
            let (doing, pool) = ("destroying a pool", handle.get());
            log_failure(
                "revoking access to a pool",
                retry(|| revoke_all(context, pool)),
            );
            // SAFETY: we created the pool, and no handle or buffer of it is left.
            context.call_to_release(doing, |driver| unsafe { driver.cuMemPoolDestroy(pool) });
        };
        (self.usage).destroy_later(&self.context, ASSUMED_BYTES, destroy);
    }
}
