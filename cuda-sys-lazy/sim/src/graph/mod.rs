//! Graphs: capturing work as nodes, and replaying it.

mod capture;
mod capture_rules;
mod executable;
mod memory;
mod node;
mod replay;
mod update;
mod user_object;

pub(crate) use capture::{Capture, CaptureInfo};
pub(crate) use executable::{Executable, Graph};
pub(crate) use node::Task;
pub(crate) use update::UpdateResult;
pub(crate) use user_object::UserObject;
