//! Memory of every kind: who owns it, views of it, and copies between views.

mod allocation;
mod copy;
mod device_buffer;
mod fill;
mod free;
mod host_access;
mod managed_buffer;
#[cfg(target_os = "linux")]
mod memfd;
mod move_hold;
mod pages;
mod pinned_buffer;
mod pointer;
mod pool;
mod raw_copy;
mod raw_pool;
mod reach;
mod registration;
mod registry;
mod tracked;
mod view;
mod vmm;

pub(crate) use allocation::{Allocation, byte_len};
pub use copy::wait_after_failure;
pub use device_buffer::DeviceBuffer;
pub use managed_buffer::ManagedBuffer;
#[cfg(target_os = "linux")]
pub use memfd::SharedMemory;
pub use move_hold::MoveHold;
pub use pages::{advise_huge_pages, is_mapped};
pub use pinned_buffer::PinnedBuffer;
pub use pointer::{MemoryKind, PointerInfo};
pub use pool::{Pool, PoolUsage};
pub use raw_copy::{Rows, copy_batch_raw, has_batches, takes_batches};
pub use registration::{Registrar, Registration};
pub use registry::Hold;
pub use tracked::{MemoryUse, TrackedMemory};
pub use view::{Readable, View, ViewMut, Writable};
pub use vmm::{GrowableBuffer, Mapping, PhysicalMemory, Reservation};
