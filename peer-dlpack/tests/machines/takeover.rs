//! Which of another library's copies we make in its place, on every kind of machine.

use log::Level;
use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::internal::Takeover::{self, Leave, Take};
use peer_dlpack::internal::{SMALLEST_TAKEN, takeover};
use peer_dlpack::{ErrorKind, Result, RouteChoice};

use crate::common::*;

const LEN: usize = 20_000;

fn decide(
    world: &World,
    [dst, src]: [&Block<'_>; 2],
    route: RouteChoice,
    is_capturing: bool,
) -> Result<Takeover> {
    let (devices, options) = (
        [dst, src].map(|it| it.place.device()),
        blocking().route(route),
    );
    let tensors = [&dst.whole(), &src.whole()];
    takeover(&world.mover, devices, Some(tensors), is_capturing, &options)
}

/// The decision, and what it would be during a capture. The copy is then made by whoever it names.
fn copy_as_decided(world: &World, from: Place, to: Place) -> [Takeover; 2] {
    let (src, dst) = (world.block(from, LEN, 1), world.block(to, LEN, 2));
    let decisions =
        [false, true].map(|it| decide(world, [&dst, &src], RouteChoice::Auto, it).unwrap());
    if decisions[0] == Take {
        world
            .mover
            .copy(&mut dst.whole(), &src.whole(), &blocking())
            .unwrap();
    } else {
        // As PyTorch does: peer access on where it can be, and a copy on the source's stream.
        let [sender, receiver] = [from, to].map(|it| it.gpu().unwrap());
        let _ = world
            .context(sender)
            .enable_access_to(world.context(receiver));
        let ends = [(receiver, &dst), (sender, &src)];
        let [target, source] = ends.map(|(gpu, block)| (world.context(gpu), block.address));
        // SAFETY: both blocks outlive the wait below.
        unsafe { world.own_stream(sender).copy_peer_raw(target, source, LEN) }.unwrap();
        world.own_stream(sender).synchronize().unwrap();
    }
    assert_same(&dst.read(), &pattern(LEN, 1), (from, to, decisions));
    decisions
}

#[test]
fn a_copy_between_gpus_is_left_only_where_the_librarys_own_is_right() {
    let (left, taken) = ([Leave, Leave], [Take, Take]);
    for (spec, by_sender) in [
        ("peer=full", [left, left]),
        ("peer=none", [left, left]),
        ("peer=one-way", [left, left]),
        ("enable_peer=801", [left, left]),
        ("enable_peer=704", [left, left]),
        ("pools=0", [left, left]),
        ("pool_peer=drop", [left, left]),
        ("peer=corrupt", [taken, taken]),
        ("peer=drop", [taken, taken]),
        ("peer=corrupt-one-way", [taken, left]),
        ("peer=corrupt,broken=always", [taken, taken]),
        ("peer=drop,broken=always", [taken, taken]),
    ] {
        let world = World::simulated(spec);
        for (src, expected) in by_sender.into_iter().enumerate() {
            for place in [Place::Plain, Place::Managed] {
                let decisions = copy_as_decided(&world, place(src), Place::Plain(1 - src));
                assert_eq!(decisions, expected, "{spec}, from {src}");
            }
        }
    }
}

#[test]
fn a_link_that_hangs_is_never_left_to_the_library() {
    let world = World::simulated("peer=hang,deadlock=5s");
    world.machine().allow_leaks();
    assert_eq!(
        copy_as_decided(&world, Place::Plain(0), Place::Plain(1)),
        [Take, Take]
    );
    // It ends the thread that watches the copy.
    (world.machine()).fault(0, CUresult::CUDA_ERROR_LAUNCH_TIMEOUT);
}

#[test]
fn a_link_that_cannot_be_proved_is_not_trusted() {
    let world = World::simulated("");
    (world.machine()).fail_always("cuMemcpyPeerAsync", CUresult::CUDA_ERROR_UNKNOWN);
    assert_eq!(
        copy_as_decided(&world, Place::Plain(0), Place::Plain(1)),
        [Take, Take]
    );
}

#[test]
fn pool_memory_needs_its_own_proof() {
    for (spec, is_open, expected) in [
        ("", true, [Leave, Leave]),
        ("pool_peer=drop", true, [Take, Take]),
        ("", false, [Take, Take]),
        ("pool_peer=drop", false, [Take, Take]),
    ] {
        let world = World::simulated(spec);
        if is_open {
            let pool = world.context(1).default_pool().unwrap();
            pool.set_accessors(&[world.context(0).device()]).unwrap();
        }
        let decisions = copy_as_decided(&world, Place::Plain(0), Place::Pooled(1));
        assert_eq!(decisions, expected, "{spec}, open: {is_open}");
    }
}

#[test]
fn a_forced_route_counts_only_between_gpus() {
    let world = World::simulated("peer=one-way");
    let [host, first, second] =
        [Place::Pageable, Place::Plain(0), Place::Plain(1)].map(|it| world.block(it, LEN, 1));
    let ask = |blocks, route| decide(&world, blocks, route, false);
    assert_eq!(ask([&first, &second], RouteChoice::Staged).unwrap(), Take);
    assert_eq!(world.machine().live().peer_access, []);
    assert_eq!(ask([&first, &second], RouteChoice::Direct).unwrap(), Leave);
    let impossible = ask([&second, &first], RouteChoice::Direct);
    assert_refused(impossible, ErrorKind::RouteImpossible, &["no direct route"]);
    assert_eq!(ask([&first, &host], RouteChoice::Staged).unwrap(), Leave);
}

#[test]
fn of_host_memory_only_much_of_the_pageable_kind_is_taken() {
    let world = World::simulated("devices=3");
    for place in [
        Place::Pageable,
        Place::Pinned,
        Place::Registered,
        Place::ManagedAsHost,
    ] {
        for len in [SMALLEST_TAKEN - 1, SMALLEST_TAKEN] {
            let (host, gpu) = (
                world.block(place, len, 1),
                world.block(Place::Plain(0), len, 2),
            );
            let is_taken = place == Place::Pageable && len == SMALLEST_TAKEN;
            for blocks in [[&gpu, &host], [&host, &gpu]] {
                let decisions =
                    [false, true].map(|it| decide(&world, blocks, RouteChoice::Auto, it).unwrap());
                assert_eq!(
                    decisions,
                    [if is_taken { Take } else { Leave }, Leave],
                    "{place:?}"
                );
            }
        }
    }
    assert_eq!(world.machine().live().active_devices, [0]);
}

#[test]
fn a_broken_link_is_reported_once_even_for_tensors_that_dlpack_cannot_describe() {
    let world = World::simulated("peer=corrupt");
    let devices = [Place::Plain(1).device(), Place::Plain(0).device()];
    let messages = logged(|| {
        for _ in 0..3 {
            assert_eq!(
                takeover(&world.mover, devices, None, false, &blocking()).unwrap(),
                Take
            );
        }
    });
    assert_eq!(
        messages
            .iter()
            .filter(|(level, _)| *level == Level::Warn)
            .count(),
        1
    );
}
