//! Typed host memory that GPUs can copy without blocking.

use std::marker::PhantomData;
use std::mem;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::allocation::byte_len;
use super::host_access::host_slices;
use super::view::writable_memory;
use super::{Allocation, Readable, View};
use crate::context::Context;
use crate::error::Result;
use crate::process::lock;

/// Page-locked host memory that every GPU can reach.
///
/// It has no `Deref`: [`read`](Self::read) and [`write`](Self::write) first wait for the copies
/// that are queued. [`Cuda::reclaim`](crate::Cuda::reclaim) says when it is freed.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// # let stream = context.create_stream()?;
/// let mut host = context.alloc_pinned::<f32>(1024)?;
/// let mut device = stream.alloc::<f32>(1024)?;
/// host.write()?.fill(1.0);
/// stream.copy(&mut device, &host)?; // returns at once
/// host.write()?.fill(2.0); // waits for the copy
/// # Ok(()) }
/// ```
pub struct PinnedBuffer<T> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

writable_memory!(PinnedBuffer);
host_slices!(PinnedBuffer);

impl Context {
    /// `len` zeroed elements of pinned memory (`cuMemHostAlloc`). On Linux, 16 MiB or more are huge
    /// pages that several threads clear and the driver then registers, which is far quicker.
    #[doc(alias = "cuMemHostAlloc")]
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let allocation = Allocation::pinned(self, byte_len::<T>(len)?)?;
        View::<T>::whole(&allocation, len).ensure_aligned()?;
        Ok(PinnedBuffer {
            allocation,
            len,
            element: PhantomData,
        })
    }

    /// Pins the elements of a vector where they lie (`cuMemHostRegister`), and leaves it empty.
    /// After an error it is as it was.
    ///
    /// ```
    /// # fn main() -> cuda_safe::Result<()> {
    /// # let rig = cuda_sim::Rig::new();
    /// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
    /// # let context = cuda.device(0)?.primary_context()?;
    /// let mut weights = vec![1.5_f32; 1 << 20];
    /// let pinned = context.register(&mut weights)?;
    /// assert_eq!((pinned.read()?[7], weights.len()), (1.5, 0));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuMemHostRegister")]
    pub fn register<T: Pod + Send>(&self, elements: &mut Vec<T>) -> Result<PinnedBuffer<T>> {
        let (len, bytes) = (elements.len(), size_of_val(&**elements));
        let address = elements.as_mut_ptr().expose_provenance() as u64;
        self.ensure_same_host_addresses("use `alloc_pinned`")?;
        let owner = Arc::new(Mutex::new(Vec::new()));
        // SAFETY: `owner` gets the vector below. After an error nothing is registered, as a vector
        // meets no other registration and so is one piece. The buffer tracks all work on it.
        let registration = unsafe { self.register_raw(address, bytes, Arc::clone(&owner)) }?;
        *lock(&owner) = mem::take(elements);
        Ok(PinnedBuffer {
            allocation: Allocation::registered(self, address, bytes, registration),
            len,
            element: PhantomData,
        })
    }
}

impl<T: Pod> Readable<T> for PinnedBuffer<T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        View::whole(&self.allocation, self.len)
    }
}
