//! Living beside another library's graph capture.

use std::ptr;

use cuda_safe::sys::CUstreamCaptureMode;
use cuda_safe::{BorrowedStream, ErrorKind, Result, StreamRef};

use crate::common::{Lab, refused};

/// Runs `body` while `stream` is captured. The capture must stay valid.
fn during_capture(stream: &StreamRef, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let (driver, raw) = (stream.device().cuda().driver(), stream.as_raw().get());
    stream.context().with_current(|| {
        let mut graph = ptr::null_mut();
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is alive, and the graph is destroyed once.
        unsafe {
            driver.cuStreamBeginCapture_v2(raw, mode).unwrap();
            let result = body();
            driver.cuStreamEndCapture(raw, &mut graph).unwrap();
            driver.cuGraphDestroy(graph).unwrap();
            result
        }
    })?
}

#[test]
fn tracked_work_is_refused_on_a_captured_stream() -> Result<()> {
    let lab = Lab::new();
    let (owner, mut buffer) = (lab.context.create_stream()?, lab.stream.alloc::<u8>(4)?);
    // SAFETY: `owner` outlives the borrow, and only this thread captures it.
    let borrowed = unsafe { BorrowedStream::from_raw(&lab.context, owner.as_raw()) }?;
    let event = borrowed.create_event()?;
    during_capture(&borrowed, || {
        refused(borrowed.record(&event), ErrorKind::Capturing, &[]);
        assert!(borrowed.is_capturing()?);
        refused(
            borrowed.fill(&mut buffer, 1),
            ErrorKind::Capturing,
            &["capture"],
        );
        refused(borrowed.alloc::<u8>(1), ErrorKind::Capturing, &[]);
        refused(borrowed.completion(), ErrorKind::Capturing, &[]);
        refused(lab.stream.join(&borrowed), ErrorKind::Capturing, &[]);
        Ok(())
    })?;
    borrowed.fill(&mut buffer, 2)?;
    assert_eq!(lab.stream.to_vec(&buffer)?, [2; 4]);
    Ok(())
}

#[test]
fn housekeeping_leaves_another_streams_capture_valid() -> Result<()> {
    let lab = Lab::new();
    let (captured, owner) = (lab.context.create_stream()?, lab.context.create_stream()?);
    let (mut buffer, pinned) = (
        lab.stream.alloc::<u8>(4)?,
        lab.context.alloc_pinned::<u8>(4)?,
    );
    lab.stream.copy(&mut buffer, &pinned)?;
    // SAFETY: `owner` outlives the borrow.
    let borrowed = unsafe { BorrowedStream::from_raw(&lab.context, owner.as_raw()) }?;
    during_capture(&captured, || {
        drop(pinned);
        // Enough marks that the oldest are asked about.
        (0..=100).try_for_each(|value| borrowed.fill(&mut buffer, value))
    })?;
    assert_eq!(lab.stream.to_vec(&buffer)?, [100; 4]);
    Ok(())
}

#[test]
fn a_download_waits_beside_another_streams_capture() -> Result<()> {
    let lab = Lab::new();
    let (captured, source) = (
        lab.context.create_stream()?,
        lab.stream.alloc_copy(&[7_u8; 4])?,
    );
    let mut pinned = lab.context.alloc_pinned::<u8>(4)?;
    // The driver does not wait for a copy into this slice, as it would for a pageable one.
    let slice = pinned.write()?;
    during_capture(&captured, || lab.stream.download(slice, &source))?;
    assert_eq!(slice, [7; 4]);
    Ok(())
}

/// Safe cudarc code can begin a capture at any moment, and replay it any number of times.
#[test]
fn a_host_function_that_a_graph_replays_runs_once() -> Result<()> {
    let lab = Lab::simulated("");
    let runs = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = std::sync::Arc::clone(&runs);
    lab.machine().skip_nth("cuLaunchHostFunc", 1);
    lab.stream
        .host_function(move || _ = counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst))?;
    let calls = lab.machine().calls();
    let call = calls
        .iter()
        .find(|call| call.name == "cuLaunchHostFunc")
        .unwrap();
    for _ in 0..3 {
        // SAFETY: these are the function and the argument that the driver was given.
        unsafe {
            let function: unsafe extern "system" fn(usize) =
                std::mem::transmute(call.args[1] as usize);
            function(call.args[2] as usize);
        }
    }
    assert_eq!(std::sync::Arc::into_inner(runs).unwrap().into_inner(), 1);
    Ok(())
}

#[test]
fn a_capture_that_begins_during_a_call_is_invalidated() -> Result<()> {
    let lab = Lab::simulated("");
    let (owner, driver) = (lab.context.create_stream()?, lab.cuda.driver());
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `owner` outlives the borrow, the work uses no memory, and the output is valid.
    unsafe {
        let borrowed = BorrowedStream::from_raw(&lab.context, owner.as_raw())?;
        let queued = borrowed
            .work()
            .enqueue_with(|raw| driver.cuStreamBeginCapture_v2(raw.get(), mode));
        refused(queued, ErrorKind::Capturing, &["during this call"]);
        driver
            .cuStreamEndCapture(owner.as_raw().get(), &mut ptr::null_mut())
            .unwrap_err();
    }
    assert!(!lab.machine().take_violations().is_empty());
    Ok(())
}

#[test]
fn pooled_buffers_may_drop_during_a_capture() -> Result<()> {
    let lab = Lab::new();
    let (captured, second) = (lab.context.create_stream()?, lab.context.create_stream()?);
    let (alone, mut shared) = (lab.stream.alloc::<u8>(4)?, lab.stream.alloc::<u8>(4)?);
    second.fill(&mut shared, 1)?;
    let addresses = [alone.address(), shared.address()];
    during_capture(&captured, || {
        drop((alone, shared));
        Ok(())
    })?;
    lab.context.synchronize()?;
    for address in addresses {
        assert_eq!(lab.cuda.pointer_info(address)?, None);
    }
    Ok(())
}
