//! Proofs whose copy hangs, and proofs on GPUs that are only busy.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::{Device, Handoff, RouteChoice, RouteKind, Tensor};

use crate::common::*;

const LEN: usize = 20_000;
const ACROSS: Way = (Place::Plain(0), Place::Plain(1), RouteChoice::Auto);

#[test]
fn a_hung_copy_keeps_its_access_and_holds_up_no_call() {
    let world = World::simulated("peer=hang,deadlock=5s");
    world.machine().allow_leaks();
    world.assert_moves(ACROSS, LEN);
    let route = world.route(0, 1);
    assert_eq!(route.kind, RouteKind::Staged);
    assert!(route.reason.contains("did not finish"), "{}", route.reason);
    assert_eq!(world.machine().live().peer_access, [(0, 1)]);

    let host = Tensor::from_vec(pattern(LEN, 1));
    let result = world.mover.to(&host, Device::Cuda(0), &blocking()).unwrap();
    let (stream, dst) = (world.new_stream(0), world.block(Place::Pinned, LEN, 2));
    (world
        .mover
        .copy(&mut dst.whole(), &result, &blocking().on(&stream)))
    .unwrap();
    world.mover.synchronize().unwrap();
    assert_same(&dst.read(), &pattern(LEN, 1), "after synchronize");
    // SAFETY: the export is given up here.
    drop(unsafe { Tensor::from_dlpack(result.to_dlpack(Handoff::Wait).unwrap().as_ptr()) });
    drop(result);
    world.mover.trim().unwrap();
    world.mover.clear_verdicts();
    world.mover.warm_up(&[Device::Cuda(0)]).unwrap();
    world.assert_moves(ACROSS, LEN);
    assert_eq!(world.machine().violations(), []);
    // It ends the thread that watches the copy.
    (world.machine()).fault(0, CUresult::CUDA_ERROR_LAUNCH_TIMEOUT);
}

#[test]
fn a_copy_that_was_only_late_clears_its_name() {
    let world = World::simulated("");
    (world.machine()).fail_always("cuStreamQuery", CUresult::CUDA_ERROR_NOT_READY);
    assert_eq!(world.route(0, 1).kind, RouteKind::Staged);
    world.machine().clear_failures();
    assert!(soon(|| world.route(0, 1).kind == RouteKind::Direct));
}

/// Another library's wait, of which the layers below know nothing.
fn keep_busy<R>(world: &World, body: impl FnOnce(&dyn Fn()) -> R) -> R {
    let (stream, flag) = (world.new_stream(0), world.block(Place::Pinned, 4, 0));
    flag.write(0, &[0; 4]);
    // SAFETY: the stream and the flag outlive the wait, and the host only stores to it atomically.
    let word = unsafe {
        let wait = || {
            (world.cuda.driver()).cuStreamWaitValue32_v2(stream.as_raw().get(), flag.address, 1, 0)
        };
        world.context(0).with_current(wait).unwrap().unwrap();
        AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(flag.address as usize))
    };
    let result = body(&|| word.store(1, Ordering::SeqCst));
    stream.synchronize().unwrap();
    result
}

#[test]
fn many_proofs_wait_for_no_busy_gpu() {
    let world = World::simulated("devices=6");
    keep_busy(&world, |release| {
        for (src, dst) in (0..6).flat_map(|src| (0..6).map(move |dst| (src, dst))) {
            assert_ne!(
                world.route(src, dst).kind,
                RouteKind::Staged,
                "{src} to {dst}"
            );
        }
        release();
    });
}

#[test]
fn a_proof_that_a_busy_gpu_holds_up_is_no_verdict() {
    let world = World::simulated("deadlock=60s");
    keep_busy(&world, |release| {
        // So much that the proof's allocation first frees it, which waits for the GPU.
        drop(world.context(1).alloc_unpooled::<u8>(64 * MIB).unwrap());
        let route = world.route(0, 1);
        assert!(route.reason.contains("busy"), "{}", route.reason);
        assert_eq!(
            (route.kind, world.mover.verdicts()),
            (RouteKind::Staged, vec![])
        );
        release();
    });
    assert!(soon(|| world.route(0, 1).kind == RouteKind::Direct));
}

#[test]
fn a_copy_that_is_about_to_hang_holds_up_no_other_thread_or_mover() {
    let world = World::simulated("peer=hang,deadlock=5s");
    world.machine().allow_leaks();
    std::thread::scope(|scope| {
        scope.spawn(|| world.route(0, 1));
        assert!(soon(|| world.calls("cuMemcpyPeerAsync") == 2));
        world.mover.synchronize().unwrap();
    });
    let second = world.builder().build().unwrap();
    let route = second
        .route(Device::Cuda(0), Device::Cuda(1), &blocking())
        .unwrap();
    assert!(route.reason.contains("did not finish"), "{}", route.reason);
    assert_eq!(world.machine().violations(), []);
    (world.machine()).fault(0, CUresult::CUDA_ERROR_LAUNCH_TIMEOUT);
}
