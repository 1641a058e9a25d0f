//! Virtual memory management: addresses and physical memory apart, and the mappings that join them.
//!
//! A mapping holds its reservation and its physical memory, and is an
//! [`Allocation`](super::Allocation) like any other, so it is unmapped only after its work.

mod growable;
mod mapping;
mod physical;
mod range;
mod reservation;

pub use growable::GrowableBuffer;
pub use mapping::Mapping;
pub use physical::PhysicalMemory;
pub(super) use range::MappedRange;
pub use reservation::Reservation;
