//! Modules, kernel launches, and work that other libraries queue.

mod kernel;
mod module;
mod shape;
mod work;

pub use kernel::Kernel;
pub use module::Module;
pub use shape::LaunchShape;
pub use work::Work;
