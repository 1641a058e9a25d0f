//! Tensors that go while a graph is being captured.

use std::ptr;

use peer_dlpack::cuda_safe::sys::CUstreamCaptureMode;
use peer_dlpack::{Device, Handoff, Tensor};

use crate::common::*;

fn result_on(world: &World, gpu: usize) -> Tensor {
    let src = Tensor::from_vec(pattern(KIB, 1));
    (world.mover.to(&src, Device::Cuda(gpu), &blocking())).unwrap()
}

fn exported_on(world: &World, gpu: usize) -> Tensor {
    let result = result_on(world, gpu);
    let export = result.to_dlpack(Handoff::Wait).unwrap();
    // SAFETY: the export is ours, and its deleter runs once.
    unsafe { export.as_ref().deleter.unwrap()(export.as_ptr()) };
    result
}

fn held(world: &World) -> Vec<u64> {
    world.mover.trim().unwrap();
    world.machine().live().device_bytes
}

#[test]
fn results_and_another_gpus_exports_may_go_during_a_capture() {
    let world = World::simulated("").warm();
    let (stream, before) = (world.new_stream(0), held(&world));
    let tensors = [result_on(&world, 0), exported_on(&world, 1)];
    while_capturing(&stream, || {
        drop(tensors);
        world.let_work_run();
    });
    assert_eq!(held(&world), before);
}

#[test]
fn an_export_that_spoils_a_capture_is_still_freed() {
    let world = World::simulated("").warm();
    let (stream, before) = (world.new_stream(0), held(&world));
    let (exported, raw) = (exported_on(&world, 0), stream.as_raw().get());
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is alive.
    unsafe { world.cuda.driver().cuStreamBeginCapture_v2(raw, mode) }.unwrap();
    drop(exported);
    assert!(soon(|| !world.machine().violations().is_empty()));
    pause();
    // SAFETY: the stream is alive, and the output is valid.
    unsafe { (world.cuda.driver()).cuStreamEndCapture(raw, &mut ptr::null_mut()) }.unwrap_err();
    assert_eq!(held(&world), before);
    world.machine().take_violations();
}
