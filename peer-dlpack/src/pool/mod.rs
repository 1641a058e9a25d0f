//! What a mover keeps between moves, and leases to each transfer.

mod copy_stream;
mod free_list;
mod gpu;
mod results;
mod staging;

pub(crate) use copy_stream::{CopyStream, SCRATCH_BYTES};
pub(crate) use free_list::Lease;
pub(crate) use gpu::{Gpu, MOST_IDLE_STREAMS, Table};
pub(crate) use staging::{LARGEST_SLOT, Slot, SlotUse, StagingPool};
