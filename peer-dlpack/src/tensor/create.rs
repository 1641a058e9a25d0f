//! Tensors over memory that Rust owns.

use std::ops::Range;
use std::sync::Arc;

use cuda_safe::internal::{Fence, TrackedMemory, ensure_not_capturing};
use cuda_safe::{DeviceBuffer, PinnedBuffer, StreamRef};

use super::{Storage, Tensor, Use};
use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::ffi;
use crate::plan::Layout;

impl Tensor {
    /// A host tensor of one axis that owns `elements`.
    pub fn from_vec<T: Element>(mut elements: Vec<T>) -> Self {
        let (address, len) = (elements.as_mut_ptr().expose_provenance(), elements.len());
        let storage = Storage::new(Box::new(elements));
        Self::of_elements::<T>(Device::Cpu, address as u64, len, storage)
    }

    /// A host tensor of one axis that owns `buffer`, once its queued copies have finished.
    pub fn from_pinned<T: Element>(mut buffer: PinnedBuffer<T>) -> Result<Self> {
        let (address, len) = (buffer.address(), buffer.write()?.len());
        let storage = Storage::pinned(buffer);
        Ok(Self::of_elements::<T>(Device::Cpu, address, len, storage))
    }

    /// A GPU tensor of one axis that owns `buffer`. It does not wait: `stream` is ordered after the
    /// buffer's pending work, and moves of the tensor after `stream`.
    ///
    /// Its device is the GPU's ordinal, also for a mover that numbers contexts of its own. A stream
    /// of another driver is refused.
    pub fn from_device_buffer<T: Element>(
        mut buffer: DeviceBuffer<T>,
        stream: &StreamRef,
    ) -> Result<Self> {
        ensure_not_capturing(stream)?;
        // SAFETY: nothing is queued; declaring the write only orders the stream.
        unsafe { stream.work().writes(&mut buffer).enqueue_with(|_| ()) }?;
        let (address, len, context) = (buffer.address(), buffer.len(), buffer.context().clone());
        let device = Device::Cuda(context.device().ordinal());
        let fence = Fence::record(&[stream], []);
        // The buffer's own record goes on, since graphs may link to it.
        let (tracked, gpu) = (TrackedMemory::of_buffer(buffer), context.device());
        let storage = Storage::of_buffer(tracked, gpu, Some((context, len * size_of::<T>())));
        storage.note(&fence, Use::Write, &[]);
        fence.ensure_recorded()?;
        Ok(Self::of_elements::<T>(device, address, len, storage))
    }

    /// A dense tensor like `self`, over new memory.
    pub(crate) fn like(
        &self,
        layout: Layout,
        device: Device,
        address: u64,
        storage: Storage,
    ) -> Self {
        let flags = self.flags & ffi::FLAG_IS_SUBBYTE_TYPE_PADDED;
        Self {
            flags,
            ..Self::dense(layout, self.dtype, device, address, storage)
        }
    }

    /// A row-major host tensor of `self`'s shape, over a borrowed slice of as many elements.
    ///
    /// # Safety
    ///
    /// The result, and every move of it, must end before the borrow does.
    pub(crate) unsafe fn over_slice<T: Element>(&self, elements: *const [T]) -> Result<Self> {
        self.ensure_dtype(T::DTYPE)?;
        if elements.len() != self.len() {
            return Err(Error::argument(format!(
                "a slice of {} elements does not match shape {:?}",
                elements.len(),
                self.shape()
            )));
        }
        let layout = Layout::new(self.shape(), None, self.layout.element_bits())?;
        let address = elements.cast::<T>().expose_provenance() as u64;
        Ok(self.like(layout, Device::Cpu, address, Storage::new(Box::new(()))))
    }

    /// The bytes of `range`, counted from the first element, with no owner and no pending moves.
    ///
    /// # Safety
    ///
    /// They must lie in this tensor, which must outlive the result and every move of it. The caller
    /// orders those moves against all other uses.
    pub(crate) unsafe fn untracked_bytes(&self, range: Range<usize>) -> Self {
        let (address, storage) = (
            self.address + range.start as u64,
            Storage::new(Box::new(())),
        );
        Self::of_elements::<u8>(self.device, address, range.len(), storage)
    }

    pub(crate) fn of_elements<T: Element>(
        device: Device,
        address: u64,
        len: usize,
        storage: Storage,
    ) -> Self {
        let layout = Layout::of_slice::<T>(len);
        Self::dense(layout, T::DTYPE, device, address, storage)
    }

    pub(crate) fn dense(
        layout: Layout,
        dtype: DType,
        device: Device,
        address: u64,
        mut storage: Storage,
    ) -> Self {
        storage.owned = layout.extent_at(address);
        Self::within(Arc::new(storage), layout, (device, address), (dtype, 0))
    }

    /// A tensor at `address`, whose elements `storage` must keep, with a dtype and DLPack's flags.
    pub(crate) fn within(
        storage: Arc<Storage>,
        layout: Layout,
        (device, address): (Device, u64),
        (dtype, flags): (DType, u64),
    ) -> Self {
        Self {
            storage,
            layout,
            address,
            device,
            device_type: device.to_dlpack().device_type,
            dtype,
            flags,
            registration: None,
        }
    }
}
