//! What a mover holds and shares: contexts, threads, pinned memory and streams.

use std::{ptr, thread};

use peer_dlpack::{DType, Device, Options, RouteChoice, Tensor};

use crate::common::*;

const STAGED: Way = (Place::Plain(0), Place::Plain(1), RouteChoice::Staged);

fn current_context(world: &World) -> usize {
    let mut current = ptr::null_mut();
    // SAFETY: `current` is a valid output.
    unsafe { world.cuda.driver().cuCtxGetCurrent(&mut current) }.unwrap();
    current as usize
}

#[test]
fn the_callers_context_is_left_as_it_was() {
    for current in [None, Some(0), Some(1)] {
        let world = World::new();
        let use_everything = || {
            let before = current_context(&world);
            assert_eq!(before == 0, current.is_none());
            for way @ (from, to, route) in WAYS {
                let src = (world.block(from, MIB, 1)).view(&View::new(DType::U32, &[999], &[2]));
                drop((world.mover.to(&src, to.device(), &blocking().route(route))).unwrap());
                world.assert_moves(way, RING_LEN);
                assert_eq!(current_context(&world), before, "{way:?}");
            }
            world
                .mover
                .warm_up(&[Device::Cuda(0), Device::Cuda(1)])
                .unwrap();
            world.mover.trim().unwrap();
            assert_eq!(current_context(&world), before);
        };
        match current {
            Some(gpu) => world.context(gpu).with_current(use_everything).unwrap(),
            None => use_everything(),
        }
    }
}

#[test]
fn a_gpu_that_no_move_uses_gets_no_context() {
    let world = World::simulated("devices=4");
    let (mover, active) = (&world.mover, || world.machine().live().active_devices);
    let mut tensor = Tensor::from_vec(pattern(MIB, 1));
    for (device, wanted) in [
        ("cpu", &[][..]),
        ("3", &[3]),
        ("1", &[1, 3]),
        ("cpu", &[1, 3]),
    ] {
        tensor = mover
            .to(&tensor, device.parse().unwrap(), &blocking())
            .unwrap();
        mover
            .route(Device::Cpu, Device::Cuda(0), &blocking())
            .unwrap();
        mover.trim().unwrap();
        assert_eq!(active(), wanted);
    }
    assert_same(tensor.as_slice().unwrap(), &pattern(MIB, 1), "the tour");
}

#[test]
fn host_moves_call_no_driver() {
    let world = World::simulated("");
    world.machine().clear_calls();
    world.assert_moves(WAYS[0], 3 * MIB);
    assert_eq!(world.machine().calls(), []);
}

fn many_threads_share(world: &World) {
    let work = |thread: usize| {
        let stream = world.new_stream(thread % 2);
        for round in 0..6 {
            let seed = thread * 100 + round;
            let bytes = pattern(1 + seed * 7919 % (1200 * KIB), seed as u64);
            let route = [RouteChoice::Auto, RouteChoice::Staged][round % 2];
            let options = match (thread + round) % 3 {
                0 => blocking().route(route),
                _ => blocking().route(route).on(&stream),
            };
            let mut tensor = Tensor::from_vec(bytes.clone());
            for device in [
                Device::Cuda(0),
                Device::Cuda(1),
                Device::Cuda(1),
                Device::Cpu,
            ] {
                tensor = world.mover.to(&tensor, device, &options).unwrap();
            }
            assert_same(tensor.as_slice().unwrap(), &bytes, (thread, round));
            match (thread, round % 3) {
                (0, 1) => world.mover.trim().unwrap(),
                (1, 1) => world.mover.clear_verdicts(),
                (2, 1) => (world.mover.set_pinned_limit(round * TINY_LIMIT)).unwrap(),
                _ => {}
            }
        }
    };
    thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || work(thread));
        }
    });
    world.mover.trim().unwrap();
    assert_eq!(world.mover.pinned_bytes(), 0);
}

#[test]
fn eight_threads_share_one_small_ring() {
    many_threads_share(&World::new().limited_to(TINY_LIMIT));
}

#[test]
#[ignore = "needs two GPUs"]
fn eight_threads_share_two_gpus() {
    many_threads_share(&World::with_two_gpus());
}

#[test]
fn any_number_of_copying_threads_is_exact() {
    let (world, bytes) = (World::new(), pattern(9 * MIB + 1, 1));
    for threads in [1, 2, 1000] {
        let mover = world.builder().threads(threads).build().unwrap();
        let mut tensor = Tensor::from_vec(bytes.clone());
        for device in [Device::Cpu, Device::Cuda(0), Device::Cpu] {
            tensor = mover.to(&tensor, device, &blocking()).unwrap();
        }
        assert_same(tensor.as_slice().unwrap(), &bytes, threads);
    }
}

/// More stalled streams than there are slots, so that moves must queue behind others.
#[test]
fn moves_on_many_streams_take_turns_in_few_slots() {
    const LEN: usize = 6 * TINY_SLOT;
    let world = World::new().limited_to(TINY_LIMIT).warm();
    let streams: Vec<_> = (0..20).map(|index| world.new_stream(index % 2)).collect();
    let tensor = |place, seed| world.tensor(place, &pattern(LEN, seed));
    let srcs: Vec<_> = (0..20).map(|seed| tensor(Place::Plain(0), seed)).collect();
    let late = Tensor::from_vec(pattern(RING_LEN, 98));
    for is_upload in [true, false] {
        let mut dsts: Vec<_> = (0..20).map(|_| tensor(Place::Plain(1), 99)).collect();
        let mut on_gpu = world.tensor(Place::Plain(0), &pattern(RING_LEN, 97));
        let stall = Stall::new(&streams[0]);
        for ((dst, src), stream) in dsts.iter_mut().zip(&srcs).zip(&streams) {
            stream.join(&streams[0]).unwrap();
            let options = Options::new().route(RouteChoice::Staged).on(stream);
            world.mover.copy(dst, src, &options).unwrap();
        }
        assert!(world.mover.pinned_bytes() <= TINY_LIMIT);
        stall.release_during(|| match is_upload {
            true => world.mover.copy(&mut on_gpu, &late, &blocking()).unwrap(),
            false => assert!(world.mover.to_vec::<u8>(&on_gpu).unwrap() == pattern(RING_LEN, 97)),
        });
        world.mover.synchronize().unwrap();
        let seed = 97 + u64::from(is_upload);
        assert_same(&world.peek(&on_gpu), &pattern(RING_LEN, seed), is_upload);
        for (dst, seed) in dsts.iter().zip(0..) {
            assert_same(&world.peek(dst), &pattern(LEN, seed), seed);
        }
    }
}

/// The first upload has returned, but its chunks are still in the slots that the second wants.
#[test]
fn an_upload_leaves_slots_alone_until_the_last_has_left_them() {
    let world = World::new().warm();
    let stream = world.new_stream(0);
    let srcs = [1, 2].map(|seed| Tensor::from_vec(pattern(RING_LEN, seed)));
    let upload = |src| {
        world
            .mover
            .to(src, Device::Cuda(0), &Options::new().on(&stream))
    };
    let copies = Stall::new(&stream).release_during(|| srcs.each_ref().map(upload));
    stream.synchronize().unwrap();
    for (copy, seed) in copies.into_iter().zip(1..) {
        assert_same(&world.peek(&copy.unwrap()), &pattern(RING_LEN, seed), seed);
    }
}

#[test]
fn pinned_memory_keeps_to_each_limit_and_a_trim_frees_it() {
    let world = World::new();
    assert_eq!(world.mover.pinned_bytes(), 0);
    for limit in [8 * MIB, TINY_LIMIT, 1_000_001] {
        world.mover.set_pinned_limit(limit).unwrap();
        assert_eq!(world.mover.pinned_limit(), limit);
        world
            .simulator()
            .inspect(|machine| machine.reset_pinned_peak());
        for way in [WAYS[1], WAYS[2], STAGED] {
            world.assert_moves(way, 2 * MIB);
            assert!((1..=limit).contains(&world.mover.pinned_bytes()));
        }
        if let Some(machine) = world.simulator() {
            assert!(machine.live().pinned_peak <= limit as u64);
        }
    }
    world.mover.trim().unwrap();
    assert_eq!(world.mover.pinned_bytes(), 0);
    if let Some(live) = world.simulator().map(|machine| machine.live()) {
        assert_eq!((live.pinned_bytes, live.allocations), (0, 0));
    }
    world.assert_moves(STAGED, MIB);
}

#[test]
fn after_a_warm_up_the_first_move_checks_pins_and_loads_nothing() {
    let world = World::simulated("").warm();
    for way @ (from, to, route) in WAYS {
        let (block, options) = (world.block(from, 8 * MIB, 1), blocking().route(route));
        for view in [View::bytes(8 * MIB), View::new(DType::U8, &[999], &[2])] {
            let dst = world.block(to, 8 * MIB, 2);
            world.machine().clear_calls();
            let mut dst = dst.view(&View::bytes(view.shape[0]));
            (world.mover.copy(&mut dst, &block.view(&view), &options)).unwrap();
            for call in world.machine().calls() {
                let is_set_up = matches!(
                    call.name,
                    "cuMemHostAlloc" | "cuMemAlloc" | "cuMemPoolCreate" | "cuDeviceCanAccessPeer"
                );
                let loads = ["cuModule", "cuStreamCreate"].map(|name| call.name.starts_with(name));
                assert!(!is_set_up && loads == [false; 2], "{way:?}: {}", call.name);
            }
        }
    }
}

#[test]
fn a_long_run_of_moves_holds_no_more_than_a_short_one() {
    let world = World::simulated("").limited_to(TINY_LIMIT);
    let (stream, src) = (
        world.new_stream(0),
        world.tensor(Place::Plain(0), &[1; 9000]),
    );
    let options = Options::new().route(RouteChoice::Staged).on(&stream);
    let [early, late] = [20, 300].map(|moves| {
        for _ in 0..moves {
            world.mover.to(&src, Device::Cuda(1), &options).unwrap();
            world.mover.synchronize().unwrap();
        }
        world.machine().live()
    });
    assert_eq!(
        (late.streams, late.allocations),
        (early.streams, early.allocations)
    );
    assert!(late.events <= early.events + 8, "{early:?} {late:?}");
}

#[test]
fn dropped_results_make_room_for_new_ones() {
    for spec in ["memory=5M", "memory=5M,pools=0"] {
        let world = World::simulated(spec);
        let (stream, src) = (
            world.new_stream(0),
            world.tensor(Place::Pinned, &pattern(2 * MIB, 1)),
        );
        let upload = || {
            world
                .mover
                .to(&src, Device::Cuda(0), &Options::new().on(&stream))
        };
        (0..8).for_each(|_| drop(upload().unwrap()));
        let held = [upload().unwrap(), upload().unwrap()];
        assert_refused(upload(), peer_dlpack::ErrorKind::OutOfMemory, &["GPU 0"]);
        stream.synchronize().unwrap();
        assert_same(&world.peek(&held[1]), &pattern(2 * MIB, 1), spec);
    }
}

#[test]
fn a_large_result_is_given_back_with_no_further_call() {
    let world = World::new();
    let src = Tensor::from_vec(vec![0_u8; 65 * MIB]);
    let result = world.mover.to(&src, Device::Cuda(0), &blocking()).unwrap();
    let address = result.address();
    drop(result);
    assert!(soon(|| world.cuda.pointer_info(address).unwrap().is_none()));
}

#[test]
fn small_uploads_queue_behind_a_stalled_stream_as_the_drivers_own_do() {
    let world = World::new().warm();
    let pairs = [1, 2, 3].map(|seed| {
        let host = world.block(Place::Pageable, RING_LEN, seed);
        (world.block(Place::Plain(0), RING_LEN, 0), host)
    });
    let stream = world.new_stream(0);
    let stall = Stall::new(&stream);
    for (dst, src) in &pairs {
        (world
            .mover
            .copy(&mut dst.whole(), &src.whole(), &blocking().on(&stream)))
        .unwrap();
    }
    stall.release();
    stream.synchronize().unwrap();
    pairs
        .iter()
        .for_each(|(dst, src)| assert_same(&dst.read(), &src.read(), "an upload"));
}
