//! Which memory the work of a stream can use.

use cuda_sys_lazy::sys::{
    CUmemAccess_flags as Access, CUmemLocation, CUpointer_attribute as Attribute,
};

use super::raw_pool::accessors;
use super::{Allocation, MemoryKind, View};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::StreamRef;

impl Context {
    /// Whether work in this context can use `address` as it is, by peer access if need be.
    #[doc(alias = "cuPointerGetAttribute")]
    pub fn can_reach(&self, address: u64) -> Result<bool> {
        let info = self.device().cuda().pointer_info(address)?;
        // Pools and mappings have their own lists, and ignore peer access between contexts.
        match info {
            Some(info) if info.kind == MemoryKind::Pooled => {
                return Ok(info.device == self.device()
                    || accessors(self.raw(), info.device, info.pool)?.contains(&self.device()));
            }
            Some(info) if info.kind == MemoryKind::Mapped => {
                let (mut access, location) = (0, CUmemLocation::device(self.device().raw()));
                // SAFETY: `access` is a valid output; the address is only looked up.
                self.raw().call_on_handle(|driver| unsafe {
                    driver.cuMemGetAccess(&mut access, &location, address)
                })?;
                return Ok(access == Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE.0 as u64);
            }
            _ => {}
        }
        let mut seen_as = 0_u64;
        let attribute = Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
        // SAFETY: the output has the attribute's type; the address is only looked up.
        let asked = self.raw().call(|driver| unsafe {
            driver.cuPointerGetAttribute((&raw mut seen_as).cast(), attribute, address)
        });
        match asked {
            Err(error) if error.kind() == ErrorKind::InvalidArgument => Ok(false),
            asked => asked.map(|()| seen_as == address),
        }
    }
}

impl StreamRef {
    /// Fails unless the memory is of this stream's driver.
    #[inline]
    pub(crate) fn ensure_knows(&self, allocation: &Allocation) -> Result<()> {
        self.device()
            .ensure_same_driver("the buffer", allocation.context.device())
    }

    /// Fails unless the memory is pinned, managed or of this stream's context.
    #[inline]
    pub(crate) fn ensure_reaches(&self, allocation: &Allocation) -> Result<()> {
        if allocation.is_on_host {
            self.ensure_knows(allocation)
        } else {
            self.context()
                .ensure_owns("the buffer", allocation.context.raw())
        }
    }

    /// As [`ensure_reaches`](Self::ensure_reaches), but peer access counts too.
    #[inline]
    pub(crate) fn ensure_kernels_reach(&self, view: View<'_, u8>) -> Result<()> {
        let allocation = view.allocation;
        self.ensure_knows(allocation)?;
        if allocation.is_on_host
            || allocation.context == *self.context()
            || view.is_empty()
            || self.context().can_reach(view.address())?
        {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::WrongDevice,
            format!(
                "the buffer belongs to a context on {}, which a kernel of this stream on {} cannot \
                 reach; use a stream of its own context, or enable peer access",
                allocation.context.device(),
                self.device()
            ),
        ))
    }
}
