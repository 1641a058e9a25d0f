//! Which way a tensor goes, and the proof that the direct way works.
//!
//! `memory` finds out what each side's memory is, and `path` chooses from that. Between two GPUs the
//! choice needs a verdict, which `verdicts` remembers and a `probe` gives. `takeover` says which
//! of another library's copies we make in its place, and `steps` how one with a cast is split.

mod choice;
mod memory;
mod path;
mod probe;
mod proof;
mod steps;
mod takeover;
mod verdicts;

use std::fmt;

pub use choice::RouteChoice;
pub(crate) use memory::Memory;
pub use memory::is_pageable;
pub(crate) use path::{Class, Link, Path, is_scattered_by_host};
pub(crate) use probe::{Probe, ProbeResult, Side, Source};
pub(crate) use proof::Proof;
pub(crate) use steps::is_packed_like;
pub use steps::{Cast, Steps};
pub(crate) use takeover::{Crossing, Finding};
pub use takeover::{SMALLEST_TAKEN, Takeover};
pub(crate) use verdicts::VerdictCache;

/// The way that tensors take between two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RouteKind {
    /// Within host memory, with no driver.
    Host,
    /// From the host to a GPU.
    Upload,
    /// From a GPU to the host.
    Download,
    /// Within one GPU.
    Local,
    /// From GPU to GPU, by peer access that has been proved.
    Direct,
    /// From GPU to GPU, through a ring of pinned host memory.
    Staged,
}

impl RouteKind {
    pub(crate) const ALL: [Self; 6] = [
        Self::Host,
        Self::Upload,
        Self::Download,
        Self::Local,
        Self::Direct,
        Self::Staged,
    ];

    /// The name, in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Upload => "upload",
            Self::Download => "download",
            Self::Local => "local",
            Self::Direct => "direct",
            Self::Staged => "staged",
        }
    }
}

impl fmt::Display for RouteKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A route, and why it was chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The way.
    pub kind: RouteKind,
    /// The reason, for people to read.
    pub reason: String,
    pub(crate) finding: Finding,
}

impl Route {
    pub(crate) fn new(kind: RouteKind, reason: impl Into<String>) -> Self {
        Self {
            kind,
            reason: reason.into(),
            finding: Finding::Undecided,
        }
    }
}

/// Whether the route is staged because peer access is advertised and failed its proof.
pub fn is_broken(route: &Route) -> bool {
    route.finding == Finding::Broken
}

/// What was found out about direct copies in one direction, between two kinds of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// The GPU that sends.
    pub src: usize,
    /// The GPU that receives.
    pub dst: usize,
    /// Whether the source was memory from a pool.
    pub src_pooled: bool,
    /// Whether the destination was memory from a pool.
    pub dst_pooled: bool,
    /// Whether the source was mapped with the virtual memory calls.
    pub src_mapped: bool,
    /// Whether the destination was.
    pub dst_mapped: bool,
    /// Direct if such copies work, and otherwise staged, with the reason.
    pub route: Route,
}
