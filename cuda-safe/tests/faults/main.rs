//! Failing drivers, device faults, fork and exit.

#[path = "../common/mod.rs"]
mod common;

mod failed_calls;
#[cfg(target_os = "linux")]
mod process;
mod races;
mod scenarios;
mod sticky;
