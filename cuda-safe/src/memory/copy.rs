//! Tracked copies between buffers, and blocking copies of plain slices.

use std::iter;
use std::time::Duration;

use bytemuck::Pod;

use super::allocation::byte_len;
use super::{MoveHold, Readable, Rows, View, Writable};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::StreamRef;
use crate::track::{Access, Operand, WorkKind};
use crate::wait::wait_until;

impl StreamRef {
    /// Queues a copy between buffers or views of equal length.
    ///
    /// With pinned memory on one side, the other must be of this stream's context.
    ///
    /// **Between two GPUs this is the driver's own copy, which nothing checks.** Some machines
    /// advertise peer access and then drop or scramble the bytes with no error. `Mover`, in the
    /// `peer-dlpack` crate, proves the link first and goes through the host where it lies.
    #[doc(alias("cuMemcpyAsync", "cuMemcpyDtoDAsync", "cuMemcpyPeerAsync"))]
    #[inline]
    pub fn copy<T: Pod>(&self, dst: &mut impl Writable<T>, src: &impl Readable<T>) -> Result<()> {
        let (dst, src) = (Readable::view(dst), src.view());
        ensure_equal(dst.len(), src.len())?;
        let bytes = src.byte_len();
        // SAFETY: `queue_copy` keeps both ranges alive and ordered, and `&mut` makes them disjoint.
        self.queue_copy(dst, src, bytes, |crosses_contexts| unsafe {
            if crosses_contexts {
                self.copy_peer_raw(dst.location(), src.location(), bytes)
            } else if dst.allocation.is_on_host || src.allocation.is_on_host {
                self.copy_raw(dst.address(), src.address(), bytes)
            } else {
                // Spares the driver from looking up what kind each address is.
                self.tracked.call_current(|driver, stream| {
                    driver.cuMemcpyDtoDAsync_v2(dst.address(), src.address(), bytes, stream)
                })
            }
        })
    }

    /// Queues a copy of `rows`, counted in elements, under the rules of [`copy`](Self::copy).
    #[doc(alias = "cuMemcpy2DAsync")]
    pub fn copy_2d<T: Pod>(
        &self,
        dst: &mut impl Writable<T>,
        src: &impl Readable<T>,
        rows: Rows,
    ) -> Result<()> {
        if rows.count == 0 || rows.width == 0 {
            return Ok(());
        }
        let reach = |pitch: usize| {
            (rows.count - 1)
                .saturating_mul(pitch)
                .saturating_add(rows.width)
        };
        let dst = Readable::view(dst).slice(..reach(rows.dst_pitch))?;
        let src = src.view().slice(..reach(rows.src_pitch))?;
        let rows = Rows::new(rows.count, byte_len::<T>(rows.width)?)
            .with_dst_pitch(byte_len::<T>(rows.dst_pitch)?)
            .with_src_pitch(byte_len::<T>(rows.src_pitch)?);
        let bytes = rows.count.saturating_mul(rows.width);
        // SAFETY: as in `copy`, and the slices above hold every row.
        self.queue_copy(dst, src, bytes, |crosses_contexts| unsafe {
            if crosses_contexts {
                self.copy_peer_2d_raw(dst.location(), src.location(), rows)
            } else {
                self.copy_2d_raw(dst.address(), src.address(), rows)
            }
        })
    }

    /// Copies a slice in stream order, and blocks until that is done.
    #[doc(alias = "cuMemcpyHtoD")]
    pub fn upload<T: Pod>(&self, dst: &mut impl Writable<T>, src: &[T]) -> Result<()> {
        let dst = Readable::view(dst);
        ensure_equal(dst.len(), src.len())?;
        self.ensure_reaches(dst.allocation)?;
        let src = src.as_ptr().expose_provenance() as u64;
        // SAFETY: the slice stays borrowed during the call, and the view has its length.
        unsafe { self.copy_and_wait(dst.operand(Access::Write), dst.address(), src) }
    }

    /// Copies into a slice in stream order, and blocks until that is done.
    #[doc(alias = "cuMemcpyDtoH")]
    pub fn download<T: Pod>(&self, dst: &mut [T], src: &impl Readable<T>) -> Result<()> {
        let src = src.view();
        ensure_equal(dst.len(), src.len())?;
        self.ensure_reaches(src.allocation)?;
        let dst = dst.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the slice stays borrowed during the call, and the view has its length.
        unsafe { self.copy_and_wait(src.operand(Access::Read), dst, src.address()) }
    }

    /// Copies into a new vector, as [`download`](Self::download) does.
    pub fn to_vec<T: Pod>(&self, src: &impl Readable<T>) -> Result<Vec<T>> {
        let len = src.view().len();
        let mut elements = bytemuck::try_zeroed_vec(len).map_err(|()| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no host memory for {len} elements; download a part at a time"),
            )
        })?;
        self.download(&mut elements, src)?;
        Ok(elements)
    }

    #[inline]
    fn queue_copy<T: Pod>(
        &self,
        dst: View<'_, T>,
        src: View<'_, T>,
        bytes: usize,
        enqueue: impl FnOnce(bool) -> Result<()>,
    ) -> Result<()> {
        let on_devices = !dst.allocation.is_on_host && !src.allocation.is_on_host;
        if !on_devices {
            self.ensure_reaches(dst.allocation)?;
            self.ensure_reaches(src.allocation)?;
        }
        let crosses_contexts =
            on_devices && (dst.context() != self.context() || src.context() != self.context());
        if crosses_contexts {
            self.ensure_knows(dst.allocation)?;
            self.ensure_knows(src.allocation)?;
        }
        if bytes == 0 {
            return Ok(());
        }
        let operands = [dst.operand(Access::Write), src.operand(Access::Read)];
        self.submit_tracked(&operands, WorkKind::of_bytes(bytes), || {
            enqueue(crosses_contexts)
        })
    }

    /// # Safety
    ///
    /// One address must be the touched memory, and the other a slice as long, borrowed for the call.
    unsafe fn copy_and_wait(&self, operand: Operand<'_>, dst: u64, src: u64) -> Result<()> {
        self.tracked.ensure_not_captured()?;
        let bytes = operand.bytes.len();
        if bytes == 0 {
            return Ok(());
        }
        let is_download = operand.access == Access::Read;
        let slice = if is_download { dst } else { src };
        // The slice may lie in a dropped registration, which another thread could reclaim.
        let _hold = MoveHold::new(
            self.device().cuda(),
            iter::once(slice..slice + bytes as u64),
        )?;
        let mut is_queued = false;
        let queued = self.submit_tracked(&[operand], WorkKind::Light, || {
            // SAFETY: the caller's promise, and the wait below.
            unsafe { self.copy_raw(dst, src, bytes) }.inspect(|()| is_queued = true)
        });
        if !is_queued {
            return queued;
        }
        // A capture on another stream must not make the driver refuse this wait.
        let wait = || (self.device().cuda()).beside_captures(|| self.tracked.synchronize());
        let waited = wait();
        if !is_over(&waited) {
            wait_after_failure(self.context(), slice, || is_over(&wait()));
        }
        queued.and(waited)
    }
}

fn is_over(waited: &Result<()>) -> bool {
    waited.as_ref().err().is_none_or(Error::ends_work)
}

/// Waits by any means for a copy of the borrowed slice at `slice`, after a failed wait.
///
/// The driver has finished with pageable memory by then. A pinned slice is in use until the copy
/// ends, so this returns only once `has_ended` says so, or `context` is idle or dead.
#[cold]
pub fn wait_after_failure(context: &Context, slice: u64, has_ended: impl Fn() -> bool) {
    let is_pageable = || matches!(context.device().cuda().pointer_info(slice), Ok(None));
    wait_until(Duration::MAX, || {
        has_ended() || is_over(&context.synchronize()) || is_pageable()
    });
}

#[inline]
fn ensure_equal(dst: usize, src: usize) -> Result<()> {
    if dst == src {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "cannot copy {src} elements into {dst}; slice the longer side"
    )))
}
