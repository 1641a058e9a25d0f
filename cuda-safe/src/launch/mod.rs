//! Modules, kernel launches, and work that other libraries queue.

mod module;
mod work;

pub use module::{Kernel, Module};
pub use work::{LaunchShape, Work};
