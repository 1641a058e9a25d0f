//! The host's slices of pinned and managed memory.

use std::ptr;

use bytemuck::Pod;

use super::{MemoryUse, View};
use crate::error::{Error, Result};

impl<T: Pod> View<'_, T> {
    /// Waits until the host may read the elements, or if `writes` write them. No graph that
    /// conflicts with that is launched until the guard drops; unless `is_scoped`, there must be none.
    ///
    /// The view must be of a buffer that [`ensure_aligned`](Self::ensure_aligned) has passed.
    pub(super) fn on_host(
        &self,
        writes: bool,
        is_scoped: bool,
    ) -> Result<(*mut [T], MemoryUse<'_>)> {
        let remedy = match is_scoped {
            true => "it is another library's graph, whose launches cannot be waited for",
            false => "use `with_slice` or `with_slice_mut`",
        };
        let guard = MemoryUse::new(self.as_bytes(), writes)?;
        guard.ensure_no_launch(is_scoped, remedy)?;
        guard.wait_on_host()?;
        let first = self.allocation.host_pointer::<T>();
        let first = first.wrapping_byte_add((self.address() - self.allocation.address) as usize);
        Ok((ptr::slice_from_raw_parts_mut(first, self.len()), guard))
    }

    pub(super) fn ensure_aligned(&self) -> Result<()> {
        if self.allocation.host_pointer::<T>().is_aligned() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the driver's memory is not aligned to {} bytes; use a less aligned element type",
            align_of::<T>()
        )))
    }
}

/// Gives a buffer that the host can reach its slices.
macro_rules! host_slices {
    ($name:ident) => {
        impl<T: Pod> $name<T> {
            /// Waits for the queued writes, then lends the elements. It fails while a graph that
            /// writes them lives: use [`with_slice`](Self::with_slice) then.
            pub fn read(&self) -> Result<&[T]> {
                let elements = self.view().on_host(false, false)?.0;
                // SAFETY: no write is pending, and a new one needs `&mut self`. Any bytes are a `T`.
                Ok(unsafe { &*elements })
            }

            /// Waits for the queued reads and writes, then lends the elements for writing. It fails
            /// while a graph that uses them lives: use [`with_slice_mut`](Self::with_slice_mut) then.
            pub fn write(&mut self) -> Result<&mut [T]> {
                let elements = self.view().on_host(true, false)?.0;
                // SAFETY: no use is pending, and a new one needs this borrow to end.
                Ok(unsafe { &mut *elements })
            }

            /// Waits for the queued writes to `range` alone, and lends it to `read`. No graph that
            /// writes it is launched meanwhile.
            pub fn with_slice<R>(
                &self,
                range: impl std::ops::RangeBounds<usize>,
                read: impl FnOnce(&[T]) -> R,
            ) -> Result<R> {
                let view = self.slice(range)?;
                let (elements, _guard) = view.on_host(false, true)?;
                // SAFETY: as in `read`, and the guard keeps launches out.
                Ok(read(unsafe { &*elements }))
            }

            /// Waits for the queued reads and writes of `range` alone, and lends it to `write`. No
            /// graph that uses it is launched meanwhile. A launch uses it until the whole graph has
            /// run, so to overlap with one, have two buffers and a graph for each.
            pub fn with_slice_mut<R>(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
                write: impl FnOnce(&mut [T]) -> R,
            ) -> Result<R> {
                let view = self.slice(range)?;
                let (elements, _guard) = view.on_host(true, true)?;
                // SAFETY: as in `write`, and the guard keeps launches out.
                Ok(write(unsafe { &mut *elements }))
            }
        }
    };
}

pub(super) use host_slices;
