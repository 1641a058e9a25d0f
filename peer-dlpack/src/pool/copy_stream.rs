//! A stream of ours, with the events and scratch memory that a pipeline needs on it.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use cuda_safe::internal::get_or_make;
use cuda_safe::{BorrowedStream, Context, Event, RawStream, StreamRef};

use super::LARGEST_SLOT;
use super::results::{ResultCache, ResultMemory};
use crate::error::{Result, unless_full};
use crate::plan::HostCopyConfig;

/// Two chunks, so that a relay can receive one while it unpacks the other.
pub(crate) const SCRATCH_BYTES: usize = 2 * LARGEST_SLOT;

/// A stream that one move at a time leases, so no other records its events or uses its scratch.
pub(crate) struct CopyStream {
    stream: Box<dyn Deref<Target = StreamRef> + Send + Sync>,
    /// One for each cell of a ring.
    pub(crate) events: Vec<Event>,
    scratch: OnceLock<ResultMemory>,
    /// Scratch comes from here, which frees it with no wait for the GPU.
    memory: Arc<ResultCache>,
}

impl CopyStream {
    /// A stream takes GPU memory. Where there is none, this is the legacy default stream.
    pub(super) fn new(context: &Context, memory: &Arc<ResultCache>) -> Result<Self> {
        let stream: Box<dyn Deref<Target = StreamRef> + Send + Sync> =
            match unless_full(context.create_stream())? {
                Some(stream) => Box::new(stream),
                // SAFETY: that stream lives as long as its context, and cannot be captured.
                None => Box::new(unsafe { BorrowedStream::from_raw(context, RawStream::LEGACY) }?),
            };
        let events = (0..HostCopyConfig::DEEPEST).map(|_| stream.create_event());
        Ok(Self {
            events: events.collect::<Result<_, _>>()?,
            stream,
            scratch: OnceLock::new(),
            memory: Arc::clone(memory),
        })
    }

    /// The address of [`SCRATCH_BYTES`] of plain memory, the kind that a pair's verdict covers.
    pub(crate) fn scratch(&self) -> Result<u64> {
        let scratch = get_or_make(&self.scratch, || self.memory.allocate(SCRATCH_BYTES))?;
        Ok(scratch.extent().0)
    }
}

impl Deref for CopyStream {
    type Target = StreamRef;

    fn deref(&self) -> &StreamRef {
        &self.stream
    }
}
