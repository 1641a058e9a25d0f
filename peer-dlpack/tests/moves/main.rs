//! Moves that hold on the simulator and on a real GPU alike.

#[path = "../common/mod.rs"]
mod common;

mod batches;
mod blocks;
mod buffers;
mod bystanders;
mod dlpack;
mod graphs;
mod interrupts;
mod lifetimes;
mod narrowing;
mod ordering;
mod process;
mod refusals;
mod resources;
mod routes;
#[cfg(target_os = "linux")]
mod sharing;
mod views;
