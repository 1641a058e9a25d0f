//! A range of addresses with no memory behind it.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use cuda_sys_lazy::Driver;

use crate::context::Context;
use crate::error::Result;
use crate::process::lock;
use crate::raw::RawContext;

/// Addresses that physical memory can be mapped at. Its mappings keep it alive.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let context = cuda.device(0)?.primary_context()?;
/// let granule = context.granularity()?;
/// let (addresses, memory) = (context.reserve(8 * granule)?, context.create_physical(granule)?);
/// addresses.map::<f32>(0, &memory)?.unmap()?;
/// let moved = addresses.map::<f32>(3 * granule, &memory)?;
/// assert_eq!(moved.address(), addresses.address() + 3 * granule as u64);
/// # Ok(()) }
/// ```
pub struct Reservation {
    pub(super) raw: Arc<RawReservation>,
    pub(super) context: Context,
}

pub(super) struct RawReservation {
    pub(super) addresses: Range<u64>,
    pub(super) context: Arc<RawContext>,
    /// What is mapped, or dropped and not yet unmapped.
    taken: Mutex<Vec<Range<u64>>>,
}

impl Context {
    /// At least `bytes` of addresses, which cost no memory (`cuMemAddressReserve`).
    #[doc(alias = "cuMemAddressReserve")]
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let (bytes, mut start) = (self.whole_granules(bytes)?, 0);
        // SAFETY: `start` is a valid output.
        self.raw().call_on_handle(|driver| unsafe {
            driver.cuMemAddressReserve(&mut start, bytes, 0, 0, 0)
        })?;
        let raw = Arc::new(RawReservation {
            addresses: start..start + bytes as u64,
            context: Arc::clone(self.raw()),
            taken: Mutex::default(),
        });
        let context = self.clone();
        Ok(Reservation { raw, context })
    }
}

impl Reservation {
    /// The first address.
    pub fn address(&self) -> u64 {
        self.raw.addresses.start
    }

    /// Its size, a multiple of the [granularity](Context::granularity).
    pub fn bytes(&self) -> usize {
        (self.raw.addresses.end - self.address()) as usize
    }
}

impl RawReservation {
    /// Notes that `part` is about to be mapped, unless some of it is already.
    pub(super) fn claim(&self, part: &Range<u64>) -> bool {
        let mut taken = lock(&self.taken);
        let index = taken.partition_point(|it| it.end <= part.start);
        let is_free = taken.get(index).is_none_or(|next| part.end <= next.start);
        if is_free {
            taken.insert(index, part.clone());
        }
        is_free
    }

    pub(super) fn unclaim(&self, start: u64) {
        let mut taken = lock(&self.taken);
        if let Ok(index) = taken.binary_search_by_key(&start, |it| it.start) {
            taken.remove(index);
        }
    }
}

impl Drop for RawReservation {
    fn drop(&mut self) {
        let Range { start, end } = self.addresses;
        // SAFETY: this was the only owner. The driver refuses if a failed unmap left a mapping.
        let free = move |it: Driver| unsafe { it.cuMemAddressFree(start, (end - start) as usize) };
        self.context.destroy("freeing addresses", free);
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "reservation of {} bytes at {:#x}",
            self.bytes(),
            self.address()
        )
    }
}
