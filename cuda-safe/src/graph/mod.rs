//! Graphs that own what their work touches.
//!
//! `executable` captures and launches our own, and `foreign` adds work to another library's capture.

mod executable;
mod foreign;

pub use executable::Graph;
pub use foreign::within_capture;
