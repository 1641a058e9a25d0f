//! Allocations: where they lie, what they hold and who touched which bytes.

mod allocation;
mod flag;
mod physical;
mod shadow;
#[cfg_attr(not(target_os = "linux"), path = "unshareable.rs")]
mod shareable;
mod space;
mod storage;

pub(crate) use allocation::{Allocation, Origin, Place};
pub(crate) use physical::{Mapping, Mappings, Physical};
pub(crate) use shareable::{Arena, SharedBlock};
pub(crate) use space::{Request, Space};
pub(crate) use storage::{POISON, Storage};
