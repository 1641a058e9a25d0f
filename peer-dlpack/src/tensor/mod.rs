//! A tensor: a layout over memory that something owns.

mod arrival;
mod consumers;
mod create;
mod export;
mod import;
mod storage;

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr, slice};

use cuda_safe::Registration;
use cuda_safe::internal::{Fence, Fences};

#[cfg(target_os = "linux")]
pub(crate) use arrival::Arrival;
pub(crate) use consumers::{are_exports_put_off, force_exports};
pub use consumers::{resume_exports, set_capture_check};
pub use export::{Handoff, order_before};
pub(crate) use storage::{Storage, Use};

use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::ffi::{self, DLDevice};
use crate::plan::Layout;

/// Elements of any type and layout, on the host or a GPU.
///
/// A tensor remembers the moves that are pending on it. Later moves and reads wait for them, and
/// its memory outlives them.
///
/// ```
/// # fn main() -> peer_dlpack::Result<()> {
/// let mut tensor = peer_dlpack::Tensor::from_vec(vec![0_u8, 1, 2, 3, 4, 5]);
/// tensor.set_layout(&[3, 2], &[1, 3], 0)?; // the transpose of a 2 by 3 matrix
/// assert_eq!(peer_dlpack::Mover::new()?.to_vec::<u8>(&tensor)?, [0, 3, 1, 4, 2, 5]);
/// # Ok(()) }
/// ```
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    pub(crate) layout: Layout,
    /// Of the first element. The layout's extent from here does not wrap around.
    address: u64,
    device: Device,
    /// The DLPack device type that it came with.
    device_type: i32,
    dtype: DType,
    /// The DLPack flags that stay with the memory.
    pub(crate) flags: u64,
    /// It holds the storage, so the storage cannot hold it.
    pub(crate) registration: Option<Arc<Registration>>,
}

impl Tensor {
    /// Where it is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The DLPack device of its exports. Pinned memory is labelled as the host's, which every
    /// consumer accepts.
    pub fn dl_device(&self) -> DLDevice {
        match self.device_type {
            ffi::DEVICE_CUDA_MANAGED => DLDevice {
                device_type: self.device_type,
                ..self.device.to_dlpack()
            },
            _ => self.device.to_dlpack(),
        }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// The strides that [`Mover::to`](crate::Mover::to) gives a copy: the same if the tensor is
    /// dense in some order of its axes, and otherwise row-major.
    pub fn result_strides(&self) -> Vec<isize> {
        self.layout.of_copy().strides().to_vec()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that the elements take without gaps.
    pub fn byte_len(&self) -> usize {
        self.layout.byte_len()
    }

    /// The address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Whether its producer forbade writing.
    pub fn is_read_only(&self) -> bool {
        self.flags & ffi::FLAG_READ_ONLY != 0
    }

    /// Whether every move that reads or writes it has finished.
    pub fn is_done(&self) -> Result<bool> {
        let pending = pending_fences(self, true)?;
        let is_done = |done, fence: &Fence| fence.is_done().map(|it| done & it);
        let is_done = pending.iter().try_fold(true, is_done)?;
        ensure_arrived(self).map(|()| is_done)
    }

    /// Blocks until every move that reads or writes it has finished.
    pub fn wait(&self) -> Result<()> {
        self.wait_before(Use::Write)
    }

    /// The elements of a row-major host tensor, once pending writes have finished.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let first = self.host_elements::<T>(Use::Read)?;
        // SAFETY: `host_elements` checked the memory and waited; a new write needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(first, self.len()) })
    }

    /// The elements of a row-major host tensor, once pending moves have finished.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.ensure_writable()?;
        let first = self.host_elements::<T>(Use::Write)?;
        // SAFETY: `host_elements` checked the memory and waited; a new use needs this borrow to end.
        Ok(unsafe { slice::from_raw_parts_mut(first, self.len()) })
    }

    /// Gives a row-major tensor another shape with as many elements.
    pub fn reshape(&mut self, shape: &[usize]) -> Result<()> {
        let layout = Layout::new(shape, None, self.layout.element_bits())?;
        if layout.len() != self.len() || !self.layout.is_row_major() {
            return Err(Error::argument(format!(
                "cannot reshape {self:?} to {shape:?}: it must be row-major, with as many elements"
            )));
        }
        self.layout = layout;
        Ok(())
    }

    /// Views the same memory through another shape and strides, with the first element `offset`
    /// elements from the memory's start. The tensor must have been dense when it was made.
    pub fn set_layout(&mut self, shape: &[usize], strides: &[isize], offset: usize) -> Result<()> {
        let bits = self.layout.element_bits();
        let layout = Layout::new(shape, Some(strides), bits)?;
        let extent = self.extent();
        let is_ours = |owned: &Range<u64>| owned.start <= extent.start && extent.end <= owned.end;
        let Some(owned) = self.storage.owned.clone().filter(is_ours) else {
            return Err(Error::argument(
                "this tensor came with gaps, or shares an owner, so the memory around it may be another's; copy it first",
            ));
        };
        let skipped = offset
            .checked_mul(bits)
            .filter(|bits| bits.is_multiple_of(8));
        let address = skipped.and_then(|bits| owned.start.checked_add(bits as u64 / 8));
        let lies_within =
            |extent: Range<u64>| owned.start <= extent.start && extent.end <= owned.end;
        let Some(address) =
            address.filter(|&address| layout.extent_at(address).is_some_and(lies_within))
        else {
            return Err(Error::argument(format!(
                "shape {shape:?} with strides {strides:?} at offset {offset} must start on a byte and lie \
                 within the tensor's {} bytes",
                owned.end - owned.start
            )));
        };
        (self.layout, self.address) = (layout, address);
        Ok(())
    }

    /// Takes the same bits as another type of the same size, such as `u16` as bfloat16.
    pub fn set_dtype(&mut self, dtype: DType) -> Result<()> {
        if dtype.stored_bits(false) != self.layout.element_bits() {
            return Err(Error::argument(format!(
                "{dtype} is not the size of {}",
                self.dtype
            )));
        }
        self.dtype = dtype;
        self.flags &= !ffi::FLAG_IS_SUBBYTE_TYPE_PADDED;
        Ok(())
    }

    /// Another tensor over the same memory, which shares its record of pending moves.
    ///
    /// # Safety
    ///
    /// While a call or a slice writes through one of them, no other call or slice may use the same
    /// elements through the other, except as that call's own source.
    pub unsafe fn alias(&self) -> Self {
        Self {
            storage: Arc::clone(&self.storage),
            layout: self.layout.clone(),
            registration: self.registration.clone(),
            ..*self
        }
    }

    /// The layout of one block along the first axis, and the bytes from each block to the next.
    pub(crate) fn blocks(&self, role: &str) -> Result<(Layout, isize)> {
        let (Some((_, shape)), Some((&stride, strides))) =
            (self.shape().split_first(), self.strides().split_first())
        else {
            return Err(Error::argument(format!(
                "the {role} has no axis, and blocks lie along the first"
            )));
        };
        let bits = self.layout.element_bits();
        let step = stride as i128 * bits as i128 * i128::from(self.shape()[0] > 1);
        if step % 8 != 0 {
            return Err(Error::unsupported(format!(
                "the {role}'s blocks of {bits}-bit elements start inside a byte; make them whole bytes"
            )));
        }
        Ok((
            Layout::new(shape, Some(strides), bits)?,
            (step / 8) as isize,
        ))
    }

    /// The addresses that hold elements.
    pub(crate) fn extent(&self) -> Range<u64> {
        self.layout.extent_at(self.address).unwrap_or_default()
    }

    /// Whether its elements are all of its storage.
    pub(crate) fn fills_storage(&self) -> bool {
        self.layout.is_dense() && self.storage.owned == Some(self.extent())
    }

    pub(crate) fn claims_pinned(&self) -> bool {
        self.device_type == ffi::DEVICE_CUDA_HOST
    }

    pub(crate) fn ensure_writable(&self) -> Result<()> {
        if self.is_read_only() {
            return Err(Error::argument(
                "the destination's flags say read-only; copy into a writable tensor",
            ));
        }
        Ok(())
    }

    pub(crate) fn ensure_dtype(&self, dtype: DType) -> Result<()> {
        if dtype == self.dtype {
            return Ok(());
        }
        Err(Error::argument(format!(
            "dtype {dtype} differs from dtype {}; a move never converts",
            self.dtype
        )))
    }

    /// The unfinished work whose use is `wanted`.
    fn pending(&self, wanted: impl Fn(Use) -> bool) -> Result<Fences> {
        let mut fences = Fences::new();
        self.storage.add_pending(&mut fences, wanted)?;
        Ok(fences)
    }

    pub(crate) fn wait_before(&self, usage: Use) -> Result<()> {
        let pending = self.pending(|earlier| usage.follows(earlier))?;
        pending.iter().try_for_each(|fence| fence.wait(None))?;
        ensure_arrived(self)
    }

    fn host_elements<T: Element>(&self, usage: Use) -> Result<*mut T> {
        self.ensure_dtype(T::DTYPE)?;
        let first: *mut T = if self.is_empty() {
            ptr::dangling_mut()
        } else {
            ptr::with_exposed_provenance_mut(self.address as usize)
        };
        if self.device != Device::Cpu || !self.layout.is_row_major() || !first.is_aligned() {
            return Err(Error::argument(format!(
                "{self:?} is not an aligned, row-major host tensor; use `Mover::to_vec`"
            )));
        }
        if self.storage.is_shared && !self.is_empty() {
            return Err(Error::argument(format!(
                "{self:?} is shared, so another process may write it under a slice; use \
                 `Mover::to_vec` or `Mover::copy`"
            )));
        }
        if let Some(tracked) = self.storage.begin_use(usage)? {
            let refusal =
                tracked.ensure_no_launch(false, "use `Mover::upload` or `Mover::download`");
            refusal.map_err(|error| Error::argument(error.to_string()))?;
        }
        self.wait_before(usage)?;
        Ok(first)
    }
}

/// The unfinished moves of `tensor`, and if asked the work that its producer had queued.
pub fn pending_fences(tensor: &Tensor, with_producer: bool) -> Result<Fences> {
    tensor.pending(|usage| with_producer || usage != Use::Producer)
}

/// Lets the owner of `tensor` go at its drop, with no wait for the moves that are pending.
///
/// # Safety
///
/// Something else must keep the memory for those moves, and order its later uses after them.
pub unsafe fn forget_moves(tensor: &Tensor) {
    tensor.storage.take_pending();
}

/// Whether a move leaves every element of `tensor` at its offset, as it does for a transposed one.
pub fn is_dense(tensor: &Tensor) -> bool {
    tensor.layout.is_dense()
}

/// Fails if `tensor` holds bytes that another process never wrote. Ask after waiting for it.
pub fn ensure_arrived(tensor: &Tensor) -> Result<()> {
    tensor.storage.arrivals.pending().map(drop)
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("device", &format_args!("{}", self.device))
            .field("dtype", &self.dtype)
            .field("shape", &self.shape())
            .field("strides", &self.strides())
            .finish()
    }
}
