//! Sharing streams and memory with cudarc, with no copy.

mod lendable;
mod loan;

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_sys_lazy::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
    DriverError, SyncOnDrop,
};
use smallvec::SmallVec;

pub use self::lendable::Lendable;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result, log_failure, retry};
use crate::memory::{Allocation, Readable, View, ViewMut, Writable};
use crate::raw::RawStream;
use crate::stream::{BorrowedStream, Stream, StreamRef};
use crate::track::WorkKind;

/// One stream that both this crate and cudarc queue work on, and that lends memory either way.
///
/// A loan lasts for a closure, so no `mem::forget` or `mem::swap` can extend it. Nothing is copied
/// and the host does not wait. Inside the closure the memory may be used on any stream of the
/// borrowing library, and the lender's next use comes after all of that. cudarc's streams must be of
/// this stream's `CudaContext`, and be given their work by one thread at a time.
///
/// A graph capture that begins during a call, and is still open at its end, is invalidated, and the
/// call fails. Do not capture lent memory within a closure: the graph would outlive the loan.
///
/// ```
/// # use std::sync::Arc;
/// # use cuda_safe::{Context, CudarcStream, DeviceBuffer};
/// # use cudarc::driver::CudaStream;
/// fn clear(
///     context: &Context,
///     theirs: Arc<CudaStream>,
///     ours: &mut DeviceBuffer<f32>,
/// ) -> Result<(), Box<dyn std::error::Error>> {
///     let stream = CudarcStream::new(context, theirs)?;
///     stream.lend_mut(ours, |mut view| stream.as_cudarc().memset_zeros(&mut view))??;
///     Ok(())
/// }
/// ```
pub struct CudarcStream {
    theirs: ManuallyDrop<Arc<CudaStream>>,
    ours: BorrowedStream<'static>,
}

impl CudarcStream {
    /// Shares cudarc's stream, which must belong to `context`: as a rule, the primary context of
    /// its device. cudarc's per-thread stream differs from thread to thread, so share it on each:
    /// the result fails on any other.
    pub fn new(context: &Context, stream: Arc<CudaStream>) -> Result<Self> {
        ensure_same(context, "the cudarc stream", stream.context())?;
        let raw = RawStream::new(stream.cu_stream().cast());
        // SAFETY: `theirs` keeps the stream alive, and `ours` is only lent out by reference. A
        // per-thread stream checks its thread.
        let ours = unsafe { BorrowedStream::from_raw(context, raw) }?;
        Ok(Self {
            theirs: ManuallyDrop::new(stream),
            ours,
        })
    }

    /// Shares a stream of ours with cudarc, whose `context` must be the stream's.
    ///
    /// # Safety
    ///
    /// Clones of [`as_cudarc`](Self::as_cudarc), such as those in its slices and cuBLAS handles,
    /// must go before the result does, and must not be captured into a graph. cudarc does not count
    /// this stream as one of its own, so you must order a slice that is also used on another.
    pub unsafe fn from_stream(stream: Stream, context: &Arc<CudaContext>) -> Result<Self> {
        ensure_same(stream.context(), "the cudarc context", context)?;
        // SAFETY: the handle is of this context, and the caller ends the clones in time.
        let theirs = unsafe { context.wrap_borrowed_stream(stream.as_raw().get().cast()) };
        Ok(Self {
            theirs: ManuallyDrop::new(theirs),
            // The tracked stream owns the handle, so it outlives `stream`.
            ours: BorrowedStream::new(stream.context(), Arc::clone(&stream.tracked)),
        })
    }

    /// The stream as cudarc knows it.
    pub fn as_cudarc(&self) -> &Arc<CudaStream> {
        &self.theirs
    }

    /// Lends our memory to cudarc for reading.
    ///
    /// # Panics
    ///
    /// cudarc panics if it cannot create the two events of a slice.
    pub fn lend<T: Pod, R>(
        &self,
        memory: &impl Readable<T>,
        read: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        self.lend_all(memory.view(), read)
    }

    /// Lends our memory to cudarc for writing.
    ///
    /// # Panics
    ///
    /// As [`lend`](Self::lend) does.
    pub fn lend_mut<T: Pod, R>(
        &self,
        memory: &mut impl Writable<T>,
        write: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        self.lend_all(memory.view_mut(), write)
    }

    /// Lends cudarc a tuple of views at once: each [`View`] for reading, each [`ViewMut`] for writing.
    ///
    /// ```
    /// # use cuda_safe::{CudarcStream, DeviceBuffer, Readable, Writable};
    /// # fn copy(stream: &CudarcStream, a: &DeviceBuffer<f32>, b: &mut DeviceBuffer<f32>)
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// stream.lend_all((a.view(), b.view_mut()), |(a, mut b)| {
    ///     stream.as_cudarc().memcpy_dtod(&a, &mut b)
    /// })??;
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// As [`lend`](Self::lend) does.
    pub fn lend_all<L: Lendable, R>(
        &self,
        views: L,
        function: impl FnOnce(L::Lent<'_>) -> R,
    ) -> Result<R> {
        let mut operands = SmallVec::new();
        views.declare(self, &mut operands)?;
        self.submit_tracked(&operands, WorkKind::Unknown, || {
            let _entered = self.context().raw().push()?;
            self.check()?;
            // SAFETY: `submit_tracked` keeps the memory alive and ordered until the loans have ended.
            let mut loans = unsafe { views.lend(self) }?;
            Ok(function(L::lent(&mut loans)))
        })
    }

    /// Shows cudarc's memory as a view of ours, for reading.
    pub fn with_view<T: Pod, R>(
        &self,
        memory: CudaView<'_, T>,
        read: impl FnOnce(View<'_, T>) -> R,
    ) -> Result<R> {
        ensure_same(self.context(), "the slice", memory.stream().context())?;
        // SAFETY: the address and length are those of `memory`, which stays borrowed.
        unsafe { self.borrow_as(memory.len(), || memory.device_ptr(&self.theirs), read) }
    }

    /// Shows cudarc's memory as a view of ours, for writing.
    pub fn with_view_mut<T: Pod, R>(
        &self,
        mut memory: CudaViewMut<'_, T>,
        write: impl FnOnce(ViewMut<'_, T>) -> R,
    ) -> Result<R> {
        ensure_same(self.context(), "the slice", memory.stream().context())?;
        let (len, memory) = (memory.len(), &mut memory);
        let acquire = move || { memory }.device_ptr_mut(&self.theirs);
        // SAFETY: the address and length are those of `memory`, which stays borrowed exclusively.
        unsafe { self.borrow_as(len, acquire, |view| write(ViewMut::exclusive(view))) }
    }

    /// # Safety
    ///
    /// `acquire` must give `len` elements that `function` may use until cudarc's guard drops.
    unsafe fn borrow_as<'a, T: Pod, R>(
        &self,
        len: usize,
        acquire: impl FnOnce() -> (u64, SyncOnDrop<'a>),
        function: impl FnOnce(View<'_, T>) -> R,
    ) -> Result<R> {
        self.ensure_trackable()?;
        let _entered = self.context().raw().push()?;
        let (address, _record_use) = acquire();
        self.check()?;
        let borrowed = Borrowed {
            // SAFETY: `Borrowed` brings every use back to this stream before the guard drops.
            allocation: unsafe { Allocation::lent(self, address, len * size_of::<T>()) }?,
            stream: self,
        };
        Ok(function(View::whole(&borrowed.allocation, len)))
    }

    /// cudarc keeps the failures of its waits and records for the next call to find.
    fn check(&self) -> Result<()> {
        let kept = self.theirs.context().check_err();
        kept.map_err(|error| self.error(error))
    }

    fn error(&self, DriverError(status): DriverError) -> Error {
        Error::from_status(
            "a call by cudarc",
            CUresult(status as _),
            self.device().ordinal(),
        )
    }
}

/// cudarc's memory as an allocation of ours.
struct Borrowed<'a> {
    allocation: Allocation,
    stream: &'a CudarcStream,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let usage = &self.allocation.usage;
        let returned = (usage.order_all(&self.stream.tracked))
            .or_else(|_| retry(|| usage.points(false).iter().try_for_each(|it| it.wait())));
        log_failure("giving memory back to cudarc", returned);
    }
}

fn ensure_same(ours: &Context, what: &str, theirs: &CudaContext) -> Result<()> {
    if ours.as_raw() == theirs.cu_ctx().cast() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::WrongDevice,
        format!(
            "{what} belongs to a context on GPU {}, which is not this one on {}; use the same \
             device's primary context in both libraries",
            theirs.ordinal(),
            ours.device()
        ),
    ))
}

impl Drop for CudarcStream {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let theirs = unsafe { ManuallyDrop::take(&mut self.theirs) };
        let (context, device) = (Arc::clone(self.context().raw()), self.device());
        // cudarc's destructors leave their context current.
        let release = move || {
            let _entered = context.push();
            drop(theirs);
        };
        device
            .cuda()
            .release_queue()
            .dispose(device.ordinal(), release);
    }
}

impl Deref for CudarcStream {
    type Target = StreamRef;

    fn deref(&self) -> &StreamRef {
        &self.ours
    }
}

impl fmt::Debug for CudarcStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CudarcStream").field(&*self.ours).finish()
    }
}
