//! Staging under pressure, on every kind of machine.

use std::time::{Duration, Instant};

use peer_dlpack::cuda_safe::{self, DeviceBuffer};
use peer_dlpack::{DType, Device, ErrorKind, Options, RouteChoice, Tensor};

use crate::PEER_MODES;
use crate::common::*;

fn overtakes_a_stalled_move(world: &World) {
    let streams = [0, 0].map(|gpu| world.new_stream(gpu));
    let srcs = [1, 2].map(|seed| world.tensor(Place::Plain(0), &pattern(MIB, seed)));
    let queue = |index: usize| {
        let options = Options::new()
            .route(RouteChoice::Staged)
            .on(&streams[index]);
        world
            .mover
            .to(&srcs[index], Device::Cuda(1), &options)
            .unwrap()
    };
    let stall = Stall::new(&streams[0]);
    // However many wait there, they must not take every slot or lane.
    let stalled: Vec<_> = (0..40).map(|_| queue(0)).collect();
    let free = queue(1);
    streams[1].synchronize().unwrap();
    assert_same(&world.peek(&free), &pattern(MIB, 2), "the second move");
    assert!(!stalled[0].is_done().unwrap());
    stall.release();
    streams[0].synchronize().unwrap();
    for copy in [&stalled[0], &stalled[39]] {
        assert_same(&world.peek(copy), &pattern(MIB, 1), "a stalled move");
    }
}

#[test]
fn a_staged_move_overtakes_one_on_a_stalled_stream() {
    overtakes_a_stalled_move(&World::new());
    for spec in &PEER_MODES[1..] {
        overtakes_a_stalled_move(&World::simulated(spec));
    }
}

/// Runs of one byte cost the simulator no memory. Their lengths fit no chunk, and real patterns
/// lie across the places where 32 bits would wrap.
fn moves_4_gib_and_a_byte(world: World, route: RouteChoice) {
    const LEN: usize = (4 << 30) + 1;
    const RUN: usize = 13 * 64 * KIB;
    const LIMIT: usize = 32 * MIB;
    let world = world.limited_to(LIMIT);
    let stream = world.own_stream(0);
    let mut source: DeviceBuffer<u8> = stream.alloc(LEN).unwrap();
    let runs = || {
        (0..LEN)
            .step_by(RUN)
            .map(|at| (at..LEN.min(at + RUN), (at / RUN % 199) as u8))
    };
    let is_patterned =
        |run: &std::ops::Range<usize>| [0, 1 << 31, 1 << 32].iter().any(|at| run.contains(at));
    for (run, byte) in runs() {
        let mut part = source.slice_mut(run.clone()).unwrap();
        match is_patterned(&run) {
            true => stream.upload(&mut part, &pattern(run.len(), byte.into())),
            false => stream.fill(&mut part, byte),
        }
        .unwrap();
    }
    let src = Tensor::from_device_buffer(source, stream).unwrap();
    let copy = world
        .mover
        .to(&src, Device::Cuda(1), &blocking().route(route));
    let copy = copy.unwrap();
    for (run, byte) in runs() {
        let got = world.read(copy.device(), copy.address() + run.start as u64, run.len());
        match is_patterned(&run) {
            true => assert_same(&got, &pattern(run.len(), byte.into()), run),
            false => assert!(
                got[0] == byte && got[1..] == got[..run.len() - 1],
                "{run:?}"
            ),
        }
    }
    assert!(world.mover.pinned_bytes() <= LIMIT);
    world.mover.trim().unwrap();
    assert_eq!(world.mover.pinned_bytes(), 0);
    if let Some(live) = world.simulator().map(|machine| machine.live()) {
        assert!(
            live.pinned_peak <= LIMIT as u64 && live.pinned_bytes == 0,
            "{live:?}"
        );
    }
}

#[test]
fn four_gib_and_a_byte_pass_through_32_mib() {
    moves_4_gib_and_a_byte(World::new(), RouteChoice::Staged);
}

#[test]
fn four_gib_and_a_byte_arrive_on_every_machine() {
    for spec in PEER_MODES {
        moves_4_gib_and_a_byte(World::simulated(spec), RouteChoice::Auto);
    }
}

#[test]
fn moves_work_when_pinning_fails_and_say_so_once() {
    for peer in PEER_MODES {
        // With room for two slots, pinned and pageable ones share a ring.
        for pinned in [0, 2 * TINY_SLOT] {
            let world = World::simulated(&format!("{peer},pinned={pinned}")).limited_to(TINY_LIMIT);
            let lines = logged(|| {
                for way in WAYS
                    .into_iter()
                    .filter(|w| w.0 != Place::Pinned && w.1 != Place::Pinned)
                {
                    world.assert_moves(way, RING_LEN);
                }
                let view = View::new(DType::U32, &[3000, 3], &[1, 3001]);
                let block = world.block(Place::Plain(0), 40_000, 1);
                let mut tensor = block.view(&view);
                for device in [Device::Cuda(1), Device::Cpu] {
                    tensor = world.mover.to(&tensor, device, &blocking()).unwrap();
                }
                assert_same(&world.peek(&tensor), &view.gathered(&block.read()), peer);
            });
            let about_pinning = lines.iter().filter(|(_, line)| line.contains("pinning"));
            assert_eq!(about_pinning.count(), 1, "{lines:?}");
        }
    }
}

#[test]
fn pinning_is_tried_again_after_it_has_failed() {
    let world = World::simulated("");
    let no_memory = cuda_safe::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    world.machine().fail_always("cuMemHostAlloc", no_memory);
    world.assert_moves(WAYS[10], MIB);
    assert_eq!(world.mover.pinned_bytes(), 0);
    world.machine().clear_failures();
    world.assert_moves(WAYS[10], MIB);
    assert!(world.mover.pinned_bytes() > 0);
}

#[test]
fn moves_work_on_gpus_without_pools() {
    for peer in PEER_MODES {
        let world = World::simulated(&format!("{peer},pools=0")).warm();
        let refused = world.context(0).create_pool().unwrap_err();
        assert_eq!(refused.kind(), cuda_safe::ErrorKind::Unsupported);
        let stream = world.new_stream(1);
        let mut tensor = Tensor::from_vec(pattern(MIB, 1));
        for device in ["0", "1", "1", "0", "cpu"] {
            let options = Options::new().on(&stream);
            tensor = world
                .mover
                .to(&tensor, device.parse().unwrap(), &options)
                .unwrap();
        }
        assert_same(tensor.as_slice().unwrap(), &pattern(MIB, 1), peer);
    }
}

#[test]
fn strided_tensors_take_no_driver_call_per_row() {
    let views = [
        View::new(DType::F32, &[1_000_000], &[2]),
        View::new(DType::F32, &[300, 200], &[1, 300]),
        // The first 50 of 128 positions of a cache of batch, head, position and feature.
        View::new(DType::BF16, &[4, 16, 50, 64], &[131_072, 8192, 64, 1]),
        View::new(DType::F32, &[2000, 30], &[0, 1]),
        View::new(DType::F32, &[2000, 30], &[1, 0]),
    ];
    let source = pattern(8_000_000, 1);
    let wanted = views.each_ref().map(|view| view.gathered(&source));
    for spec in PEER_MODES {
        let world = World::simulated(spec).warm();
        let mut ways = vec![(Place::Plain(0), Place::Plain(1))];
        match spec {
            "peer=full" => ways.push((Place::Plain(0), Place::Pageable)),
            "peer=none" => ways.push((Place::Pageable, Place::Plain(0))),
            _ => {}
        }
        for (from, to) in ways {
            let from = Block::holding(&world, from, &source);
            for (view, wanted) in views.iter().zip(&wanted) {
                let to = Block::new(&world, to, wanted.len());
                let mut dst = to.view(&View::row_major(view.dtype, &view.shape));
                world.machine().clear_calls();
                world
                    .mover
                    .copy(&mut dst, &from.view(view), &blocking())
                    .unwrap();
                let work = world.calls("cuMemcpy") + world.calls("cuLaunch");
                assert!(
                    work <= 50,
                    "{spec}: {work} copies and launches for {view:?}"
                );
                assert_same(&to.read(), wanted, (spec, view));
            }
        }
    }
}

#[test]
fn rows_farther_apart_than_the_largest_pitch_are_exact() {
    let world = World::simulated("peer=none,max_pitch=1000");
    let view = View::new(DType::U8, &[9, 300], &[1001, 1]);
    for way @ (from, to, route) in WAYS {
        let (src, dst) = (world.block(from, 9009, 1), world.block(to, 9009, 2));
        let (wanted, options) = (
            view.filled(dst.read(), &view, &src.read()),
            blocking().route(route),
        );
        (world
            .mover
            .copy(&mut dst.view(&view), &src.view(&view), &options))
        .unwrap();
        assert_same(&dst.read(), &wanted, way);
    }
}

#[test]
fn the_oldest_driver_takes_every_route() {
    let world = World::simulated("version=12.0");
    WAYS.into_iter()
        .for_each(|way| world.assert_moves(way, RING_LEN));
}

#[test]
fn a_move_that_cannot_be_captured_is_refused_before_any_check_of_peers() {
    for spec in PEER_MODES {
        let world = World::simulated(spec);
        let (stream, src) = (world.new_stream(0), world.tensor(Place::Plain(0), &[1; 9]));
        while_capturing(&stream, || {
            let moved = world.mover.to(
                &src,
                Device::Cuda(1),
                &Options::new().on(&stream).blocking(),
            );
            assert_refused(moved, ErrorKind::Capturing, &["captured", "blocking"]);
        });
        assert_eq!(world.mover.verdicts(), []);
    }
}

#[test]
fn releases_on_other_threads_leave_a_capture_valid() {
    let (world, drops) = (World::simulated(""), Drops::default());
    let [stream, captured] = [0, 0].map(|gpu| world.new_stream(gpu));
    let block = world.block(Place::Plain(0), 9, 1);
    let src = block.view_owning(&View::bytes(9), drops.token());
    let stall = Stall::new(&stream);
    let copy = world
        .mover
        .to(&src, Device::Cuda(0), &Options::new().on(&stream));
    while_capturing(&captured, || {
        drop((copy.unwrap(), src));
        stall.release();
        assert!(soon(|| drops.count() == 1));
    });
}

#[test]
fn a_small_blocking_move_does_not_sit_out_the_wait_for_a_slot() {
    const WAIT_FOR_SLOT: Duration = Duration::from_millis(250);
    let world = World::simulated("delay=0ms").limited_to(TINY_LIMIT).warm();
    let src = world.tensor(Place::Plain(0), &pattern(40 * KIB, 1));
    let streams: Vec<_> = (0..4).map(|_| world.new_stream(0)).collect();
    let stalls: Vec<_> = streams.iter().map(|it| Stall::new(it)).collect();
    for stream in &streams {
        let options = Options::new().route(RouteChoice::Staged).on(stream);
        world.mover.to(&src, Device::Cuda(0), &options).unwrap();
    }
    let is_quick = |_| {
        let start = Instant::now();
        assert_same(
            &world.mover.to_vec(&src).unwrap(),
            &pattern(40 * KIB, 1),
            "the download",
        );
        start.elapsed() < WAIT_FOR_SLOT
    };
    assert!((0..10).any(is_quick));
    drop(stalls);
}
