//! Physical memory at an address, as typed elements.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::{MappedRange, PhysicalMemory, Reservation};
use crate::context::Context;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::view::writable_memory;
use crate::memory::{Allocation, DeviceBuffer, Readable, View};
use crate::peer::{PeerPlan, change_accessors};

/// Elements in mapped physical memory, usable as a [`DeviceBuffer`] is.
///
/// It keeps its reservation and its physical memory alive. Dropping it never waits: it is unmapped
/// after its pending work.
pub struct Mapping<T> {
    /// First, so that the last reference to the range is the one that waits for the work.
    range: Arc<MappedRange>,
    allocation: Allocation,
    element: PhantomData<fn() -> T>,
}

writable_memory!(Mapping);

impl Reservation {
    /// Maps all of `physical` at `offset` bytes, a multiple of the granularity, for this
    /// reservation's GPU (`cuMemMap`, `cuMemSetAccess`). It can have one mapping at a time.
    ///
    /// Another GPU's memory needs peer access, which is not proved: see
    /// [`StreamRef::copy`](crate::StreamRef::copy).
    #[doc(alias = "cuMemMap")]
    pub fn map<T: Pod>(&self, offset: usize, physical: &PhysicalMemory) -> Result<Mapping<T>> {
        let (device, holder) = (self.context.device(), physical.device());
        device.ensure_same_driver("the physical memory", holder)?;
        let granularity = self.context.granularity()?;
        let end = offset.saturating_add(physical.bytes());
        if !offset.is_multiple_of(granularity) || end > self.bytes() {
            return Err(Error::invalid(format!(
                "{physical:?} cannot be mapped at offset {offset} of a {self:?}; it must fit, at a \
                 multiple of {granularity}"
            )));
        }
        // Only the plan is wanted: it refuses a GPU that cannot reach the memory.
        change_accessors((holder, holder), &[], &[device], |_, _| Ok(()))?;
        let range = MappedRange::new(&self.raw, self.address() + offset as u64, holder);
        range.push(range.start, &physical.0)?;
        let range = Arc::new(range);
        Ok(Mapping {
            allocation: range.allocation(&self.context, physical.bytes()),
            range,
            element: PhantomData,
        })
    }
}

impl Context {
    /// [Maps](Reservation::map) `physical` into a reservation of its own.
    pub fn map<T: Pod>(&self, physical: &PhysicalMemory) -> Result<Mapping<T>> {
        self.reserve(physical.bytes())?.map(0, physical)
    }
}

impl<T: Pod> Mapping<T> {
    /// The other devices that may reach it.
    pub fn accessors(&self) -> Result<Vec<Device>> {
        self.range.accessors()
    }

    /// Lets exactly these other devices reach it, under the rules of
    /// [`Pool::set_accessors`](crate::Pool::set_accessors). Peer access between contexts does not.
    #[doc(alias = "cuMemSetAccess")]
    pub fn set_accessors(&self, accessors: &[Device]) -> Result<PeerPlan> {
        self.range.set_accessors(accessors)
    }

    /// Waits for its pending work and unmaps it, so that its addresses and its physical memory can
    /// be mapped again (`cuMemUnmap`). After an error, as when a graph uses it, it has been dropped
    /// as usual.
    #[doc(alias = "cuMemUnmap")]
    pub fn unmap(mut self) -> Result<()> {
        self.allocation.usage.wait_for_graphs(&(0..usize::MAX))?;
        self.allocation.usage.wait_for_all()?;
        // SAFETY: its work has ended, and it is consumed.
        unsafe { self.range.truncate(0, &mut self.allocation.bytes) }
    }
}

impl<T: Pod> Readable<T> for Mapping<T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        let len = self.allocation.bytes.checked_div(size_of::<T>());
        View::whole(&self.allocation, len.unwrap_or(0))
    }
}

impl<T: Pod> From<Mapping<T>> for DeviceBuffer<T> {
    fn from(mapping: Mapping<T>) -> Self {
        let len = mapping.len();
        Self::new(mapping.allocation, len)
    }
}
