//! A simulated multi-GPU CUDA driver that gives only what CUDA promises.
//!
//! Work runs as late as allowed, so a missing wait yields wrong bytes as well as a report. Races, use after free,
//! wrong contexts, stale handles, deadlocks and leaks are [`Violation`]s, and dropping a [`Machine`] that has any
//! fails the test. [`Rig`] runs one test on the simulator or on a real GPU. The crate also builds as
//! `libcuda_sim.so`, a drop-in driver described by the `CUDA_SIM` variable, and with the feature `cli` as the
//! `cuda-sim` program, which runs another on that driver.
//!
//! ```
//! let machine = cuda_sim::Machine::new("devices=3,peer=none")?;
//! let driver = machine.driver();
//! let mut count = 0;
//! // SAFETY: `count` outlives the call.
//! unsafe {
//!     driver.cuInit(0)?;
//!     driver.cuDeviceGetCount(&mut count)?;
//! }
//! assert_eq!(count, 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod api;
mod clock;
mod ffi;
mod graph;
mod handle;
mod kernels;
mod live;
mod machine;
mod memory;
mod ptx;
mod rig;
mod session;
mod spec;
mod state;
mod status;
mod thread;
mod trace;
mod violation;
mod work;

pub use kernels::Launch;
pub use live::Live;
pub use machine::Machine;
pub use rig::Rig;
pub use spec::SpecError;
pub use trace::Call;
pub use violation::{Kind, Violation};
