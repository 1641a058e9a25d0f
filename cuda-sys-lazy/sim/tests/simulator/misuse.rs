use std::ptr::null_mut;

use cuda_sim::Kind::*;
use cuda_sys_lazy::sys::*;

use crate::common::*;
use crate::{twins, twins_on};

#[test]
fn a_copy_stays_in_bounds() {
    twins(OutOfBounds, |gpu, correct| {
        let bytes = 64 + usize::from(!correct);
        assert_eq!(
            status!(gpu.cuMemcpyAsync(gpu.alloc(128), gpu.alloc(64), bytes, gpu.stream())) == 0,
            correct
        );
    });
}

#[test]
fn a_kernel_stays_in_bounds() {
    twins(OutOfBounds, |gpu, correct| {
        let (stream, add) = (gpu.stream(), gpu.function(gpu.module(ADD_PTX), c"add_u32"));
        assert_eq!(
            gpu.launch(add, gpu.alloc(64), 16 + u32::from(!correct), 1, stream),
            0
        );
        assert_eq!(
            status!(gpu.cuStreamSynchronize(stream)),
            if correct { 0 } else { 700 }
        );
    });
}

#[test]
fn a_thread_needs_a_context() {
    twins(WrongContext, |gpu, correct| {
        let allocate = move || {
            if correct {
                gpu.enter(1);
            }
            status!(gpu.cuMemAlloc_v2(&mut 0, 16))
        };
        assert_eq!(std::thread::spawn(allocate).join().unwrap() == 0, correct);
    });
}

#[test]
fn an_event_is_recorded_in_its_own_context() {
    twins(WrongContext, |gpu, correct| {
        let event = gpu.event();
        gpu.enter((!correct).into());
        assert_eq!(
            status!(gpu.cuEventRecord(event, gpu.stream())) == 0,
            correct
        );
    });
}

#[test]
fn a_peer_copy_names_the_owning_contexts() {
    twins(WrongContext, |gpu, correct| {
        let (first, from) = (gpu.current(), gpu.alloc(16));
        let (second, to) = (gpu.enter(1), gpu.alloc(16));
        let owner = if correct { first } else { second };
        assert_eq!(
            status!(gpu.cuMemcpyPeerAsync(to, second, from, owner, 16, gpu.stream())) == 0,
            correct
        );
    });
}

#[test]
fn a_kernel_needs_access_to_peer_memory() {
    twins(WrongContext, |gpu, correct| {
        let (owner, memory) = (gpu.current(), gpu.alloc(4));
        gpu.enter(1);
        if correct {
            ok!(gpu.cuCtxEnablePeerAccess(owner, 0));
        }
        assert_eq!(
            gpu.launch(
                gpu.function(gpu.module(ADD_PTX), c"add_u32"),
                memory,
                1,
                1,
                gpu.stream()
            ),
            0
        );
    });
}

#[test]
fn a_host_function_makes_no_driver_call() {
    twins(CallFromCallback, |gpu, correct| {
        gpu.then(gpu.stream(), move || {
            _ = correct || status!(gpu.cuDeviceGetCount(&mut 0)) == 0
        });
    });
}

#[test]
fn a_kernel_makes_no_driver_call_and_does_not_panic() {
    for kind in [CallFromCallback, Panic] {
        twins_on("", kind, |machine, gpu, correct| {
            machine.register_kernel("add_u32", &[8, 4, 4], move |launch| {
                assert_eq!(
                    (launch.grid(), launch.block(), launch.u32(2)),
                    ([1; 3], [3, 1, 1], 9)
                );
                assert!(correct || (kind != Panic && status!(gpu.cuDeviceGetCount(&mut 0)) == 800));
            });
            assert_eq!(
                gpu.launch(
                    gpu.function(gpu.module(ADD_PTX), c"add_u32"),
                    0,
                    3,
                    9,
                    gpu.stream()
                ),
                0
            );
        });
    }
}

#[test]
fn a_capture_is_left_valid() {
    twins(Capture, |gpu, correct| {
        let (stream, mut graph) = (gpu.stream(), null_mut());
        ok!(gpu.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode(if correct { 2 } else { 0 })));
        status!(gpu.cuMemAlloc_v2(&mut 0, 16));
        assert_eq!(
            status!(gpu.cuStreamEndCapture(stream, &mut graph)) == 0,
            correct
        );
        assert!(!correct || status!(gpu.cuGraphDestroy(graph)) == 0);
    });
}

#[test]
fn a_copy_does_not_overlap_itself() {
    twins(InvalidArgument, |gpu, correct| {
        let memory = gpu.alloc(64);
        assert_eq!(
            status!(gpu.cuMemcpyAsync(memory + 31 + u64::from(correct), memory, 32, gpu.stream()))
                == 0,
            correct
        );
    });
}

#[test]
fn a_pitch_stays_within_the_limit() {
    twins_on("max_pitch=16", InvalidArgument, |_, gpu, correct| {
        let copy = copy_2d(
            (gpu.alloc(64), 16 + usize::from(!correct)),
            (gpu.alloc(64), 4),
            4,
            2,
        );
        assert_eq!(
            status!(gpu.cuMemcpy2DAsync_v2(&copy, gpu.stream())) == 0,
            correct
        );
    });
}

#[test]
fn an_unmodelled_call_fails_loudly_unless_hidden() {
    let (machine, gpu) = crate::start("");
    assert_eq!(status!(gpu.cuGraphCreate(&mut null_mut(), 0)), 801);
    let violations = machine.take_violations();
    assert!(
        violations[0].kind == NotModelled && violations[0].message.contains("cuGraphCreate"),
        "{violations:?}"
    );
    let (_machine, gpu) = crate::start("hide=cuGraphCreate");
    assert!(!gpu.0.is_available(cuda_sys_lazy::Function::cuGraphCreate));
}
