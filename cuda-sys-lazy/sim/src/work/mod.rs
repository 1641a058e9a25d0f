//! Queued work: its order, when it runs and what it does.

mod announce;
mod lane;
mod memop;
mod progress;
mod schedule;
mod transfer;

pub(crate) use lane::{Callback, HostFunction, Lane, Mark, Role, StreamCallback, Work};
pub(crate) use memop::{Action, MemOp};
pub(crate) use transfer::{Buffer, Fill, Link, Shape, Side, Transfer};
