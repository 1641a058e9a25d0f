//! Our memory as a cudarc slice.
//!
//! A slice has two events: a read waits for the write event and records the read event. So a second
//! reader erases the first. And cudarc waits for neither once its last own stream has gone. A loan
//! therefore puts one event in both places, which chains every use, and waits for that event itself.

use std::mem::{self, ManuallyDrop};
use std::ptr;

use cudarc::driver::{CudaEvent, CudaSlice, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::CudarcStream;
use crate::error::{Error, ErrorKind, Result, log_failure, retry};

/// A slice that must never run its own destructor.
pub struct Loan<'a, T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    /// The slice's own read event, and its offset in the slice. None if cudarc was told, through
    /// its `unsafe` switch, to track nothing.
    displaced: Option<(CudaEvent, usize)>,
    stream: &'a CudarcStream,
}

impl<'a, T> Loan<'a, T> {
    /// # Safety
    ///
    /// `len` elements at `address` must stay valid until the work on `stream` at the drop has run.
    pub(super) unsafe fn new(stream: &'a CudarcStream, address: u64, len: usize) -> Result<Self> {
        let theirs = stream.as_cudarc();
        let mut loan = Self {
            // SAFETY: the caller's promise, and `Drop` keeps cudarc from freeing the memory.
            slice: ManuallyDrop::new(unsafe { theirs.upgrade_device_ptr(address, len) }),
            displaced: None,
            stream,
        };
        let start = ptr::from_ref::<CudaSlice<T>>(&loan.slice).addr();
        let read = event_address(loan.slice.device_ptr(theirs).1);
        let write = event_address(loan.slice.device_ptr_mut(theirs).1);
        if let Some((read, write)) = read.zip(write) {
            let (read, write) = (offset_in::<T>(start, read)?, offset_in::<T>(start, write)?);
            // SAFETY: both are events inside the slice, which we own. The duplicate is never
            // dropped: `Drop` overwrites it with the original.
            let (original, recorded) = unsafe {
                let duplicate = loan.event_at(write).read();
                let original = loan.event_at(read).replace(duplicate);
                // cudarc's other streams then wait for our earlier work.
                (original, (*loan.event_at(write)).record(theirs))
            };
            loan.displaced = Some((original, read));
            recorded.map_err(|error| stream.error(error))?;
        }
        stream.check().map(|()| loan)
    }

    pub(super) fn slice(&mut self) -> &mut CudaSlice<T> {
        &mut self.slice
    }

    fn event_at(&mut self, offset: usize) -> *mut CudaEvent {
        ptr::from_mut(self.slice()).wrapping_byte_add(offset).cast()
    }
}

/// The address of the event that `guard` would record.
fn event_address(mut guard: SyncOnDrop<'_>) -> Option<usize> {
    match &mut guard {
        SyncOnDrop::Record(target) => {
            mem::take(target).map(|(event, _)| ptr::from_ref(event).addr())
        }
        SyncOnDrop::Sync(_) => None,
    }
}

/// Fails unless the event at `address` lies inside the slice at `start`.
fn offset_in<T>(start: usize, address: usize) -> Result<usize> {
    let offset = address.checked_sub(start);
    offset
        .filter(|offset| offset + size_of::<CudaEvent>() <= size_of::<CudaSlice<T>>())
        .ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "this release of cudarc keeps its events where a loan cannot order them; use 0.19.10",
            )
        })
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        let (stream, mut ordered) = (self.stream, Ok(()));
        if let Some((original, offset)) = self.displaced.take() {
            let place = self.event_at(offset);
            // SAFETY: `new` put the duplicate there, which a write does not drop.
            unsafe {
                ordered = stream.as_cudarc().wait(&*place);
                place.write(original);
            }
        }
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.slice) }.leak();
        let returned = (stream
            .check()
            .and(ordered.map_err(|error| stream.error(error))))
        .or_else(|_| retry(|| stream.context().synchronize()));
        log_failure("taking memory back from cudarc", returned);
    }
}
