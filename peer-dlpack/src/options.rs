//! How one call is routed, ordered and waited for.

use std::fmt;

use cuda_safe::StreamRef;
use cuda_safe::internal::{Fence, Interrupt};
use smallvec::SmallVec;

use crate::error::Result;
use crate::route::RouteChoice;

/// How one move is routed and ordered. By default the call returns once the source has been read
/// and the destination written.
#[derive(Clone, Default)]
pub struct Options<'a> {
    pub(crate) route: Option<RouteChoice>,
    pub(crate) streams: SmallVec<[&'a StreamRef; 2]>,
    /// The move starts after these too, but they do not wait for it.
    pub(crate) producers: SmallVec<[&'a StreamRef; 2]>,
    pub(crate) interrupt: Interrupt<'a>,
    /// The only stream, once the call has joined its capture.
    pub(crate) capture: Option<&'a StreamRef>,
    always_blocks: bool,
}

impl<'a> Options<'a> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the route between GPUs, in place of the mover's own choice.
    #[must_use]
    pub fn route(mut self, route: RouteChoice) -> Self {
        self.route = Some(route);
        self
    }

    /// Orders the move on `stream`: it starts after the work queued there, and later work waits for
    /// it. Give any number of streams, of any device.
    ///
    /// The call then no longer waits for GPU or pinned memory. Pageable memory is still read or
    /// written before it returns.
    ///
    /// If the streams are being captured, all into one graph, a move between GPUs or pinned memory
    /// is added to that graph, which then keeps its tensors. Any other move is refused, and the
    /// capture stays valid.
    #[must_use]
    pub fn on(mut self, stream: &'a StreamRef) -> Self {
        self.streams.push(stream);
        self
    }

    /// Waits for the move even though it is ordered on streams.
    #[must_use]
    pub fn blocking(mut self) -> Self {
        self.always_blocks = true;
        self
    }

    /// Asks `should_stop` about every 50 ms of a long call, on the calling thread. It may move
    /// other tensors.
    ///
    /// If it says yes or panics, the call ends with [`Interrupted`](crate::ErrorKind::Interrupted).
    /// The destination may be partly written, and both tensors' memory lives until queued work ends.
    #[must_use]
    pub fn interrupt(mut self, should_stop: &'a dyn Fn() -> bool) -> Self {
        self.interrupt = Some(should_stop);
        self
    }

    pub(crate) fn blocks(&self) -> bool {
        self.always_blocks || self.streams.is_empty()
    }

    /// Whether any of its streams is being captured.
    #[inline]
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        (self.streams.iter()).try_fold(false, |any, stream| Ok(any || stream.is_capturing()?))
    }

    /// Blocks until the work now on its streams and producers is done.
    pub(crate) fn wait_for_streams(&self) -> Result<()> {
        for stream in self.streams.iter().chain(&self.producers) {
            if !(stream.device().cuda()).beside_captures(|| stream.is_done())? {
                Fence::record(&[stream], []).wait(self.interrupt)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Options<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("route", &self.route)
            .field("streams", &self.streams)
            .field("blocks", &self.blocks())
            .finish_non_exhaustive()
    }
}
