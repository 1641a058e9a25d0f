//! The hot paths stay off the heap. The simulator allocates, so the driver here does nothing.

#[path = "../../benches/host_cost/no_op.rs"]
mod no_op;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::iter;

use cuda_safe::internal::MoveHold;
use cuda_safe::{Cuda, Result, Until};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES_KEPT: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES_KEPT.set(BYTES_KEPT.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES_KEPT.set(BYTES_KEPT.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// After a first call.
fn allocations_in(mut call: impl FnMut() -> Result<()>) -> Result<usize> {
    call()?;
    let before = ALLOCATIONS.get();
    (0..100).try_for_each(|_| call())?;
    Ok(ALLOCATIONS.get() - before)
}

#[test]
fn repeated_calls_allocate_nothing() -> Result<()> {
    let context = Cuda::with_driver(no_op::driver().unwrap())?
        .device(0)?
        .primary_context()?;
    let (stream, mut batch) = (context.create_stream()?, context.create_batch());
    let (mut dst, src) = (stream.alloc::<u8>(64)?, stream.alloc(64)?);
    let (event, flag) = (stream.create_event()?, context.create_device_flag(0_u32)?);
    for value in 0..500 {
        batch
            .write(&flag, value)?
            .wait(&flag, Until::Equal(value))?;
    }
    assert_eq!(allocations_in(|| stream.copy(&mut dst, &src))?, 0);
    assert_eq!(allocations_in(|| stream.alloc::<u8>(64).map(drop))?, 0);
    assert_eq!(allocations_in(|| stream.record(&event))?, 0);
    assert_eq!(allocations_in(|| stream.submit(&batch))?, 0);
    assert_eq!(allocations_in(|| stream.completion().map(drop))?, 100);
    Ok(())
}

#[test]
fn pinning_again_adds_nothing_to_a_move_that_holds_the_memory() -> Result<()> {
    let bytes = [0_u8; 64];
    let cuda = Cuda::with_driver(no_op::driver().unwrap())?;
    let (context, start) = (cuda.device(0)?.primary_context()?, bytes.as_ptr() as u64);
    // SAFETY: `bytes` outlives the context, and this driver touches nothing.
    let pin = || unsafe { context.register_raw(start, bytes.len(), ()) };
    let _first = pin()?;
    let _hold = MoveHold::new(cuda, iter::once(start..start + 1))?;
    let before = BYTES_KEPT.get();
    (0..100).try_for_each(|_| pin().map(drop))?;
    assert_eq!(BYTES_KEPT.get(), before);
    Ok(())
}
