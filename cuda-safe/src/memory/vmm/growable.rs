//! A buffer that grows in place.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::MappedRange;
use crate::context::Context;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::allocation::byte_len;
use crate::memory::view::writable_memory;
use crate::memory::{Allocation, Readable, View};
use crate::peer::PeerPlan;
use crate::process;

/// Elements on a GPU that keep their address as they grow, as a KV cache wants.
///
/// Only the memory for its present length is taken. Otherwise it is used and dropped as a
/// [`DeviceBuffer`](crate::DeviceBuffer) is.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// # let stream = context.create_stream()?;
/// let mut cache = context.alloc_growable::<u16>(1 << 36)?;
/// cache.grow(1024)?;
/// stream.fill(&mut cache, 7)?;
/// cache.grow(8 << 20)?; // copies nothing, and does not wait for the fill
/// assert_eq!(stream.to_vec(&cache.slice(1023..1024)?)?, [7]);
/// # Ok(()) }
/// ```
pub struct GrowableBuffer<T> {
    /// First, so that the last reference to the range is the one that waits for the work.
    range: Arc<MappedRange>,
    allocation: Allocation,
    len: usize,
    max_len: usize,
    element: PhantomData<fn() -> T>,
}

writable_memory!(GrowableBuffer);

impl Context {
    /// An empty buffer that can grow to `max_len` elements, which may be more than the GPU holds.
    pub fn alloc_growable<T: Pod>(&self, max_len: usize) -> Result<GrowableBuffer<T>> {
        let addresses = self.reserve(byte_len::<T>(max_len)?.max(1))?;
        let range = MappedRange::new(&addresses.raw, addresses.address(), self.device());
        let range = Arc::new(range);
        Ok(GrowableBuffer {
            allocation: range.allocation(self, 0),
            range,
            len: 0,
            max_len,
            element: PhantomData,
        })
    }
}

impl<T: Pod> GrowableBuffer<T> {
    /// The most elements that it can grow to.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// Makes it `len` elements long, if it is shorter. The new ones have arbitrary values. It does
    /// not wait for pending work, and after an error the buffer is as it was.
    ///
    /// A graph has declared only the elements that there were at its capture, so
    /// [update](crate::Graph::update) it before its kernels use the new ones.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        if len > self.max_len {
            return Err(Error::invalid(format!(
                "{}: a buffer made for {} elements cannot grow to {len}; pass a larger `max_len`",
                self.context().device(),
                self.max_len
            )));
        }
        let Allocation {
            address,
            bytes,
            context,
            ..
        } = &mut self.allocation;
        if let missing @ 1.. = (len * size_of::<T>()).saturating_sub(*bytes) {
            let physical = context.create_physical(missing)?;
            self.range.push(*address + *bytes as u64, &physical.0)?;
            *bytes += physical.bytes();
        }
        self.len = self.len.max(len);
        Ok(())
    }

    /// Makes it `len` elements long, if it is longer, and gives back the memory of each
    /// [`grow`](Self::grow) that lies wholly past that. If there is any, it waits for pending work,
    /// and fails while a graph uses the elements past `len`.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        process::may_call_driver()?;
        let len = len.min(self.len);
        let end = self.address() + (len * size_of::<T>()) as u64;
        if self.range.has_piece_from(end) {
            let usage = &self.allocation.usage;
            usage.wait_for_graphs(&(len * size_of::<T>()..usize::MAX))?;
            usage.wait_for_all()?;
        }
        self.len = len;
        // SAFETY: the work on those pieces has ended, and they lie past the new length.
        unsafe { self.range.truncate(end, &mut self.allocation.bytes) }
    }

    /// As [`Mapping::set_accessors`](crate::Mapping::set_accessors), for later growth too.
    pub fn set_accessors(&self, accessors: &[Device]) -> Result<PeerPlan> {
        self.range.set_accessors(accessors)
    }
}

impl<T: Pod> Readable<T> for GrowableBuffer<T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        View::whole(&self.allocation, self.len)
    }
}
