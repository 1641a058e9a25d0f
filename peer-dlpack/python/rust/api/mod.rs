//! The functions and classes of `peer_dlpack`.

pub mod controls;
pub mod memory;
pub mod moves;
pub mod routes;
pub mod tensor;
