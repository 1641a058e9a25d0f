//! The modelled driver functions, one file per kind of object.

mod allocate;
mod context;
mod copy;
mod device;
mod event;
mod function;
mod green;
mod launch;
mod location;
mod managed;
mod memop;
mod module;
mod occupancy;
mod peer;
mod pitched;
mod pointer;
mod pool;
mod settings;
mod stream;
mod virtual_memory;

pub(crate) use context::{Context, Thread};
pub(crate) use copy::{End, Mode};
pub(crate) use device::Device;
pub(crate) use event::Event;
pub(crate) use function::Function;
pub(crate) use launch::LaunchConfig;
pub(crate) use location::Location;
pub(crate) use memop::{Form, RawMemOp};
pub(crate) use module::{JitOptions, Module};
pub(crate) use occupancy::SharedForBlock;
pub(crate) use pool::{AccessDescription, Pool, PoolProperties};
pub(crate) use virtual_memory::AllocationProperties;
