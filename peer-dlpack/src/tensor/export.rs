//! Handing tensors to DLPack consumers, in the form that every framework accepts: explicit
//! strides, no offset and a real deleter.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use cuda_safe::internal::{returns, within_capture};
use cuda_safe::{Registration, StreamRef, log_at};

use super::{Storage, Tensor, ensure_arrived, pending_fences};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ffi::{self, DLManagedTensor, DLManagedTensorVersioned, DLTensor};

/// How a consumer is ordered after the moves pending on a tensor.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Handoff<'a> {
    /// The export blocks until they have finished.
    Wait,
    /// This stream, the consumer's, waits for them.
    Stream(&'a StreamRef),
    /// The consumer sees to it.
    Unordered,
}

/// The managed struct comes first, so that a pointer to it is a pointer to the whole.
#[repr(C)]
struct Export<M> {
    managed: M,
    /// The shape, then the strides.
    _dims: Vec<i64>,
    _storage: Arc<Storage>,
    _registration: Option<Arc<Registration>>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    if managed.is_null() {
        return;
    }
    // SAFETY: `export` leaked this box, and a consumer calls its deleter once.
    let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
    // The owner may be any of the user's types.
    if !returns(|| drop(export)) {
        log_at!(
            Error,
            "the owner of an exported tensor panicked when dropped"
        );
    }
}

/// Orders `consumer` after the work pending on `tensor`, and after the streams of its other `users`.
pub fn order_before<'a>(
    tensor: &Tensor,
    consumer: &StreamRef,
    users: impl IntoIterator<Item = &'a StreamRef>,
) -> Result<()> {
    ensure_arrived(tensor)?;
    if consumer.is_capturing()? {
        return order_in_capture(tensor, consumer);
    }
    for user in users {
        if user.stream_info() != consumer.stream_info() {
            consumer.join(user)?;
        }
    }
    let pending = pending_fences(tensor, true)?;
    Ok(pending
        .iter()
        .try_for_each(|it| it.order_before(consumer, false))?)
}

/// A graph cannot wait for work outside it, other libraries' included. So a tensor with work of ours
/// is declared to the graph, as for a captured move that writes it.
fn order_in_capture(tensor: &Tensor, consumer: &StreamRef) -> Result<()> {
    if !tensor.storage.is_tracked() && pending_fences(tensor, false)?.is_empty() {
        return Ok(());
    }
    let context = tensor.storage.context().unwrap_or(consumer.context());
    let tracked = (tensor.storage).tracked(context, tensor.device() == Device::Cpu)?;
    // SAFETY: nothing is queued.
    let declare = |it: &StreamRef| unsafe { tracked.declare(it.work(), true).enqueue_with(|_| ()) };
    let order = || within_capture((&[consumer], &[]), None, declare);
    Ok(consumer.device().cuda().beside_captures(order)?)
}

impl Tensor {
    /// Shares the tensor with a consumer, who must call the deleter once. The consumer's use of the
    /// memory must not race with later moves or slices of this tensor.
    ///
    /// GPU memory that this crate owns is freed only after all work that its context held when the
    /// last owner let go, since a consumer's kernels may outlive its call to the deleter.
    ///
    /// That wait runs on another thread, and invalidates a graph capture in the context. So call
    /// [`Mover::synchronize`](crate::Mover::synchronize) before a capture, and keep a tensor that
    /// was ever exported, or an export of it, until the capture has ended. Any other tensor may be
    /// dropped at any time.
    pub fn to_dlpack(&self, handoff: Handoff<'_>) -> Result<NonNull<DLManagedTensorVersioned>> {
        self.export(handoff, |dl_tensor| DLManagedTensorVersioned {
            version: ffi::VERSION,
            manager_ctx: ptr::null_mut(),
            deleter: Some(delete),
            flags: self.flags,
            dl_tensor,
        })
    }

    /// As [`to_dlpack`](Self::to_dlpack), in the legacy form. That has no flags, so a read-only or
    /// padded tensor is refused.
    pub fn to_dlpack_legacy(&self, handoff: Handoff<'_>) -> Result<NonNull<DLManagedTensor>> {
        if self.flags != 0 {
            return Err(Error::unsupported(
                "a legacy DLPack tensor cannot say that it is read-only or padded; ask for a versioned one",
            ));
        }
        self.export(handoff, |dl_tensor| DLManagedTensor {
            dl_tensor,
            manager_ctx: ptr::null_mut(),
            deleter: Some(delete),
        })
    }

    fn export<M>(
        &self,
        handoff: Handoff<'_>,
        manage: impl FnOnce(DLTensor) -> M,
    ) -> Result<NonNull<M>> {
        match handoff {
            Handoff::Wait => self.wait()?,
            Handoff::Stream(stream) => order_before(self, stream, [])?,
            Handoff::Unordered => {}
        }
        ensure_arrived(self)?;
        let rank = self.shape().len();
        let lengths = self.shape().iter().map(|&len| len as i64);
        let mut dims: Vec<i64> = lengths
            .chain(self.strides().iter().map(|&stride| stride as i64))
            .collect();
        let shape = dims.as_mut_ptr();
        let managed = manage(DLTensor {
            data: ptr::with_exposed_provenance_mut(self.address as usize),
            device: self.dl_device(),
            ndim: rank as i32,
            dtype: self.dtype.into(),
            shape,
            strides: shape.wrapping_add(rank),
            byte_offset: 0,
        });
        self.storage.note_export();
        let export = Box::new(Export {
            managed,
            _dims: dims,
            _storage: Arc::clone(&self.storage),
            _registration: self.registration.clone(),
        });
        Ok(NonNull::from(Box::leak(export)).cast())
    }
}
