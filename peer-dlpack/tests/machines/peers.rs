//! Peer access that is missing, broken or someone else's.

use std::thread;
use std::time::{Duration, Instant};

use log::Level;
use peer_dlpack::RouteKind::{Direct, Staged};
use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::{DType, Device, ErrorKind, RouteChoice, Tensor};

use crate::PEER_MODES;
use crate::common::*;

const LEN: usize = 20_000;

fn way(src: usize, dst: usize) -> Way {
    (Place::Plain(src), Place::Plain(dst), RouteChoice::Auto)
}

fn access(world: &World) -> Vec<(usize, usize)> {
    world.machine().live().peer_access
}

/// Whether a move, whose checks have been made, goes by peer copies.
fn goes_direct(world: &World, way: Way) -> bool {
    world.machine().clear_calls();
    world.assert_moves(way, LEN);
    world.calls("cuMemcpyPeer") > 0
}

#[test]
fn the_first_copy_is_exact_and_the_route_says_why() {
    let (works, absent) = ((Direct, "exact"), (Staged, "no peer access"));
    let (corrupted, dropped) = ((Staged, "corrupted"), (Staged, "dropped"));
    for (spec, routes) in [
        ("peer=full", [works, works]),
        ("peer=none", [absent, absent]),
        ("peer=one-way", [absent, works]),
        ("peer=corrupt", [corrupted, corrupted]),
        ("peer=drop", [dropped, dropped]),
        ("peer=corrupt-one-way", [corrupted, works]),
        ("peer=corrupt,broken=always", [corrupted, corrupted]),
        ("peer=drop,broken=always", [dropped, dropped]),
    ] {
        for order in [[0, 1], [1, 0]] {
            let world = World::simulated(spec);
            for src in order {
                let ((kind, reason), dst) = (routes[src], 1 - src);
                world.assert_moves(way(src, dst), LEN);
                let route = world.route(src, dst);
                assert_eq!(route.kind, kind, "{spec}");
                assert!(route.reason.contains(reason), "{spec}: {}", route.reason);
                assert_eq!(goes_direct(&world, way(src, dst)), kind == Direct);
                assert_eq!(access(&world).contains(&(src, dst)), kind == Direct);
            }
        }
    }
}

#[test]
fn every_kind_of_memory_is_exact_on_every_machine() {
    let kinds = [Place::Plain, Place::Pooled, Place::Managed];
    let more = [
        "peer=corrupt-one-way",
        "pool_peer=drop",
        "pools=1,peer=drop,broken=always",
    ];
    for spec in PEER_MODES.into_iter().chain(more) {
        let world = World::simulated(spec);
        for (src, dst) in [(1, 0), (0, 1)] {
            for (from, to) in kinds.iter().flat_map(|from| kinds.map(|to| (from, to))) {
                world.assert_moves((from(src), to(dst), RouteChoice::Auto), LEN);
            }
            let mut tensor = Tensor::from_vec(pattern(LEN, 3));
            for gpu in [src, dst] {
                tensor = world
                    .mover
                    .to(&tensor, Device::Cuda(gpu), &blocking())
                    .unwrap();
            }
            assert_same(&world.peek(&tensor), &pattern(LEN, 3), spec);
        }
    }
}

#[test]
fn pool_memory_is_sent_directly_only_where_that_is_proved() {
    for (spec, is_proved) in [("", true), ("pool_peer=drop", false)] {
        let world = World::simulated(spec).warm();
        let pool = world.context(1).default_pool().unwrap();
        pool.set_accessors(&[world.context(0).device()]).unwrap();
        let (src, dst) = (
            world.block(Place::Plain(0), LEN, 1),
            world.block(Place::Pooled(1), LEN, 2),
        );
        world.machine().clear_calls();
        (world
            .mover
            .copy(&mut dst.whole(), &src.whole(), &blocking()))
        .unwrap();
        let calls = world.machine().calls();
        let mut sends = calls.iter().filter(|call| call.name == "cuMemcpyPeerAsync");
        assert_eq!(sends.any(|call| call.args[0] == dst.address), is_proved);
        assert_same(&dst.read(), &pattern(LEN, 1), spec);
        assert!(world.mover.verdicts().iter().any(|it| it.dst_pooled));
        for verdict in world.mover.verdicts() {
            assert_eq!(
                verdict.route.kind == Direct,
                is_proved || !verdict.dst_pooled
            );
        }
    }
}

#[test]
fn access_that_another_library_enabled_stays_on() {
    for spec in ["peer=corrupt", "peer=drop"] {
        let world = World::simulated(spec);
        world.context(0).enable_access_to(world.context(1)).unwrap();
        for (src, dst) in [(0, 1), (1, 0)] {
            world.assert_moves(way(src, dst), LEN);
            assert_eq!(world.route(src, dst).kind, Staged);
        }
        assert_eq!(access(&world), [(0, 1)]);
    }
}

#[test]
fn access_that_was_relied_on_is_never_disabled() {
    let world = World::simulated("");
    let mover = world.builder().build().unwrap();
    let gpus = [0, 1].map(|gpu| Device::Cuda(world.context(gpu).device().ordinal()));
    let check = || mover.route(gpus[0], gpus[1], &blocking()).unwrap().kind;
    assert_eq!(check(), Direct);
    mover.clear_verdicts();
    world.machine().skip_nth("cuMemcpyPeerAsync", 2);
    assert_eq!(check(), Staged);
    mover.trim().unwrap();
    drop(mover);
    assert_eq!(access(&world), [(0, 1)]);
}

#[test]
fn the_check_notices_the_loss_of_either_copy() {
    for copy in [1, 2] {
        let world = World::simulated("");
        world.machine().skip_nth("cuMemcpyPeerAsync", copy);
        assert_eq!(world.route(0, 1).kind, Staged);
    }
}

#[test]
fn each_answer_to_enabling_gives_its_route() {
    for (status, kind) in [205, 217, 711, 800, 801]
        .map(|it| (it, Staged))
        .into_iter()
        .chain([(704, Direct)])
    {
        let world = World::simulated(&format!("enable_peer={status}"));
        world.assert_moves(way(0, 1), LEN);
        let route = world.route(0, 1);
        assert_eq!(route.kind, kind);
        assert!(kind == Direct || route.reason.contains(&status.to_string()));
        world.mover.trim().unwrap();
        assert_eq!(world.calls("cuCtxEnablePeerAccess"), 1);
        assert_eq!(world.calls("cuCtxDisablePeerAccess"), 0);
    }
}

#[test]
fn each_question_names_the_accessing_device_first() {
    let world = World::simulated("peer=one-way");
    for (src, dst) in [(0, 1), (1, 0)] {
        world.machine().clear_calls();
        world.route(src, dst);
        let mut calls = world.machine().calls();
        calls.retain(|call| call.name == "cuDeviceCanAccessPeer");
        assert_eq!(calls.len(), 1);
        assert_eq!(calls[0].args[1..], [src as u64, dst as u64]);
    }
    assert_eq!(access(&world), [(1, 0)]);
}

#[test]
fn a_check_that_cannot_be_made_is_not_remembered() {
    for (call, status) in [
        ("cuMemAlloc", CUresult::CUDA_ERROR_OUT_OF_MEMORY),
        ("cuDeviceCanAccessPeer", CUresult::CUDA_ERROR_UNKNOWN),
        ("cuCtxEnablePeerAccess", CUresult::CUDA_ERROR_OUT_OF_MEMORY),
    ] {
        let world = World::simulated("");
        let [src, dst] = [0, 1].map(|gpu| world.block(Place::Plain(gpu), LEN, gpu as u64));
        world.machine().fail_always(call, status);
        let lines = logged(|| {
            (world
                .mover
                .copy(&mut dst.whole(), &src.whole(), &blocking()))
            .unwrap();
            let route = world.route(0, 1);
            assert_eq!(route.kind, Staged);
            assert!(route.reason.contains(call), "{}", route.reason);
        });
        assert_eq!(lines.len(), 1, "{lines:?}");
        assert_same(&dst.read(), &src.read(), call);
        assert_eq!((world.mover.verdicts(), access(&world)), (vec![], vec![]));
        world.machine().clear_failures();
        assert_eq!(world.route(0, 1).kind, Direct);
    }
}

#[test]
fn the_reason_for_staging_is_logged_once() {
    let levels = [None, Some(Level::Info), Some(Level::Info)];
    for (spec, level) in PEER_MODES
        .into_iter()
        .zip(levels.into_iter().chain([Some(Level::Warn); 2]))
    {
        let world = World::simulated(spec);
        let lines = logged(|| (0..3).for_each(|_| world.assert_moves(way(0, 1), LEN)));
        let line = format!("cuda:0 to cuda:1 is staged: {}", world.route(0, 1).reason);
        assert_eq!(lines, Vec::from_iter(level.map(|level| (level, line))));
    }
}

#[test]
fn threads_share_one_check_until_it_is_cleared() {
    let world = World::simulated("devices=3");
    for checks in [1, 2] {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(world.route(2, 1).kind, Direct));
            }
        });
        assert_eq!(world.calls("cuDeviceCanAccessPeer"), checks);
        let [verdict] = &world.mover.verdicts()[..] else {
            panic!("there should be one verdict");
        };
        assert_eq!(
            (verdict.src, verdict.dst, verdict.route.kind),
            (2, 1, Direct)
        );
        world.mover.clear_verdicts();
        assert_eq!(world.mover.verdicts(), []);
    }
}

#[test]
fn forcing_the_direct_route_is_an_error_where_it_does_not_work() {
    for spec in PEER_MODES {
        let world = World::simulated(spec);
        for view in [View::bytes(LEN), View::new(DType::U8, &[99], &[3])] {
            let [src, dst] = [0, 1].map(|gpu| world.block(Place::Plain(gpu), LEN, gpu as u64));
            let (mut wanted, options) = (dst.read(), blocking().route(RouteChoice::Direct));
            let moved = world
                .mover
                .copy(&mut dst.view(&view), &src.view(&view), &options);
            if spec == "peer=full" {
                moved.unwrap();
                wanted = view.filled(wanted, &view, &src.read());
            } else {
                let words = ["cuda:0 to cuda:1", &world.route(0, 1).reason];
                assert_refused(moved, ErrorKind::RouteImpossible, &words);
            }
            assert_same(&dst.read(), &wanted, spec);
        }
    }
}

#[test]
fn forcing_the_staged_route_asks_nothing_about_peers() {
    let world = World::simulated("");
    let staged = (Place::Plain(0), Place::Plain(1), RouteChoice::Staged);
    assert!(!goes_direct(&world, staged));
    assert_eq!(world.calls("cuDeviceCanAccessPeer"), 0);
}

#[test]
#[ignore = "needs two GPUs"]
fn a_healthy_check_is_quick_on_two_gpus() {
    let world = World::with_two_gpus();
    world.assert_moves((Place::Plain(0), Place::Plain(1), RouteChoice::Staged), LEN);
    let start = Instant::now();
    let (route, took) = (world.route(0, 1), start.elapsed());
    assert!(took < Duration::from_millis(50), "{took:?}: {route:?}");
    world.assert_moves(way(0, 1), LEN);
}
