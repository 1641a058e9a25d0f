//! Between tensors and cuda-safe's buffers: views of the one, and moves of the other.

use cuda_safe::internal::TrackedMemory;
use cuda_safe::{MemoryKind, Readable, View, ViewMut, Writable};

use super::Mover;
use crate::device::Device;
use crate::dtype::Element;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::plan::Layout;
use crate::tensor::{Storage, Tensor, ensure_arrived};

impl Mover {
    /// The elements of a row-major GPU tensor, for cuda-safe's copies, launches and graphs. `T` is
    /// its dtype, or `u8` for the bytes of any.
    ///
    /// Work on the view follows the tensor's pending moves, and later moves follow that work. The
    /// memory outlives it, and every graph that uses it.
    ///
    /// ```
    /// use peer_dlpack::{Device, Mover, Options, Tensor};
    ///
    /// # fn main() -> peer_dlpack::Result<()> {
    /// # let rig = cuda_sim::Rig::new();
    /// # let mover = Mover::builder().cuda(cuda_safe::Cuda::with_driver(rig.driver())?).build()?;
    /// let stream = mover.context(0)?.create_stream()?;
    /// let weights = mover.to(&Tensor::from_vec(vec![1.5_f32; 8]), Device::Cuda(0), &Options::new())?;
    /// let mut buffer = stream.alloc::<f32>(8)?;
    /// stream.copy(&mut buffer, &mover.view(&weights)?)?;
    /// drop(weights); // freed after that copy
    /// assert_eq!(stream.to_vec(&buffer)?, [1.5; 8]);
    /// # Ok(()) }
    /// ```
    pub fn view<'t, T: Element>(&self, tensor: &'t Tensor) -> Result<View<'t, T>> {
        let (tracked, len) = self.track::<T>(tensor)?;
        // SAFETY: `track` checked the memory. Its storage notes every move, and gives the record
        // its owner. A write needs `&mut Tensor`.
        Ok(unsafe { tracked.view(tensor.address(), len) })
    }

    /// As [`view`](Self::view), for writing.
    pub fn view_mut<'t, T: Element>(&self, tensor: &'t mut Tensor) -> Result<ViewMut<'t, T>> {
        tensor.ensure_writable()?;
        let (tracked, len) = self.track::<T>(tensor)?;
        // SAFETY: as in `view`, and the tensor is borrowed exclusively.
        Ok(unsafe { tracked.view_mut(tensor.address(), len) })
    }

    /// Copies a tensor into a buffer or a view with as many elements, in row-major order, by the
    /// route that [`copy`](Self::copy) would take. `T` is its dtype, or `u8` for the bytes of any.
    ///
    /// The move follows the buffer's pending work, and the buffer remembers the move.
    pub fn copy_to_buffer<T: Element>(
        &self,
        dst: &mut impl Writable<T>,
        src: &Tensor,
        options: &Options<'_>,
    ) -> Result<()> {
        // SAFETY: the tensor ends with this call, for which the buffer is borrowed exclusively.
        let mut dst = unsafe { self.over_buffer(dst.view(), Some(src)) }?;
        self.copy(&mut dst, src, options)
    }

    /// The reverse of [`copy_to_buffer`](Self::copy_to_buffer).
    pub fn copy_from_buffer<T: Element>(
        &self,
        dst: &mut Tensor,
        src: &impl Readable<T>,
        options: &Options<'_>,
    ) -> Result<()> {
        // SAFETY: the tensor ends with this call, and is only read.
        let src = unsafe { self.over_buffer(src.view(), Some(dst)) }?;
        self.copy(dst, &src, options)
    }

    /// Copies between two buffers or views of equal length. Between GPUs, unlike
    /// [`StreamRef::copy`](cuda_safe::StreamRef::copy), it trusts no link that it has not proved.
    pub fn copy_buffer<T: Element>(
        &self,
        dst: &mut impl Writable<T>,
        src: &impl Readable<T>,
        options: &Options<'_>,
    ) -> Result<()> {
        // SAFETY: the tensor ends with this call, and is only read.
        let src = unsafe { self.over_buffer(src.view(), None) }?;
        self.copy_to_buffer(dst, &src, options)
    }

    /// The record of a tensor that can be viewed as elements of `T`, and their number.
    fn track<'t, T: Element>(&self, tensor: &'t Tensor) -> Result<(&'t TrackedMemory, usize)> {
        let len = len_as::<T>(tensor)?;
        let is_aligned = tensor.address().is_multiple_of(align_of::<T>() as u64);
        let is_viewable = tensor.layout.is_row_major() && is_aligned;
        let (Device::Cuda(gpu), true) = (tensor.device(), is_viewable) else {
            return Err(Error::argument(format!(
                "{tensor:?} is not an aligned, row-major GPU tensor; use `copy_to_buffer`"
            )));
        };
        let context = self.context(gpu)?;
        if tensor.storage.context() != Some(context) {
            self.ensure_real(tensor)?;
        }
        ensure_arrived(tensor)?;
        let tracked = tensor.storage.tracked(context, false)?;
        if !tracked.is_of(context) {
            return Err(Error::argument(format!(
                "{tensor:?} shares its owner with a tensor that was used in another context; import \
                 it with an owner of its own"
            )));
        }
        Ok((tracked, len))
    }

    /// A row-major tensor over `view`, with the shape and dtype of `like` or else with one axis.
    ///
    /// # Safety
    ///
    /// It must end within the borrow of `view`, and be written only if that is exclusive.
    unsafe fn over_buffer<T: Element>(
        &self,
        view: View<'_, T>,
        like: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (devices, context, address) = (self.devices()?, view.context(), view.address());
        let gpu = devices.index_of_context(context).ok_or_else(|| {
            Error::argument(format!(
                "{view:?} is on none of this mover's GPUs; allocate it from `Mover::context`"
            ))
        })?;
        let device = match devices.cuda.pointer_info(address)?.map(|it| it.kind) {
            Some(MemoryKind::Pinned) => Device::Cpu,
            _ => Device::Cuda(gpu),
        };
        // SAFETY: the caller's promise. Only a probe keeps a storage past its move, and only to drop it.
        let tracked = unsafe { TrackedMemory::of_view(view.as_bytes()) };
        let storage = Storage::of_buffer(tracked, context.device(), None);
        let Some(like) = like else {
            return Ok(Tensor::of_elements::<T>(
                device,
                address,
                view.len(),
                storage,
            ));
        };
        if len_as::<T>(like)? != view.len() {
            return Err(Error::argument(format!(
                "{view:?} and {like:?} differ in size; slice the buffer to {} elements",
                len_as::<T>(like)?
            )));
        }
        let layout = Layout::new(like.shape(), None, like.layout.element_bits())?;
        Ok(like.like(layout, device, address, storage))
    }
}

/// The length of a tensor in elements of its own dtype, or in bytes.
fn len_as<T: Element>(tensor: &Tensor) -> Result<usize> {
    match T::DTYPE == u8::DTYPE {
        true => Ok(tensor.byte_len()),
        false => tensor.ensure_dtype(T::DTYPE).map(|()| tensor.len()),
    }
}
