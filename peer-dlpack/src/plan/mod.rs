//! Deciding what to copy and in which pieces. Pure functions over plain data, with no driver.

mod batch;
mod blocks;
mod chunks;
mod copy;
mod host_config;
mod launch;
mod layout;
mod overlap;
mod rectangles;
#[cfg(test)]
mod tests;

pub(crate) use batch::{BatchLayout, Packed};
pub(crate) use blocks::{Blocks, check_indices, indices_meet};
pub(crate) use chunks::Chunks;
pub(crate) use copy::{Axis, CopyPlan, Lead, Segment};
pub(crate) use host_config::{HostCopyConfig, Stores, Target};
pub(crate) use launch::{Entry, Launch, List, THREADS};
pub(crate) use layout::{Dims, Layout, MAX_RANK};
pub(crate) use overlap::Conflicts;
pub(crate) use rectangles::Rectangle;
