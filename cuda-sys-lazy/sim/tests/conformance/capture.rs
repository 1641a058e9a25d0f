//! What a stream capture allows.

use std::ptr::null_mut;

use cuda_sys_lazy::sys::*;

use crate::Check;
use crate::common::*;

const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

/// The status of `call` during a capture of `stream`, and that of ending the capture.
fn during(gpu: Gpu, stream: CUstream, mode: u32, call: &dyn Fn() -> u32) -> (u32, u32) {
    ok!(gpu.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode(mode)));
    (
        call(),
        status!(gpu.cuStreamEndCapture(stream, &mut null_mut())),
    )
}

fn capture_status(gpu: Gpu, stream: CUstream) -> u32 {
    let mut state = CUstreamCaptureStatus::default();
    let status = status!(gpu.cuStreamIsCapturing(stream, &mut state));
    if status == 0 { state.0 } else { status }
}

pub fn rules(gpu: Gpu, check: &Check) {
    let (stream, other, memory) = (gpu.stream(), gpu.stream(), gpu.alloc(16));
    gpu.fill(memory, 1, 16, stream);
    let outside = gpu.record(stream);
    gpu.sync(stream);
    let expect = |name, call: &dyn Fn() -> u32, expected| {
        check.equal(name, during(gpu, stream, RELAXED, call), expected)
    };
    expect("the status", &|| capture_status(gpu, stream), (1, 0));
    expect(
        "a fill",
        &|| status!(gpu.cuMemsetD8Async(memory, 2, 16, stream)),
        (0, 0),
    );
    check.equal(
        "captured work does not run",
        gpu.download(memory, 1, stream),
        vec![1],
    );
    expect(
        "synchronising the stream",
        &|| status!(gpu.cuStreamSynchronize(stream)),
        (900, 901),
    );
    expect(
        "querying the stream",
        &|| status!(gpu.cuStreamQuery(stream)),
        (900, 901),
    );
    expect(
        "synchronising the context",
        &|| status!(gpu.cuCtxSynchronize()),
        (900, 901),
    );
    expect(
        "querying a captured event",
        &|| status!(gpu.cuEventQuery(gpu.record(stream))),
        (907, 901),
    );
    expect(
        "beginning again",
        &|| status!(gpu.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode(RELAXED))),
        (401, 0),
    );
    let invalidated = || {
        status!(gpu.cuStreamQuery(stream));
        capture_status(gpu, stream) * 1000 + status!(gpu.cuMemsetD8Async(memory, 2, 16, stream))
    };
    expect(
        "status 2, and 901 for work, once invalidated",
        &invalidated,
        (2901, 901),
    );
    let fork_and_join = || {
        gpu.order(stream, other);
        let status = capture_status(gpu, other);
        gpu.order(other, stream);
        status
    };
    expect(
        "a stream that waits for captured work joins",
        &fork_and_join,
        (1, 0),
    );
    check.equal("and leaves at the end", capture_status(gpu, other), 0);
    let wait = during(gpu, stream, RELAXED, &|| {
        status!(gpu.cuStreamWaitEvent(stream, outside, 0))
    });
    check.unpromised("waiting for an event from outside", wait, (905, 901));
    check.equal(
        "ending no capture",
        status!(gpu.cuStreamEndCapture(stream, &mut null_mut())),
        401,
    );
    check.equal(
        "capturing the legacy stream",
        status!(gpu.cuStreamBeginCapture_v2(CU_STREAM_LEGACY, CUstreamCaptureMode(RELAXED))),
        900,
    );

    if gpu
        .0
        .is_available(cuda_sys_lazy::Function::cuMemcpyBatchAsync_v2)
    {
        let batch = during(gpu, stream, RELAXED, &|| {
            let mut attributes = CUmemcpyAttributes::default();
            attributes.srcAccessOrder = CUmemcpySrcAccessOrder(1);
            let (mut to, mut from) = (memory, memory + 8);
            status!(gpu.cuMemcpyBatchAsync_v2(
                &mut to,
                &mut from,
                &mut 8,
                1,
                &mut attributes,
                &mut 0,
                1,
                stream
            ))
        });
        check.unpromised("a batch of copies", batch, (900, 901));
    }

    let blocking = get!(gpu.cuStreamCreate(0));
    let legacy_fill = || status!(gpu.cuMemsetD8Async(memory, 3, 16, CU_STREAM_LEGACY));
    check.equal(
        "the legacy stream's status",
        during(gpu, blocking, RELAXED, &|| {
            capture_status(gpu, CU_STREAM_LEGACY)
        }),
        (906, 0),
    );
    check.equal(
        "the legacy stream beside a blocking capture",
        during(gpu, blocking, RELAXED, &legacy_fill),
        (906, 901),
    );
    check.equal(
        "the legacy stream beside a non-blocking capture",
        during(gpu, stream, RELAXED, &legacy_fill),
        (0, 0),
    );
}

pub fn modes(gpu: Gpu, check: &Check) {
    let (stream, other) = (gpu.stream(), gpu.stream());
    let event = gpu.record(other);
    gpu.sync(other);
    let allocate = move || status!(gpu.cuMemAlloc_v2(&mut 0, 16));
    let elsewhere = || {
        let thread = std::thread::spawn(move || {
            gpu.enter(0);
            allocate()
        });
        thread.join().unwrap()
    };
    let relaxed = || {
        let mut mode = CUstreamCaptureMode(RELAXED);
        ok!(gpu.cuThreadExchangeStreamCaptureMode(&mut mode));
        let status = allocate();
        ok!(gpu.cuThreadExchangeStreamCaptureMode(&mut mode));
        status
    };
    let by_mode = |call: &dyn Fn() -> u32| {
        [GLOBAL, THREAD_LOCAL, RELAXED].map(|mode| during(gpu, stream, mode, call))
    };
    let (refused, allowed) = ((900, 901), (0, 0));
    check.equal(
        "cuMemAlloc",
        by_mode(&allocate),
        [refused, refused, allowed],
    );
    check.equal(
        "cuMemAlloc on another thread",
        by_mode(&elsewhere),
        [refused, allowed, allowed],
    );
    check.equal(
        "cuMemAlloc on a relaxed thread",
        by_mode(&relaxed),
        [allowed; 3],
    );
    let global = |call: &dyn Fn() -> u32| during(gpu, stream, GLOBAL, call);
    check.equal(
        "cuMemHostAlloc",
        global(&|| status!(gpu.cuMemHostAlloc(&mut null_mut(), 16, 0))),
        refused,
    );
    check.equal(
        "cuEventQuery",
        global(&|| status!(gpu.cuEventQuery(event))),
        refused,
    );
    check.equal(
        "cuEventCreate",
        global(&|| status!(gpu.cuEventCreate(&mut null_mut(), 2))),
        allowed,
    );
    check.equal(
        "cuStreamCreate",
        global(&|| status!(gpu.cuStreamCreate(&mut null_mut(), 1))),
        allowed,
    );
    check.unpromised(
        "synchronising another stream",
        global(&|| status!(gpu.cuStreamSynchronize(other))),
        refused,
    );
    check.unpromised(
        "querying another stream",
        global(&|| status!(gpu.cuStreamQuery(other))),
        refused,
    );
    let mut pooled = 0;
    let pointer = &raw mut pooled;
    check.unpromised(
        "cuMemAllocAsync on another stream",
        global(&|| status!(gpu.cuMemAllocAsync(pointer, 16, other))),
        refused,
    );
    let pooled = get!(gpu.cuMemAllocAsync(16, other));
    check.unpromised(
        "cuMemFreeAsync on another stream",
        global(&|| status!(gpu.cuMemFreeAsync(pooled, other))),
        refused,
    );
    ok!(gpu.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode(THREAD_LOCAL)));
    let handle = stream as usize;
    let end = move || status!(gpu.cuStreamEndCapture(handle as CUstream, &mut null_mut()));
    check.equal(
        "ending on another thread",
        std::thread::spawn(end).join().unwrap(),
        908,
    );
    check.unpromised(
        "the stream's status after that",
        capture_status(gpu, stream),
        0,
    );
}
