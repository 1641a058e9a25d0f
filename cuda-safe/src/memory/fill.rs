//! Setting every element to one value.

use bytemuck::{Pod, pod_read_unaligned};

use super::{Readable, Writable};
use crate::error::Result;
use crate::stream::StreamRef;
use crate::track::{Access, WorkKind};

impl StreamRef {
    /// Queues setting every element of `dst` to `value` (`cuMemsetD8Async` and its kin).
    #[doc(alias("cuMemsetD8Async", "cuMemsetD16Async", "cuMemsetD32Async"))]
    pub fn fill<T: Pod>(&self, dst: &mut impl Writable<T>, value: T) -> Result<()> {
        let dst = Readable::view(dst);
        self.ensure_reaches(dst.allocation)?;
        let (address, bytes) = (dst.address(), dst.byte_len());
        if bytes == 0 {
            return Ok(());
        }
        let pattern = shortest_period(bytemuck::bytes_of(&value));
        self.submit_tracked(
            &[dst.operand(Access::Write)],
            WorkKind::of_bytes(bytes),
            || {
                // The driver sets up to four bytes at a time, so a longer pattern starts as one
                // element, set in pieces, and then doubles.
                let piece = [4, 2, 1]
                    .into_iter()
                    .find(|&size| pattern.len().is_multiple_of(size) && address % size as u64 == 0);
                let piece = piece.unwrap_or(1);
                // SAFETY: every range lies in `dst`, which `submit_tracked` keeps alive and ordered; each
                // address is aligned to `piece`, and each copy's source ends where its target starts.
                unsafe {
                    if piece == pattern.len() {
                        return self.set(address, pattern, bytes / piece);
                    }
                    for (index, part) in pattern.chunks(piece).enumerate() {
                        self.set(address + (index * piece) as u64, part, 1)?;
                    }
                    let mut filled = pattern.len();
                    while filled < bytes {
                        let more = filled.min(bytes - filled);
                        self.copy_raw(address + filled as u64, address, more)?;
                        filled += more;
                    }
                }
                Ok(())
            },
        )
    }

    /// # Safety
    ///
    /// `part` must be 1, 2 or 4 bytes, and `address` writable for `count` of them, and aligned.
    unsafe fn set(&self, address: u64, part: &[u8], count: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.tracked.call_current(|driver, stream| unsafe {
            match part.len() {
                4 => driver.cuMemsetD32Async(address, pod_read_unaligned(part), count, stream),
                2 => driver.cuMemsetD16Async(address, pod_read_unaligned(part), count, stream),
                _ => driver.cuMemsetD8Async(address, part[0], count, stream),
            }
        })
    }
}

/// The shortest of 1, 2, 4 or all of `bytes` that repeats to give them.
fn shortest_period(bytes: &[u8]) -> &[u8] {
    let repeats = |&size: &usize| {
        bytes.len().is_multiple_of(size) && bytes.chunks(size).all(|part| part == &bytes[..size])
    };
    &bytes[..[1, 2, 4].into_iter().find(repeats).unwrap_or(bytes.len())]
}
