//! What `peer-dlpack` shares with this crate. It is not part of the interface and changes without
//! notice, which is why that crate depends on one exact version of this one.

pub use crate::context::{may_be_wddm, wait_until_idle};
pub use crate::cuda::initialised_drivers;
pub use crate::device::has_concurrent_managed_access;
#[cfg(target_os = "linux")]
pub use crate::error::system_error;
pub use crate::error::unknown_outcome;
pub use crate::graph::within_capture;
pub use crate::logging::returns;
#[cfg(target_os = "linux")]
pub use crate::memory::SharedMemory;
pub use crate::memory::{
    Hold, MemoryUse, MoveHold, Registrar, TrackedMemory, advise_huge_pages, copy_batch_raw,
    has_batches, is_mapped, takes_batches, wait_after_failure,
};
pub use crate::process::{delay_exit, get_or_make, is_forked, lock, spawn};
pub use crate::raw::{StreamInfo, StreamKind};
pub use crate::release::{Kind, Label, Point, Position, is_in_entry};
pub use crate::stream::{
    Fence, Fences, drop_after, drop_on_queue, ensure_not_capturing, has_work, keep_in_graph,
};
pub use crate::wait::{Backoff, Interrupt, wait_until};
