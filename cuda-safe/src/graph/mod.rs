//! Graphs that own what their work touches.
//!
//! `capture` collects a graph's work and resources, `executable` launches it, and `foreign` adds
//! work to another library's capture.

mod capture;
mod executable;
mod foreign;

pub(crate) use capture::Capture;
pub use capture::keep_in_graph;
pub use executable::Graph;
pub use foreign::within_capture;
