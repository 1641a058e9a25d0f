//! Virtual memory for another library's caching allocator.

use std::sync::Arc;

use cuda_safe::{Context, Mapping};

use crate::error::Result;

/// One allocation, which NCCL takes as a symmetric window and `send` passes on with no copy, where
/// the GPU can share memory. No work may use it when it is dropped.
pub struct PoolBlock {
    /// Its backing never changes.
    pub mapping: Arc<Mapping<u8>>,
    #[cfg(target_os = "linux")]
    _segment: Option<Arc<crate::share::Segment>>,
}

impl PoolBlock {
    /// At least `bytes` of arbitrary contents, on the GPU of `context`.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        let can_share = context.capabilities().shareable_memory;
        let physical = match can_share {
            true => context.create_shareable_physical(bytes)?,
            false => context.create_physical(bytes)?,
        };
        let mapping = Arc::new(context.map(&physical)?);
        Ok(Self {
            #[cfg(target_os = "linux")]
            _segment: can_share
                .then(|| crate::share::Segment::on_gpu(Arc::clone(&mapping), physical, true))
                .transpose()?,
            mapping,
        })
    }
}
