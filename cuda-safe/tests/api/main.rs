//! The public interface, on the simulator or, with `CUDA_TEST_GPU=1`, on a GPU.

#[path = "../common/mod.rs"]
mod common;

mod allocations;
mod barrier;
mod capture;
mod contexts;
mod copies;
mod events;
mod flags;
mod graph_lifetimes;
mod graphs;
mod green;
#[cfg(all(feature = "cudarc", target_os = "linux"))]
mod interop;
mod kernels;
mod launches;
mod lifetimes;
mod manual;
mod ordering;
mod peers;
mod pools;
mod progress;
mod reach;
mod registration;
#[cfg(target_os = "linux")]
mod sharing;
mod streams;
mod threads;
mod views;
mod virtual_memory;
