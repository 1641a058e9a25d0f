//! Moves any DLPack tensor between the host and CUDA devices, at the speed of the link.
//!
//! Between two GPUs a tensor goes directly where peer access has been proved to work, and through
//! a pipelined ring of pinned memory where it is missing or broken.
//!
//! ```no_run
//! use peer_dlpack::{Device, Mover, Options, Tensor};
//!
//! # fn main() -> peer_dlpack::Result<()> {
//! let mover = Mover::new()?;
//! let host = Tensor::from_vec(vec![1.0_f32; 1 << 20]);
//! let first = mover.to(&host, Device::Cuda(0), &Options::new())?;
//! let second = mover.to(&first, Device::Cuda(1), &Options::new())?;
//! assert_eq!(mover.to_vec::<f32>(&second)?, host.as_slice::<f32>()?);
//! # Ok(()) }
//! ```

mod device;
mod dtype;
mod error;
pub mod ffi;
mod hang;
mod headroom;
mod host;
mod kernels;
mod mover;
mod options;
mod plan;
mod pool;
mod prefetch;
mod route;
#[cfg(target_os = "linux")]
mod share;
mod tensor;
mod transfer;

/// What the Python package shares with this crate. It is not part of the interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::headroom::ensure_headroom;
    #[cfg(target_os = "linux")]
    pub use crate::mover::{Incoming, is_shared, send_message};
    pub use crate::mover::{
        Order, Pinning, PoolBlock, note_producer, pin_within, prove_mapped_access, takeover,
        upload_narrowed,
    };
    pub use crate::prefetch::{Placement, Prefetcher, Weights};
    pub use crate::route::{Cast, SMALLEST_TAKEN, Steps, Takeover, is_broken, is_pageable};
    #[cfg(target_os = "linux")]
    pub use crate::share::{CountedFd, Socket};
    pub use crate::tensor::{
        ensure_arrived, forget_moves, is_dense, order_before, pending_fences, resume_exports,
        set_capture_check,
    };
}

pub use cuda_safe;

pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use mover::{Builder, Mover, Stats};
pub use options::Options;
pub use route::{Route, RouteChoice, RouteKind, Verdict};
pub use tensor::{Handoff, Tensor};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
