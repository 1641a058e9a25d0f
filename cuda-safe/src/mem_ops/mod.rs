//! Stream memory operations: flags that streams and the host write and wait on.

mod array;
mod barrier;
mod batch;
mod flag;
mod operation;
mod single;

pub use array::FlagArray;
pub use batch::Batch;
pub use flag::{Flag, Release};
pub use operation::{BarrierScope, FlagValue, Reduction, Until};
