//! Failing drivers, device faults, fork and exit.

#[path = "../common/mod.rs"]
mod common;

mod failed_calls;
#[cfg(target_os = "linux")]
mod process;
mod scenarios;
mod sticky;
