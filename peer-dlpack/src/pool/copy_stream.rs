//! A stream of ours, with the events and scratch memory that a pipeline needs on it.

use std::ops::Deref;
use std::sync::OnceLock;

use cuda_safe::internal::get_or_make;
use cuda_safe::{BorrowedStream, Context, DeviceBuffer, Event, RawStream, StreamRef};

use super::LARGEST_SLOT;
use crate::error::{Result, unless_full};
use crate::plan::HostCopyConfig;

/// Two chunks, so that a relay can receive one while it unpacks the other.
pub(crate) const SCRATCH_BYTES: usize = 2 * LARGEST_SLOT;

/// A stream that one move at a time leases, so no other records its events or uses its scratch.
pub(crate) struct CopyStream {
    stream: Box<dyn Deref<Target = StreamRef> + Send + Sync>,
    /// One for each cell of a ring.
    pub(crate) events: Vec<Event>,
    scratch: OnceLock<DeviceBuffer<u8>>,
}

impl CopyStream {
    /// A stream takes GPU memory. Where there is none, this is the legacy default stream.
    pub(super) fn new(context: &Context) -> Result<Self> {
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
        })
    }

    /// The address of [`SCRATCH_BYTES`] of plain memory, the kind that a pair's verdict covers.
    pub(crate) fn scratch(&self) -> Result<u64> {
        let allocate = || self.context().alloc_unpooled(SCRATCH_BYTES);
        Ok(get_or_make(&self.scratch, allocate)?.address())
    }
}

impl Deref for CopyStream {
    type Target = StreamRef;

    fn deref(&self) -> &StreamRef {
        &self.stream
    }
}
