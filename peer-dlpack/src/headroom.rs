//! Checking for host memory ahead of allocations that would abort the process if they failed.

use crate::error::{Error, ErrorKind, Result};

/// A shorter batch needs less than a thread's stack, and no check could make it safe.
const LONG_BATCH: usize = 256;
/// For the allocator's own growth, and for reporting a later failure.
const MARGIN: usize = 2 << 20;

/// Fails unless `bytes_each` can be had now for each of a long batch's `tensors`.
pub fn ensure_headroom(tensors: usize, bytes_each: usize) -> Result<()> {
    if tensors < LONG_BATCH {
        return Ok(());
    }
    let mut trial = Vec::<u8>::new();
    let reserved =
        trial.try_reserve_exact(tensors.saturating_mul(bytes_each).saturating_add(MARGIN));
    // An allocation that is never used may be optimised away.
    std::hint::black_box(&trial);
    reserved.map_err(|_| {
        Error::new(
            ErrorKind::OutOfMemory,
            format!("no host memory to keep track of {tensors} tensors; move fewer at a time"),
        )
    })
}
