//! The CPU's part: host memory, and the threads that copy it. No driver call here.

mod copy;
mod job;
mod memory;
mod narrow;
mod store_tuner;

pub(crate) use job::{HostCopyJob, configure, start_threads};
pub(crate) use memory::HostMemory;
pub(crate) use narrow::Narrowing;
pub(crate) use store_tuner::StoreTuner;
