//! Taking in other libraries' tensors, and finding the streams that hold their work.

pub mod capsule;
pub mod frameworks;
pub mod order;
pub mod owners;
pub mod producer;
pub mod protocol;
mod quirks;
