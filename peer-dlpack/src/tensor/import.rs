//! Taking in DLPack tensors. This checks the description; a move checks the memory.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Storage, Tensor};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ffi::{self, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use crate::plan::{Dims, Layout, MAX_RANK};

/// A managed tensor and its deleter, which is called when this is dropped.
struct Producer<M>(NonNull<M>, Option<unsafe extern "C" fn(*mut M)>);

// SAFETY: DLPack lets any thread call the deleter, and importers promise the same.
unsafe impl<M> Send for Producer<M> {}

impl<M> Drop for Producer<M> {
    fn drop(&mut self) {
        if let Some(deleter) = self.1 {
            // SAFETY: we own the tensor, and this is its only release.
            unsafe { deleter(self.0.as_ptr()) };
        }
    }
}

fn non_null<M>(managed: *mut M) -> Result<NonNull<M>> {
    NonNull::new(managed).ok_or_else(|| Error::tensor("the managed tensor is null"))
}

impl Tensor {
    /// Takes a DLPack tensor over, without a driver call.
    ///
    /// Its deleter runs exactly once, also on an error: after the last use, on the thread that drops
    /// the tensor or, if a move is still pending then, on another as soon as that ends. There it
    /// should not block, as other deleters wait for it.
    ///
    /// # Safety
    ///
    /// `managed` must be null, or a tensor that the caller owns and gives up, with a deleter that
    /// any thread may call. The rest is as for [`from_raw_parts`](Self::from_raw_parts).
    pub unsafe fn from_dlpack(managed: *mut DLManagedTensorVersioned) -> Result<Self> {
        let owned = non_null(managed)?;
        // SAFETY: every version starts with these fields.
        let (version, deleter) = unsafe { ((*managed).version, (*managed).deleter) };
        let producer = Producer(owned, deleter);
        if version.major != ffi::VERSION.major {
            return Err(Error::unsupported(format!(
                "DLPack version {}.{} is unknown; ask the producer for major version {}",
                version.major,
                version.minor,
                ffi::VERSION.major
            )));
        }
        // SAFETY: the caller's promise, and the version gives the layout.
        unsafe { Self::from_raw_parts(&{ (*managed).dl_tensor }, (*managed).flags, producer) }
    }

    /// Takes a legacy DLPack tensor over, as [`from_dlpack`](Self::from_dlpack) does.
    ///
    /// # Safety
    ///
    /// As for [`from_dlpack`](Self::from_dlpack).
    pub unsafe fn from_dlpack_legacy(managed: *mut DLManagedTensor) -> Result<Self> {
        let owned = non_null(managed)?;
        // SAFETY: the caller's promise.
        unsafe {
            let producer = Producer(owned, (*managed).deleter);
            Self::from_raw_parts(&{ (*managed).dl_tensor }, 0, producer)
        }
    }

    /// A tensor over memory that `owner` keeps alive, with DLPack's `flags`. The shape and strides
    /// are copied, and `owner` is dropped as a deleter would be called.
    ///
    /// # Safety
    ///
    /// The shape and strides must be null or point to `ndim` values. The elements must stay valid
    /// until `owner` is dropped, and be writable unless flagged read-only. Other users of the memory
    /// must be ordered against this tensor's moves and slices, as by [`Options::on`](crate::Options::on).
    pub unsafe fn from_raw_parts(
        tensor: &DLTensor,
        flags: u64,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let own = |owned| {
            let mut storage = Storage::new(Box::new(owner));
            storage.owned = owned;
            Arc::new(storage)
        };
        // SAFETY: the caller's promise.
        unsafe { Self::described(tensor, flags, own) }
    }

    /// A tensor over other memory that this tensor's owner keeps alive too.
    ///
    /// It allocates nothing, which counts in a batch of thousands. The two share one record of
    /// pending moves, so a move of either waits for those of both.
    ///
    /// # Safety
    ///
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    pub unsafe fn with_same_owner(&self, tensor: &DLTensor, flags: u64) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::described(tensor, flags, |_| Arc::clone(&self.storage)) }
    }

    /// `storage` is given the tensor's addresses, if it fills them.
    ///
    /// # Safety
    ///
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    unsafe fn described(
        tensor: &DLTensor,
        flags: u64,
        storage: impl FnOnce(Option<Range<u64>>) -> Arc<Storage>,
    ) -> Result<Self> {
        let device = Device::from_dlpack(tensor.device)?;
        let dtype = DType::from(tensor.dtype);
        let is_padded =
            flags & ffi::FLAG_IS_SUBBYTE_TYPE_PADDED != 0 && !dtype.bits().is_multiple_of(8);
        // SAFETY: the caller's promise.
        let layout = unsafe { read_layout(tensor, dtype.stored_bits(is_padded)) }?;
        if tensor.data.is_null() && layout.len() > 0 {
            return Err(Error::tensor(format!(
                "data is null, but shape {:?} has elements",
                layout.shape()
            )));
        }
        let address = (tensor.data.expose_provenance() as u64).checked_add(tensor.byte_offset);
        let Some((address, extent)) =
            address.and_then(|address| Some((address, layout.extent_at(address)?)))
        else {
            return Err(Error::tensor(format!(
                "data {:p} with byte_offset {} and strides {:?} overflows the address space",
                tensor.data,
                tensor.byte_offset,
                layout.strides()
            )));
        };
        let padding = u64::from(is_padded) * ffi::FLAG_IS_SUBBYTE_TYPE_PADDED;
        Ok(Self {
            storage: storage(layout.is_dense().then_some(extent)),
            layout,
            address,
            device,
            device_type: tensor.device.device_type,
            dtype,
            flags: flags & (ffi::FLAG_READ_ONLY | padding),
            registration: None,
        })
    }
}

/// # Safety
///
/// The shape and strides must be null or point to `ndim` values.
unsafe fn read_layout(tensor: &DLTensor, element_bits: usize) -> Result<Layout> {
    let rank = usize::try_from(tensor.ndim)
        .ok()
        .filter(|&rank| rank <= MAX_RANK);
    let rank = rank.ok_or_else(|| {
        Error::tensor(format!("ndim is {}, outside 0 to {MAX_RANK}", tensor.ndim))
    })?;
    if tensor.shape.is_null() && rank > 0 {
        return Err(Error::tensor(format!("shape is null, but ndim is {rank}")));
    }
    // SAFETY: the caller's promise; neither is read when null.
    let read = |values: *mut i64, axis| unsafe { values.add(axis).read_unaligned() };
    let (mut shape, mut strides) = (Dims::with_capacity(rank), Dims::with_capacity(rank));
    for axis in 0..rank {
        let len = read(tensor.shape, axis);
        let negative = |_| Error::tensor(format!("shape has the negative length {len}"));
        shape.push(usize::try_from(len).map_err(negative)?);
        if !tensor.strides.is_null() {
            strides.push(read(tensor.strides, axis) as isize);
        }
    }
    match tensor.strides.is_null() {
        true => Layout::new(&shape, None, element_bits),
        false => Layout::of_dims(shape, strides, element_bits),
    }
}
