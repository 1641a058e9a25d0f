//! What a tensor's memory is, checked against what the driver knows of it.

use std::ops::Range;

use cuda_safe::internal::{Hold, has_concurrent_managed_access};
use cuda_safe::sys::CUmemoryPool;
use cuda_safe::{Context, Cuda, MemoryKind, PointerInfo};

use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// The kinds of memory that take different paths. A new kind is recognised in this file, and given
/// its path in [`Path::choose`](super::Path::choose).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    /// Not known to be pinned or managed in any part.
    Pageable,
    /// All within one pinned allocation.
    Pinned,
    /// The same, but GPUs may only read it.
    PinnedReadOnly,
    /// On the host, and managed or pinned only in part: streams may use it, but the CPU copies it.
    StreamVisible,
    /// From `cuMemAlloc`, in the mover's context. Another context's is refused.
    Plain,
    Pool(CUmemoryPool),
    /// Mapped with the virtual memory calls.
    Mapped,
    Managed,
}

impl Memory {
    /// For a tensor that says it is on the host. `role` names it in an error.
    pub(crate) fn on_host(cuda: Cuda, role: &str, tensor: &Tensor) -> Result<Self> {
        let extent = tensor.extent();
        let Some(info) = cuda.pointer_info(extent.start)? else {
            return Ok(match has_pinned_part(cuda, tensor)? {
                true => Self::StreamVisible,
                false => Self::Pageable,
            });
        };
        match info.kind {
            // Our own kernels would make the host fault on it, so the GPU copies it.
            MemoryKind::Managed if !has_concurrent_managed_access(info.device)? => {
                ensure_backed(cuda, role, &extent, &info).map(|()| Self::Managed)
            }
            // With no bounds from the driver, its description is trusted as pageable memory's is.
            MemoryKind::Pinned | MemoryKind::Managed if info.range.is_empty() => {
                Ok(Self::StreamVisible)
            }
            MemoryKind::Pinned if extent.end <= info.range.end => Ok(match info.is_read_only {
                true => Self::PinnedReadOnly,
                false => Self::Pinned,
            }),
            MemoryKind::Pinned if !tensor.claims_pinned() => Ok(Self::StreamVisible),
            MemoryKind::Pinned | MemoryKind::Managed => {
                ensure_backed(cuda, role, &extent, &info).map(|()| Self::StreamVisible)
            }
            _ => Err(Error::tensor(format!(
                "the {role}'s device is the host, but its data {:#x} is memory of {}",
                extent.start, info.device
            ))),
        }
    }

    /// For a tensor that says it is on `device`. Only plain memory needs `context` opened. `known` is
    /// the allocation of a batch's previous tensor, which the next is likely to share.
    pub(crate) fn on_gpu<'a>(
        (device, context): (cuda_safe::Device, impl FnOnce() -> Result<&'a Context>),
        role: &str,
        tensor: &Tensor,
        known: &mut Option<PointerInfo>,
    ) -> Result<Self> {
        let (extent, cuda) = (tensor.extent(), device.cuda());
        let wrong = |problem: String| {
            Error::tensor(format!(
                "the {role}'s device is {}, but its data {:#x} {problem}",
                tensor.device(),
                tensor.address()
            ))
        };
        let holds_it = |info: &PointerInfo| {
            matches!(info.kind, MemoryKind::Device | MemoryKind::Pooled)
                && info.range.contains(&tensor.address())
        };
        if !known.as_ref().is_some_and(holds_it) {
            *known = cuda.pointer_info(tensor.address())?;
        }
        let Some(info) = known else {
            return Err(wrong(
                "is unknown to the driver; it may be host memory, or freed".into(),
            ));
        };
        ensure_backed(cuda, role, &extent, info)?;
        match info.kind {
            // Every GPU reaches these.
            MemoryKind::Managed => Ok(Self::Managed),
            MemoryKind::Pinned => Ok(Self::Pinned),
            _ if info.device != device => Err(wrong(format!("is memory of {}", info.device))),
            MemoryKind::Device if info.context != context()?.as_raw() => Err(wrong(
                "belongs to another context; pass that one to `Builder::contexts`".into(),
            )),
            MemoryKind::Device => Ok(Self::Plain),
            MemoryKind::Pooled => Ok(Self::Pool(info.pool)),
            _ => Ok(Self::Mapped),
        }
    }
}

/// Whether a host tensor counts as pageable, so that no stream holds work on it.
pub fn is_pageable(cuda: Cuda, tensor: &Tensor) -> Result<bool> {
    Ok(cuda.pointer_info(tensor.extent().start)?.is_none() && !has_pinned_part(cuda, tensor)?)
}

/// For a tensor whose lowest byte is pageable. The driver tells of one address at a time, so of
/// other libraries' pins this finds only one at the first element.
fn has_pinned_part(cuda: Cuda, tensor: &Tensor) -> Result<bool> {
    let (extent, first) = (tensor.extent(), tensor.address());
    Ok(Hold::is_registered(cuda, &extent)
        || first != extent.start && cuda.pointer_info(first)?.is_some())
}

/// Fails unless all of `extent` lies in the allocation of `info`. Memory that is mapped or
/// registered piece by piece may also carry on into neighbours of its own kind.
fn ensure_backed(cuda: Cuda, role: &str, extent: &Range<u64>, info: &PointerInfo) -> Result<()> {
    let is_piecewise = matches!(info.kind, MemoryKind::Mapped | MemoryKind::Pinned);
    let neighbour = |address| -> Result<Option<Range<u64>>> {
        let next = is_piecewise.then(|| cuda.pointer_info(address));
        let is_alike = |it: &PointerInfo| it.kind == info.kind && it.range.contains(&address);
        let next = next.transpose()?.flatten();
        Ok(next.filter(is_alike).map(|it| it.range))
    };
    let mut backed = info.range.clone();
    while extent.start < backed.start
        && let Some(earlier) = neighbour(backed.start - 1)?
    {
        backed.start = earlier.start;
    }
    while backed.end < extent.end
        && let Some(later) = neighbour(backed.end)?
    {
        backed.end = later.end;
    }
    // A reservation need not be mapped to its end.
    let ends_are_mapped = || -> Result<bool> {
        Ok(info.kind != MemoryKind::Mapped
            || (neighbour(extent.start)?.is_some() && neighbour(extent.end - 1)?.is_some()))
    };
    if backed.start <= extent.start && extent.end <= backed.end && ends_are_mapped()? {
        return Ok(());
    }
    Err(Error::tensor(format!(
        "the {role}'s shape, strides and byte_offset give the extent {:#x}..{:#x}, which runs past its allocation {:#x}..{:#x}",
        extent.start, extent.end, backed.start, backed.end
    )))
}
