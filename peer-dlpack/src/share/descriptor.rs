//! The descriptors that stay open so that memory can be sent again.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_safe::internal::system_error;
use rustix::process::{Resource, getrlimit};

use crate::error::Result;

static KEPT: AtomicU64 = AtomicU64::new(0);

/// An open descriptor, counted against a quarter of the process's limit.
pub(super) struct Kept(OwnedFd);

impl Kept {
    pub(super) fn has_room() -> bool {
        (getrlimit(Resource::Nofile).current).is_none_or(|limit| KEPT.load(Relaxed) < limit / 4)
    }

    pub(super) fn new(descriptor: OwnedFd) -> Self {
        KEPT.fetch_add(1, Relaxed);
        Self(descriptor)
    }

    pub(super) fn duplicate(&self) -> Result<OwnedFd> {
        duplicate(&self.0)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

pub(crate) fn duplicate(descriptor: &OwnedFd) -> Result<OwnedFd> {
    Ok(descriptor
        .try_clone()
        .map_err(|error| system_error("dup", &error))?)
}
