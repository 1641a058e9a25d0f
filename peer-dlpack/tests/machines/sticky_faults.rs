//! After a fault has ended a GPU's context, every waiter gets an error and none hangs.

use std::thread;

use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::{Device, ErrorKind, Handoff, Options, Result, Tensor};

use crate::common::*;

const LEN: usize = RING_LEN;

fn fault(world: &World, gpu: usize) {
    (world.machine()).fault(gpu, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
}

#[track_caller]
fn assert_faulted<T>(result: Result<T>, case: impl std::fmt::Debug) {
    let kind = result.map(drop).map_err(|error| error.kind());
    assert_eq!(kind, Err(ErrorKind::DeviceFault), "{case:?}");
}

/// Each way, with each GPU that it uses, on a machine of its own.
fn for_each_victim(test: impl Fn(&World, Way, usize) + Sync) {
    for way @ (from, to, _) in WAYS {
        let mut gpus = Vec::from_iter(from.gpu().into_iter().chain(to.gpu()));
        gpus.dedup();
        thread::scope(|scope| {
            for gpu in gpus {
                let test = &test;
                scope.spawn(move || {
                    let world = World::simulated("").limited_to(TINY_LIMIT);
                    world.assert_moves(way, LEN);
                    test(&world, way, gpu);
                });
            }
        });
    }
}

#[test]
fn a_move_after_a_fault_is_an_error() {
    for_each_victim(|world, way @ (from, to, route), gpu| {
        let (src, dst) = (world.block(from, LEN, 1), world.block(to, LEN, 2));
        fault(world, gpu);
        let options = blocking().route(route);
        let copied = world.mover.copy(&mut dst.whole(), &src.whole(), &options);
        assert_faulted(copied, (way, gpu));
        assert_faulted(
            world.mover.to(&src.whole(), to.device(), &options),
            (way, gpu),
        );
    });
}

/// The fault comes once the wait has stopped spinning. The stall outlasts it.
#[test]
fn a_fault_ends_a_blocked_move() {
    for_each_victim(|world, way @ (from, to, route), gpu| {
        let (stream, drops) = (world.new_stream(gpu), Drops::default());
        let [src, mut dst] = [from, to].map(|place| {
            (world.block(place, LEN, 1)).view_owning(&View::bytes(LEN), drops.token())
        });
        let stall = Stall::new(&stream);
        let options = Options::new().route(route).on(&stream).blocking();
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..3).for_each(|_| pause());
                fault(world, gpu);
            });
            assert_faulted(world.mover.copy(&mut dst, &src, &options), (way, gpu));
        });
        drop((src, dst, stall));
        assert!(soon(|| drops.count() == 2), "{way:?}");
    });
}

#[test]
fn every_waiter_on_a_pending_move_gets_the_fault() {
    for_each_victim(|world, way @ (from, to, route), gpu| {
        if needs_host(way) {
            return;
        }
        let (stream, drops) = (world.new_stream(0), Drops::default());
        let [src, mut dst] = [from, to].map(|place| {
            (world.block(place, LEN, 1)).view_owning(&View::bytes(LEN), drops.token())
        });
        let stall = Stall::new(&stream);
        let options = Options::new().route(route).on(&stream);
        world.mover.copy(&mut dst, &src, &options).unwrap();
        fault(world, gpu);
        stall.release();
        assert_faulted(dst.wait(), (way, gpu));
        assert_faulted(dst.is_done(), (way, gpu));
        assert_faulted(dst.to_dlpack(Handoff::Wait), (way, gpu));
        assert_faulted(world.mover.to_vec::<u8>(&dst), (way, gpu));
        assert_faulted(world.mover.synchronize(), (way, gpu));
        drop((src, dst));
        assert!(soon(|| drops.count() == 2), "{way:?}");
    });
}

/// The later moves run on a healthy GPU, but what they carry was never written.
#[test]
fn a_fault_reaches_the_end_of_a_chain_of_pending_moves() {
    for spec in ["peer=full", "peer=none"] {
        let world = World::simulated(spec).warm();
        let (mover, [first, second]) = (&world.mover, [0, 1].map(|gpu| world.new_stream(gpu)));
        let src = world.tensor(Place::Plain(0), &pattern(LEN, 1));
        let mut end = world.tensor(Place::Pinned, &pattern(LEN, 2));
        let stall = Stall::new(&first);
        let moved = mover.to(&src, Device::Cuda(1), &Options::new().on(&first));
        let later = Options::new().on(&second);
        let copied = mover.to(&moved.unwrap(), Device::Cuda(1), &later).unwrap();
        mover.copy(&mut end, &copied, &later).unwrap();
        fault(&world, 0);
        stall.release();
        assert_faulted(copied.wait(), spec);
        assert_faulted(end.as_slice::<u8>(), spec);
        assert_faulted(mover.to_vec::<u8>(&copied), spec);
    }
}

#[test]
fn the_other_gpu_keeps_working() {
    let world = World::simulated("").limited_to(TINY_LIMIT);
    let stream = world.new_stream(0);
    let src = world.tensor(Place::Plain(0), &pattern(LEN, 1));
    let stall = Stall::new(&stream);
    let options = Options::new().route("staged".parse().unwrap()).on(&stream);
    let lost = world.mover.to(&src, Device::Cuda(1), &options).unwrap();
    fault(&world, 1);
    stall.release();
    assert_faulted(lost.wait(), "the lost move");
    let mut tensor = Tensor::from_vec(pattern(LEN, 2));
    for device in [Device::Cuda(0), Device::Cuda(0), Device::Cpu] {
        tensor = world.mover.to(&tensor, device, &options).unwrap();
    }
    assert_same(tensor.as_slice().unwrap(), &pattern(LEN, 2), "on GPU 0");
}

/// The faulted move is over at once, but the healthy one that it followed is not.
#[test]
fn a_fault_frees_no_slot_that_another_gpus_move_still_needs() {
    let world = World::simulated("").warm();
    let (mover, stream) = (&world.mover, world.new_stream(1));
    let [ones, twos] = [1, 2].map(|seed| Tensor::from_vec(pattern(LEN, seed)));
    let doomed = world.tensor(Place::Plain(0), &pattern(LEN, 3));
    let (stall, options) = (Stall::new(&stream), Options::new().on(&stream));
    let healthy = mover.to(&ones, Device::Cuda(1), &options).unwrap();
    let staged = options.route("staged".parse().unwrap());
    let _lost = mover.to(&doomed, Device::Cuda(0), &staged).unwrap();
    fault(&world, 0);
    let later = mover.to(&twos, Device::Cuda(1), &blocking()).unwrap();
    stall.release();
    healthy.wait().unwrap();
    assert_same(&world.peek(&healthy), &pattern(LEN, 1), "the first upload");
    assert_same(&world.peek(&later), &pattern(LEN, 2), "the second");
}

#[test]
fn a_fault_frees_no_tensor_that_another_gpus_move_still_reads() {
    let world = World::simulated("").warm();
    let (mover, drops) = (&world.mover, Drops::default());
    let [doomed, healthy] = [0, 1].map(|gpu| world.new_stream(gpu));
    let mut shared =
        (world.block(Place::Pinned, LEN, 1)).view_owning(&View::bytes(LEN), drops.token());
    let src = world.tensor(Place::Plain(0), &pattern(LEN, 2));
    let stall = Stall::new(&healthy);
    let copy = mover.to(&shared, Device::Cuda(1), &Options::new().on(&healthy));
    (mover.copy(&mut shared, &src, &Options::new().on(&doomed))).unwrap();
    fault(&world, 0);
    drop(shared);
    world.let_work_run();
    assert_eq!(drops.count(), 0);
    stall.release();
    assert!(soon(|| drops.count() == 1));
    assert_same(&world.peek(&copy.unwrap()), &pattern(LEN, 1), "the copy");
}

#[test]
fn a_fault_leaves_no_copy_running_into_a_borrowed_slice() {
    let world = World::simulated("").warm();
    let (mover, stream) = (&world.mover, world.new_stream(1));
    let src = world.tensor(Place::Plain(0), &pattern(LEN, 1));
    let mut pinned = world.tensor(Place::Pinned, &pattern(LEN, 2));
    let (stall, options) = (Stall::new(&stream), Options::new().on(&stream));
    let moved = mover.to(&src, Device::Cuda(1), &options).unwrap();
    let copied = mover.to(&moved, Device::Cuda(1), &options).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            pause();
            fault(&world, 0);
        });
        let slice = pinned.as_mut_slice::<u8>().unwrap();
        assert_faulted(mover.download(slice, &copied), "the download");
    });
    stall.release();
    world.context(1).synchronize().unwrap();
    assert_same(pinned.as_slice().unwrap(), &pattern(LEN, 2), "the slice");
}

#[test]
fn every_fatal_status_ends_a_staged_move_and_frees_the_healthy_gpu() {
    for status in [214, 220, 226, 700, 702, 710, 714, 719, 721, 810, 911] {
        let world = World::simulated("peer=none");
        let (src, stream) = (
            world.tensor(Place::Plain(0), &pattern(LEN, 1)),
            world.new_stream(0),
        );
        let stall = Stall::new(&stream);
        let result = world
            .mover
            .to(&src, Device::Cuda(1), &Options::new().on(&stream))
            .unwrap();
        world.machine().fault(0, CUresult(status));
        assert_faulted(result.wait(), status);
        stall.release();
        drop((result, src));
        assert_faulted(world.mover.synchronize(), status);
        let machine_bytes = || world.machine().live().device_bytes[1];
        // The memory is back if the next result takes no more.
        let (before, host) = (machine_bytes(), Tensor::from_vec(pattern(LEN, 2)));
        let _next = world.mover.to(&host, Device::Cuda(1), &blocking()).unwrap();
        assert_eq!(machine_bytes(), before, "{status}");
    }
}
