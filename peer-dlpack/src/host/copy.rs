//! Copying a segment of any layout on the CPU.

use std::ops::Range;
use std::ptr;

use crate::plan::{Axis, Segment, Stores};

/// The size of a cache line.
const LINE: usize = 64;

/// # Safety
///
/// Both sides must be valid host memory that nothing else writes meanwhile, nor reads on the
/// destination's side, and they must not overlap.
pub(super) unsafe fn copy(segment: &Segment<'_>, stores: Stores) {
    let pointers = |position| {
        let (dst, src) = segment.addresses(position);
        (
            ptr::with_exposed_provenance_mut::<u8>(dst as usize),
            ptr::with_exposed_provenance::<u8>(src as usize),
        )
    };
    let flat = |positions: Range<usize>| {
        if !positions.is_empty() {
            let (dst, src) = pointers(positions.start);
            // SAFETY: the caller's promise; these positions lie in one run.
            unsafe { copy_run(dst, src, positions.len(), stores) };
        }
    };
    let Some(inner) = segment.axes.first() else {
        return flat(segment.positions.clone());
    };
    let [head, body, tail] = segment.split_at_runs();
    flat(head);
    let (mut index, end) = (body.start / segment.run, body.end / segment.run);
    while index < end {
        let row = Axis {
            len: (inner.len - index % inner.len).min(end - index),
            ..*inner
        };
        let (dst, src) = pointers(index * segment.run);
        // SAFETY: the caller's promise; the row ends with the inner axis or with the segment.
        unsafe {
            // A length that the compiler knows makes each copy one load and one store.
            match segment.run {
                1 => copy_row(dst, src, row, 1),
                2 => copy_row(dst, src, row, 2),
                4 => copy_row(dst, src, row, 4),
                8 => copy_row(dst, src, row, 8),
                16 => copy_row(dst, src, row, 16),
                run => copy_row(dst, src, row, run),
            }
        }
        index += row.len;
    }
    flat(tail);
}

/// # Safety
///
/// As for [`copy`], for `run` bytes at each step of `row`.
#[inline(always)]
unsafe fn copy_row(dst: *mut u8, src: *const u8, row: Axis, run: usize) {
    // The CPU's own prefetching stops at each page's end, which costs a gather a tenth of its rate.
    const AHEAD: isize = 2048;
    const BETWEEN_HINTS: isize = 4;
    let is_dense_in_lines = (1..=LINE as isize / BETWEEN_HINTS).contains(&row.src);
    let copy_at = |index: isize| {
        let (dst, src) = (
            dst.wrapping_offset(index * row.dst),
            src.wrapping_offset(index * row.src),
        );
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(src, dst, run) };
    };
    let (mut next, end) = (0, row.len as isize);
    while is_dense_in_lines && next + BETWEEN_HINTS <= end {
        prefetch(src.wrapping_offset(next * row.src + AHEAD));
        (next..next + BETWEEN_HINTS).for_each(copy_at);
        next += BETWEEN_HINTS;
    }
    (next..end).for_each(copy_at);
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// # Safety
///
/// As for [`copy`], for `len` bytes.
pub(super) unsafe fn copy_run(dst: *mut u8, src: *const u8, len: usize, stores: Stores) {
    const WORTH_A_FENCE: usize = 4096;
    // SAFETY: the caller's promise.
    unsafe {
        if stores == Stores::Streaming && len >= WORTH_A_FENCE {
            stream(dst, src, len);
        } else {
            ptr::copy_nonoverlapping(src, dst, len);
        }
    }
}

/// # Safety
///
/// As for [`copy`], for `len` bytes.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(dst: *mut u8, src: *const u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    let start = dst.align_offset(LINE).min(len);
    let end = len - (len - start) % LINE;
    // SAFETY: the caller's promise. Each streamed store is aligned, and the fence orders them all
    // before whatever tells another thread or the GPU that they are done.
    unsafe {
        ptr::copy_nonoverlapping(src, dst, start);
        for line in (start..end).step_by(LINE) {
            let (dst, src) = (
                dst.add(line).cast::<__m128i>(),
                src.add(line).cast::<__m128i>(),
            );
            let words = [0, 1, 2, 3].map(|word| _mm_loadu_si128(src.add(word)));
            for (index, word) in words.into_iter().enumerate() {
                _mm_stream_si128(dst.add(index), word);
            }
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(src.add(end), dst.add(end), len - end);
    }
}

/// # Safety
///
/// As for [`copy`], for `len` bytes.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(src, dst, len) };
}
