//! The modelled driver functions, one file per kind of object.

mod allocate;
mod context;
mod copy;
mod device;
mod event;
mod green;
mod memop;
mod module;
mod peer;
mod pitched;
mod pointer;
mod pool;
mod stream;
mod virtual_memory;

pub(crate) use context::{Context, Thread};
pub(crate) use copy::{End, Mode};
pub(crate) use device::Device;
pub(crate) use event::Event;
pub(crate) use memop::{Form, RawMemOp};
pub(crate) use module::{Function, Module};
pub(crate) use pool::{AccessDescription, Location, Pool, PoolProperties};
pub(crate) use stream::LEGACY;
pub(crate) use virtual_memory::AllocationProperties;
