//! Moves between tensors and borrowed slices. They block, and walk the tensor in row-major order.
//!
//! They wait for the tensor's pending moves first. Queued behind one whose GPU then faults, a copy
//! would be abandoned, and could still reach the slice after its borrow has ended.

use cuda_safe::internal::{Fence, wait_after_failure};

use super::Mover;
use crate::device::Device;
use crate::dtype::Element;
use crate::error::{Error, ErrorKind, Result};
use crate::host::HostMemory;
use crate::options::Options;
use crate::tensor::{Tensor, Use, pending_fences};

impl Mover {
    /// Copies `src` into a tensor with as many elements of that type, on any device.
    pub fn upload<T: Element>(&self, dst: &mut Tensor, src: &[T]) -> Result<()> {
        // SAFETY: the copy blocks, cannot be interrupted, and only reads its source.
        let src = unsafe { dst.over_slice(src) }?;
        dst.wait_before(Use::Write)?;
        let copied = self.copy(dst, &src, &Options::new());
        copied.inspect_err(|_| self.wait_for_slice(&src, dst.device()))
    }

    /// Copies a tensor, on any device, into as many elements of its type.
    pub fn download<T: Element>(&self, dst: &mut [T], src: &Tensor) -> Result<()> {
        // SAFETY: the slice is borrowed exclusively for the call.
        unsafe { self.download_to(dst, src) }
    }

    /// Copies a tensor, on any device, into a new vector.
    pub fn to_vec<T: Element>(&self, src: &Tensor) -> Result<Vec<T>> {
        src.ensure_dtype(T::DTYPE)?;
        self.ensure_real(src)?;
        let mut elements = Vec::<T>::new();
        elements.try_reserve_exact(src.len()).map_err(|error| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no host memory for {} elements: {error}", src.len()),
            )
        })?;
        HostMemory::advise(&mut elements);
        let room = std::ptr::slice_from_raw_parts_mut(elements.as_mut_ptr(), src.len());
        // SAFETY: the vector has room for them all, and a copy that succeeds has written each.
        unsafe {
            self.download_to(room, src)?;
            elements.set_len(src.len());
        }
        Ok(elements)
    }

    /// # Safety
    ///
    /// `dst` must be valid for writes during the call.
    unsafe fn download_to<T: Element>(&self, dst: *mut [T], src: &Tensor) -> Result<()> {
        // SAFETY: the copy blocks and cannot be interrupted.
        let mut dst = unsafe { src.over_slice(dst) }?;
        src.wait_before(Use::Read)?;
        let copied = self.copy(&mut dst, src, &Options::new());
        copied.inspect_err(|_| self.wait_for_slice(&dst, src.device()))
    }

    /// Returns once a failed move between `slice` and `device` can no longer touch the slice.
    #[cold]
    fn wait_for_slice(&self, slice: &Tensor, device: Device) {
        if let (Device::Cuda(gpu), Ok(pending)) = (device, pending_fences(slice, false))
            && !pending.is_empty()
            && let Ok(context) = self.context(gpu)
        {
            wait_after_failure(context, slice.address(), || {
                pending.iter().all(Fence::is_over)
            });
        }
    }
}
