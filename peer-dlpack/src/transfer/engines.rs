//! Copies by the copy engines. They need no multiprocessor, so they wait for no other stream's kernel.

use cuda_safe::StreamRef;
use cuda_safe::internal::{Backoff, Interrupt, copy_batch_raw};
use smallvec::SmallVec;

use crate::error::Result;
use crate::plan::{Rectangle, Segment};

/// Past this many copies, a batch or a kernel costs less than a call for each.
pub(super) const MOST_TRANSFERS: usize = 4;
/// The GPU starts on a batch only once the driver has prepared all of it.
const BATCH: usize = 128;

/// Queues a segment of any layout on the copy engines.
///
/// # Safety
///
/// Both sides must stay valid and free of conflicting access until the copy has run.
pub(super) unsafe fn copy_by_engine(
    stream: &StreamRef,
    segment: &Segment<'_>,
    interrupt: Interrupt<'_>,
) -> Result<()> {
    let mut backoff = Backoff::new(interrupt.filter(|_| !segment.is_flat()));
    let max_pitch = stream.context().capabilities().max_pitch;
    segment.for_each_rectangle(max_pitch, |Rectangle { dst, src, rows }| {
        // SAFETY: the caller's promise; each rectangle lies in the segment.
        unsafe {
            match rows.count {
                1 => stream.copy_raw(dst, src, rows.width),
                _ => stream.copy_2d_raw(dst, src, rows),
            }
        }?;
        Ok(backoff.progressed()?)
    })
}

/// Queues copies across the link in no fixed order, the flat ones in batches. Within a GPU the
/// driver would launch a kernel for each.
///
/// # Safety
///
/// As for [`copy_by_engine`], for each.
pub(super) unsafe fn copy_all_by_engine<'a>(
    stream: &StreamRef,
    segments: impl Iterator<Item = Segment<'a>> + Clone,
    interrupt: Interrupt<'_>,
) -> Result<()> {
    let flat = segments.clone().filter(Segment::is_flat).map(|it| {
        let (dst, src) = it.addresses(it.positions.start);
        (dst, src, it.positions.len())
    });
    // SAFETY: the caller's promise.
    unsafe {
        copy_in_batches(stream, flat, interrupt)?;
        (segments.filter(|it| !it.is_flat()))
            .try_for_each(|it| copy_by_engine(stream, &it, interrupt))
    }
}

/// Queues each (destination, source, bytes), in no fixed order.
///
/// # Safety
///
/// Both sides must stay valid and free of conflicting access until the copies have run.
pub(super) unsafe fn copy_in_batches(
    stream: &StreamRef,
    mut copies: impl Iterator<Item = (u64, u64, usize)>,
    interrupt: Interrupt<'_>,
) -> Result<()> {
    type List<T> = SmallVec<[T; BATCH]>;
    let mut backoff = Backoff::new(interrupt);
    loop {
        let (mut dsts, mut srcs, mut sizes): (List<_>, List<_>, List<_>) =
            copies.by_ref().take(BATCH).collect();
        if dsts.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { copy_batch_raw(stream, (&mut dsts, &mut srcs), &mut sizes) }?;
        backoff.progressed()?;
    }
}
