//! Owned and borrowed stream handles.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, ptr};

use cuda_sys_lazy::sys::CUcontext;

use crate::context::Context;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::raw::{RawStream, StreamInfo};
use crate::track::TrackedStream;

/// What can be done on a stream. [`Stream`] and [`BorrowedStream`] both dereference to this.
pub struct StreamRef {
    pub(crate) tracked: Arc<TrackedStream>,
    context: Context,
}

/// A stream of our own. It does not wait for the default stream, and dropping it does not wait.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// let main = context.create_stream()?;
/// let side = main.fork()?;
/// side.host_function(|| println!("on the side"))?;
/// main.join(&side)?;
/// main.synchronize()?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Stream(pub(crate) StreamRef);

/// A stream that someone else owns, usable for `'a`.
///
/// Another library's stream can vanish, so each tracked operation on it also records an event.
#[derive(Debug)]
pub struct BorrowedStream<'a>(StreamRef, PhantomData<&'a Stream>);

impl Context {
    /// A new stream (`cuStreamCreate`).
    #[doc(alias = "cuStreamCreate")]
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with_priority(0)
    }

    /// A new stream whose priority is clamped to [`Context::stream_priorities`]. Lower is more
    /// urgent.
    #[doc(alias = "cuStreamCreateWithPriority")]
    pub fn create_stream_with_priority(&self, priority: i32) -> Result<Stream> {
        let tracked = TrackedStream::create(self.raw(), priority)?;
        Ok(Stream(StreamRef::new(self, tracked)))
    }

    /// This context's legacy default stream. It keeps the context alive, so a struct can hold it.
    pub fn default_stream(&self) -> BorrowedStream<'static> {
        BorrowedStream::new(self, Arc::clone(self.legacy_stream()))
    }
}

impl<'a> BorrowedStream<'a> {
    /// Borrows another library's stream. It is an error if `raw` belongs to another context.
    ///
    /// # Safety
    ///
    /// `raw` must stay a valid stream for `'a`, and no other thread may start to capture it during
    /// a call on the result. [`RawStream::PER_THREAD`] must only be used on this thread.
    pub unsafe fn from_raw(context: &Context, raw: RawStream) -> Result<Self> {
        // SAFETY: the caller's promise.
        if !raw.is_default() && unsafe { owner_of(context, raw) }? != context.as_raw() {
            return Err(not_of("this context on", context, raw));
        }
        Ok(Self::new(
            context,
            TrackedStream::new(context.raw(), raw, false),
        ))
    }

    /// Borrows another library's stream in whichever context of `context`'s GPU it belongs to, such
    /// as a green one. As for the driver, a default stream is that of the thread's current context;
    /// if that is not on this GPU, it is `context`'s.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw). The stream's context must also outlive the result, and
    /// whatever is made from it, events and completions included.
    pub unsafe fn from_raw_in_any_context(context: &Context, raw: RawStream) -> Result<Self> {
        // SAFETY: the caller's promise.
        let owner = unsafe { owner_of(context, raw) }?;
        let sibling = if owner.is_null() || owner == context.as_raw() {
            None
        } else {
            match context.raw().sibling(owner)? {
                None if !raw.is_default() => return Err(not_of("any context on", context, raw)),
                sibling => sibling.map(Context::new),
            }
        };
        let context = sibling.as_ref().unwrap_or(context);
        Ok(Self::new(
            context,
            TrackedStream::new(context.raw(), raw, false),
        ))
    }

    pub(crate) fn new(context: &Context, tracked: Arc<TrackedStream>) -> Self {
        Self(StreamRef::new(context, tracked), PhantomData)
    }
}

/// The stream's context. For a default stream that is the current one, which may be null.
///
/// # Safety
///
/// `raw` must be a valid stream.
unsafe fn owner_of(context: &Context, raw: RawStream) -> Result<CUcontext> {
    let mut owner = ptr::null_mut();
    // SAFETY: the caller's promise, and `owner` is a valid output.
    context.raw().call_on_handle(|driver| unsafe {
        if raw.is_default() {
            driver.cuCtxGetCurrent(&mut owner)
        } else {
            driver.cuStreamGetCtx(raw.get(), &mut owner)
        }
    })?;
    Ok(owner)
}

#[cold]
fn not_of(place: &str, context: &Context, raw: RawStream) -> Error {
    Error::new(
        ErrorKind::WrongDevice,
        format!(
            "stream {:p} does not belong to {place} {}; pass a stream made there",
            raw.get(),
            context.device()
        ),
    )
}

impl StreamRef {
    pub(crate) fn new(context: &Context, tracked: Arc<TrackedStream>) -> Self {
        let context = context.clone();
        Self { tracked, context }
    }

    /// The stream's context.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The stream's GPU.
    #[inline]
    pub fn device(&self) -> Device {
        self.context.device()
    }

    /// The handle for other libraries, valid while this stream lives. They must not destroy it,
    /// nor begin a capture on it while this crate uses it or memory that was used on it.
    #[inline]
    pub fn as_raw(&self) -> RawStream {
        self.tracked.raw
    }

    /// Not part of the interface: see `internal`.
    #[doc(hidden)]
    pub fn stream_info(&self) -> StreamInfo {
        self.tracked.info
    }

    /// Another handle to this stream, which cannot outlive it.
    pub fn as_borrowed(&self) -> BorrowedStream<'_> {
        BorrowedStream::new(&self.context, Arc::clone(&self.tracked))
    }

    /// The stream's priority (`cuStreamGetPriority`).
    #[doc(alias = "cuStreamGetPriority")]
    pub fn priority(&self) -> Result<i32> {
        if let Some(capture) = &self.tracked.capture {
            return Ok(capture.priority);
        }
        let mut priority = 0;
        self.tracked
            // SAFETY: the stream is alive, and `priority` is a valid output.
            .call(|driver, stream| unsafe { driver.cuStreamGetPriority(stream, &mut priority) })?;
        Ok(priority)
    }
}

impl Deref for Stream {
    type Target = StreamRef;

    #[inline]
    fn deref(&self) -> &StreamRef {
        &self.0
    }
}

impl Deref for BorrowedStream<'_> {
    type Target = StreamRef;

    #[inline]
    fn deref(&self) -> &StreamRef {
        &self.0
    }
}

impl fmt::Debug for StreamRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {:p} on {}", self.as_raw().get(), self.device())
    }
}
