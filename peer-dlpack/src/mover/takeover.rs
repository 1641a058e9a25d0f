//! Making another library's copies in its place, for a binding that intercepts them.

use std::slice;
use std::sync::Arc;

use smallvec::smallvec;

use super::capture::refuse_capture;
use super::copy::Group;
use super::{DeviceSet, Mover, RouteQuery, is_shared};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::Narrowing;
use crate::options::Options;
use crate::plan::CopyPlan;
use crate::route::{Class, Crossing, Finding, Link, Memory, Path, Takeover, is_packed_like};
use crate::tensor::Tensor;

/// Who should make a copy. The first question about two GPUs waits for the proof of their link.
/// `tensors` are the destination and the source, if DLPack can describe them.
pub fn takeover(
    mover: &Mover,
    [to, from]: [Device; 2],
    tensors: Option<[&Tensor; 2]>,
    is_capturing: bool,
    options: &Options<'_>,
) -> Result<Takeover> {
    let devices = mover.devices()?;
    let crossing = match (from, to, tensors) {
        (Device::Cuda(src), Device::Cuda(dst), _) => {
            let link = Link::plain(src, dst);
            Crossing::Peers(devices.finding(link, tensors, &mut mover.query(options))?)
        }
        (.., Some([dst, src])) => {
            let host = if to == Device::Cpu { dst } else { src };
            let memory = devices
                .locate("host tensor", host)
                .unwrap_or(Memory::StreamVisible);
            Crossing::Host(memory, dst.byte_len().max(src.byte_len()))
        }
        (.., None) => return Ok(Takeover::Leave),
    };
    Ok(Takeover::decide(crossing, is_capturing))
}

impl DeviceSet {
    /// What is known of the `plain` link, for the memory of `tensors`.
    fn finding(
        &self,
        plain: Link,
        tensors: Option<[&Tensor; 2]>,
        query: &mut RouteQuery<'_>,
    ) -> Result<Finding> {
        let finding = self.route(plain.src, plain.dst, query)?.finding;
        let (Finding::Works, Some([dst, src])) = (finding, tensors) else {
            return Ok(finding);
        };
        // Memory that we cannot place has no probe, so the proof of plain memory stands for it.
        let locate = |tensor| self.locate("tensor", tensor).unwrap_or(Memory::Managed);
        let (from, to) = (locate(src), locate(dst));
        match Link::between((plain.src, from), (plain.dst, to)) {
            Some(link) if !link.is_plain() => {
                let verdict = self.granted_route(link, [(src, from), (dst, to)], query)?;
                // PyTorch opens its expandable segments for its own copy, but never our memory.
                let is_pool =
                    link.classes.contains(&Class::Pool) || [src, dst].into_iter().any(is_shared);
                let closed = if is_pool {
                    Finding::ClosedPool
                } else {
                    finding
                };
                Ok(verdict.map_or(closed, |it| it.finding))
            }
            _ => Ok(finding),
        }
    }
}

/// Uploads host `src` into `dst`, rounding each float to the dtype of half its width on the
/// way. Both must be dense in the same order. False if there was a value, such as a NaN, to
/// which another processor might give other bits.
pub fn upload_narrowed(
    mover: &Mover,
    dst: &mut Tensor,
    src: &Tensor,
    options: &Options<'_>,
) -> Result<bool> {
    refuse_capture(options)?;
    let refusal = || Error::argument(format!("{src:?} cannot be narrowed into {dst:?}"));
    let narrowing = Arc::new(Narrowing::new(dst.dtype(), src).ok_or_else(refusal)?);
    let (Device::Cuda(gpu), Device::Cpu) = (dst.device(), src.device()) else {
        return Err(refusal());
    };
    let is_flat = src.layout.is_dense() && is_packed_like(&dst.layout, &src.layout);
    if !is_flat || src.is_empty() {
        return Err(refusal());
    }
    let memory = match mover.devices()?.locate("source", src)? {
        Memory::Pageable => Memory::Pageable,
        Memory::Managed => return Err(refusal()),
        // Another thread may have pinned it since `takeover` looked.
        _ => Memory::StreamVisible,
    };
    dst.ensure_writable()?;
    mover.devices()?.locate("destination", dst)?;
    // The plan numbers the narrow bytes. `Narrowing` finds the wide element of each.
    let plan = CopyPlan::flat(dst.address(), src.address(), dst.byte_len());
    let group = Group {
        members: smallvec![0],
        plans: smallvec![plan],
        narrowing: Some(Arc::clone(&narrowing)),
        ..Group::new(Path::Upload(gpu, memory))
    };
    let pair = (slice::from_ref(&*dst), slice::from_ref(src));
    mover.run(&group, pair, None, false, options)?;
    Ok(!narrowing.is_ambiguous())
}
