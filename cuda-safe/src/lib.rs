//! Safe, device-aware CUDA streams, events, memory, virtual memory, stream memory operations, pools,
//! launches, graphs and peer access, at the cost of the raw calls.
//!
//! ```
//! # fn main() -> cuda_safe::Result<()> {
//! # let rig = cuda_sim::Rig::new();
//! # #[cfg(any())]
//! let cuda = cuda_safe::Cuda::new()?;
//! # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
//! let context = cuda.device(0)?.primary_context()?;
//! let (first, second) = (context.create_stream()?, context.create_stream()?);
//!
//! let mut ones = first.alloc::<f32>(1024)?;
//! first.fill(&mut ones, 1.0)?;
//! // The buffer remembers the fill, so `second` waits for it.
//! assert_eq!(second.to_vec(&ones)?, [1.0; 1024]);
//! # Ok(()) }
//! ```
//!
//! Every object knows its context, works and drops on any thread, and leaves the thread's current
//! context as it was. Each allocation records the work pending on it, so dropping or forgetting a
//! value never frees memory that the GPU still uses.

mod capture_mode;
mod context;
mod cuda;
mod device;
mod error;
mod graph;
#[doc(hidden)]
pub mod internal;
#[cfg(feature = "cudarc")]
mod interop;
mod launch;
mod logging;
mod mem_ops;
mod memory;
mod peer;
mod process;
mod raw;
mod release;
mod stream;
mod sync;
mod track;
mod wait;

pub use bytemuck::{NoUninit, Pod};
pub use cuda_sys_lazy::{Driver, Version, sys};

pub use context::{Context, MemoryInfo};
pub use cuda::Cuda;
pub use device::{Capabilities, Device, Uuid};
pub use error::{Error, ErrorKind, Result};
pub use graph::Graph;
#[cfg(feature = "cudarc")]
pub use interop::{CudarcStream, Lendable};
pub use launch::{Kernel, LaunchShape, Module, Work};
pub use mem_ops::{BarrierScope, Batch, Flag, FlagArray, FlagValue, Reduction, Release, Until};
pub use memory::{
    DeviceBuffer, GrowableBuffer, ManagedBuffer, Mapping, MemoryKind, PhysicalMemory, PinnedBuffer,
    PointerInfo, Pool, PoolUsage, Readable, Registration, Reservation, Rows, View, ViewMut,
    Writable,
};
pub use peer::{PeerAccess, PeerPlan, UnreachablePeers, plan_peer_access};
pub use raw::RawStream;
pub use stream::{
    BorrowedStream, Completion, CompletionFuture, Event, Stream, StreamRef, Timed, Timing, Untimed,
    Waitable,
};
