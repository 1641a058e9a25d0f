//! Asking the driver what lies at an address.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use cuda_sys_lazy::sys::{
    CUDA_POINTER_ATTRIBUTE_ACCESS_FLAGS as Access, CUcontext, CUmemoryPool, CUmemorytype,
    CUpointer_attribute as Attribute,
};

use crate::cuda::Cuda;
use crate::device::Device;
use crate::error::Result;

/// The kind of memory at an address that the driver knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Device memory of one context (`cuMemAlloc`).
    Device,
    /// Device memory from a pool.
    Pooled,
    /// Device memory mapped with the virtual memory calls.
    Mapped,
    /// Managed memory.
    Managed,
    /// Page-locked host memory, allocated or registered.
    Pinned,
}

/// What the driver knows of an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The GPU that holds it, or that it was allocated for.
    pub device: Device,
    /// The addresses of its allocation. For mapped memory this is the reservation, not all of
    /// which need be backed. It is empty if the driver does not say, as for a pool on the host.
    pub range: Range<u64>,
    /// The context that owns it. Null for pooled and mapped memory.
    pub context: CUcontext,
    /// The pool that it came from, or null.
    pub pool: CUmemoryPool,
    /// Whether it is host memory that was pinned for reading only.
    pub is_read_only: bool,
}

impl Cuda {
    /// What lies at `address`, or `None` for ordinary host memory and for nothing at all
    /// (`cuPointerGetAttributes`). It needs no context and creates none.
    #[doc(alias = "cuPointerGetAttributes")]
    pub fn pointer_info(self, address: u64) -> Result<Option<PointerInfo>> {
        let (mut memory_type, mut is_managed, mut ordinal) = (0_u32, 0_u32, 0_i32);
        let (mut start, mut size, mut access) = (0_u64, 0_usize, 0_u32);
        let (mut context, mut pool): (CUcontext, CUmemoryPool) = (ptr::null_mut(), ptr::null_mut());
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            Attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
            Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            Attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS,
        ];
        let mut outputs: [*mut c_void; 8] = [
            (&raw mut memory_type).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
            (&raw mut context).cast(),
            (&raw mut pool).cast(),
            (&raw mut access).cast(),
        ];
        // SAFETY: each output has the type of its attribute; the address is only looked up.
        self.call(None, |driver| unsafe {
            driver.cuPointerGetAttributes(
                outputs.len() as u32,
                attributes.as_mut_ptr(),
                outputs.as_mut_ptr(),
                address,
            )
        })?;
        let kind = match CUmemorytype(memory_type as _) {
            _ if is_managed != 0 => MemoryKind::Managed,
            CUmemorytype::CU_MEMORYTYPE_HOST => MemoryKind::Pinned,
            CUmemorytype::CU_MEMORYTYPE_DEVICE if !pool.is_null() => MemoryKind::Pooled,
            CUmemorytype::CU_MEMORYTYPE_DEVICE if context.is_null() => MemoryKind::Mapped,
            CUmemorytype::CU_MEMORYTYPE_DEVICE => MemoryKind::Device,
            _ => return Ok(None),
        };
        let device = self.device(usize::try_from(ordinal).unwrap_or(0))?;
        let range =
            Some(start..start.saturating_add(size as u64)).filter(|it| it.contains(&address));
        Ok(Some(PointerInfo {
            kind,
            device,
            range: range.unwrap_or(address..address),
            context,
            pool,
            is_read_only: kind == MemoryKind::Pinned
                && Access(access as _) == Access::CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ,
        }))
    }
}
