//! What a mover keeps for one GPU.

use std::sync::{Arc, OnceLock};

use cuda_safe::internal::{StreamInfo, get_or_make};
use cuda_safe::{Completion, Context, PinnedBuffer, StreamRef};

use super::free_list::FreeList;
use super::results::ResultCache;
use super::{CopyStream, Lease};
use crate::error::{Error, Result, unless_full};
use crate::kernels::LazyKernels;

/// More streams than this go once they are idle.
pub(crate) const MOST_IDLE_STREAMS: usize = 16;

/// Pinned memory from which a kernel reads its indices.
pub(crate) type Table = PinnedBuffer<[u64; 2]>;

/// A context and its resources. Each is made when first needed.
pub(crate) struct Gpu {
    streams: FreeList<CopyStream>,
    tables: FreeList<Table>,
    pub(crate) kernels: LazyKernels,
    pub(crate) results: Arc<ResultCache>,
    fault_check: OnceLock<Completion>,
    pub(crate) context: Context,
}

impl Gpu {
    pub(crate) fn new(context: Context) -> Self {
        Self {
            streams: FreeList::new(),
            tables: FreeList::new(),
            kernels: LazyKernels::new(&context),
            results: ResultCache::new(&context),
            fault_check: OnceLock::new(),
            context,
        }
    }

    /// A stream with no work that could hold up a move on the stream `caller`. It makes a new one
    /// rather than wait.
    pub(crate) fn lease_stream(&self, caller: Option<StreamInfo>) -> Result<Lease<'_, CopyStream>> {
        self.trim_streams(MOST_IDLE_STREAMS);
        let mut lease = self.streams.lease();
        if !lease.take_ready(caller, |_| true) {
            lease.push(CopyStream::new(&self.context, &self.results)?);
            lease.is_reusable = !lease.get().as_raw().is_default();
        }
        Ok(lease)
    }

    /// A fork of a captured stream, for one move of `bytes`.
    pub(crate) fn fork_stream(
        &self,
        from: &StreamRef,
        bytes: usize,
    ) -> Result<Lease<'_, CopyStream>> {
        let (fork, mut lease) = (from.fork_to(&self.context)?, self.streams.lease());
        lease.is_reusable = false;
        lease.push(CopyStream::on(Box::new(fork), &self.results, bytes)?);
        Ok(lease)
    }

    /// An idle table of at least `len` entries, or none if no memory can be pinned. It makes a new
    /// one rather than wait.
    pub(crate) fn lease_table(&self, len: usize) -> Result<Option<Lease<'_, Table>>> {
        const SHORTEST: usize = 4096;
        const MOST_IDLE: usize = 64;
        self.trim_tables(MOST_IDLE);
        let mut lease = self.tables.lease();
        if !lease.take_ready(None, |table| table.len() >= len) {
            let table = (self.context).alloc_pinned(len.max(SHORTEST).next_power_of_two());
            match table.map_err(Error::from) {
                Ok(table) => lease.push(table),
                Err(error) if error.is_fault() => return Err(error),
                Err(_) => return Ok(None),
            }
        }
        Ok(Some(lease))
    }

    /// Drops the idle tables but for the `kept` newest.
    pub(crate) fn trim_tables(&self, kept: usize) {
        self.tables.remove_idle(kept, |_| true);
    }

    /// An event whose query reports this GPU's fault to a move that has no stream here.
    pub(crate) fn fault_check(&self) -> Result<&Completion> {
        get_or_make(&self.fault_check, || {
            Ok(self.lease_stream(None)?.get().completion()?)
        })
    }

    /// Makes the kernels, and two streams with their scratch memory, as far as the GPU allows.
    pub(crate) fn warm_up(&self) -> Result<()> {
        self.kernels.load()?;
        self.fault_check()?;
        [self.lease_stream(None)?, self.lease_stream(None)?]
            .iter()
            .try_for_each(|stream| unless_full(stream.get().scratch()).map(drop))
    }

    /// Drops the idle streams but for the `kept` newest.
    pub(crate) fn trim_streams(&self, kept: usize) {
        self.streams.remove_idle(kept, |_| true);
    }
}
