//! Moves in order with the caller's streams, and with each other.

use peer_dlpack::cuda_safe::StreamRef;
use peer_dlpack::{Device, Options, RouteChoice, Tensor};

use crate::common::*;

const LEN: usize = RING_LEN;
/// The shorter one needs no ring.
const LENS: [usize; 2] = [100, LEN];

/// Runs the move while `stall` holds its stream, and lets go as late as the move allows.
fn behind(world: &World, stall: Stall, way: Way, call: impl FnOnce()) {
    if needs_host(way) {
        return stall.release_during(call);
    }
    call();
    world.let_work_run();
}

fn sources_written_late_arrive(world: &World, len: usize) {
    for way @ (from, to, route) in WAYS.into_iter().filter(|way| way.0 != Place::Pageable) {
        let stream = world.new_stream(from.gpu().unwrap_or(0));
        let late = world.block(Place::Plain(from.gpu().unwrap_or(0)), len, 1);
        let (src, dst) = (world.block(from, len, 2), world.block(to, len, 3));
        let stall = Stall::new(&stream);
        foreign_copy(&stream, &src, &late);
        let options = Options::new().route(route).on(&stream);
        behind(world, stall, way, || {
            (world.mover.copy(&mut dst.whole(), &src.whole(), &options)).unwrap()
        });
        stream.synchronize().unwrap();
        assert_same(&dst.read(), &late.read(), way);
    }
}

/// The caller reads the destination before and after the move, and overwrites the source after it.
fn both_streams_are_ordered_both_ways(world: &World, len: usize) {
    let on_streams = |way: &Way| way.0 != Place::Pageable && way.1 != Place::Pageable;
    for way @ (from, to, route) in WAYS.into_iter().filter(on_streams) {
        let [producer, consumer] = [from, to].map(|p| world.new_stream(p.gpu().unwrap_or(0)));
        let [before, after] = [2, 3].map(|seed| world.block(Place::Pinned, len, seed));
        let (src, dst) = (world.block(from, len, 4), world.block(to, len, 5));
        // A copy from host to host would wait for the stream.
        let held = world.block(Place::Plain(to.gpu().unwrap_or(0)), len, 6);
        let spoiler = world.block(Place::Plain(from.gpu().unwrap_or(0)), len, 7);
        let stall = Stall::new(&consumer);
        foreign_copy(&consumer, &held, &dst);
        foreign_copy(&consumer, &before, &held);
        let options = Options::new().route(route).on(&producer).on(&consumer);
        behind(world, stall, way, || {
            (world.mover.copy(&mut dst.whole(), &src.whole(), &options)).unwrap();
            foreign_copy(&producer, &src, &spoiler);
            foreign_copy(&consumer, &held, &dst);
            foreign_copy(&consumer, &after, &held);
        });
        producer.synchronize().unwrap();
        consumer.synchronize().unwrap();
        assert_same(&before.read(), &pattern(len, 5), (way, "before"));
        assert_same(&after.read(), &pattern(len, 4), (way, "after"));
    }
}

#[test]
fn a_move_follows_the_work_on_its_stream() {
    let world = World::new().warm();
    for len in LENS {
        sources_written_late_arrive(&world, len);
    }
}

#[test]
fn later_work_on_either_stream_follows_the_move() {
    let world = World::new().warm();
    for len in LENS {
        both_streams_are_ordered_both_ways(&world, len);
    }
}

#[test]
#[ignore = "needs two GPUs"]
fn streams_are_ordered_on_two_gpus() {
    let world = World::with_two_gpus().warm();
    for len in LENS {
        sources_written_late_arrive(&world, len);
        both_streams_are_ordered_both_ways(&world, len);
    }
}

#[test]
fn the_default_stream_orders_a_move_too() {
    let world = World::new().warm();
    let stream = world.context(0).default_stream();
    let late = world.block(Place::Pinned, LEN, 1);
    let src = world.block(Place::Plain(0), LEN, 2);
    let stall = Stall::new(&stream);
    foreign_copy(&stream, &src, &late);
    let options = Options::new().on(&stream);
    let copy = world.mover.to(&src.whole(), Device::Cuda(1), &options);
    stall.release();
    stream.synchronize().unwrap();
    assert_same(&world.peek(&copy.unwrap()), &late.read(), "the copy");
}

#[test]
fn a_pageable_source_may_change_as_soon_as_the_call_returns() {
    let world = World::new().warm();
    let stream = world.new_stream(0);
    for len in [100, 3 * MIB] {
        let mut src = Tensor::from_vec(pattern(len, 1));
        let mut dst = world.tensor(Place::Plain(0), &vec![0; len]);
        Stall::new(&stream).release_during(|| {
            (world
                .mover
                .copy(&mut dst, &src, &Options::new().on(&stream)))
            .unwrap();
            src.as_mut_slice::<u8>().unwrap().fill(0);
        });
        stream.synchronize().unwrap();
        assert_same(&world.peek(&dst), &pattern(len, 1), len);
    }
}

#[test]
fn a_source_that_is_pinned_past_its_start_follows_its_stream() {
    let world = World::new().warm();
    let stream = world.new_stream(0);
    for len in LENS {
        let (host, part) = (world.block(Place::Pageable, 3 * len, 1), View::bytes(len));
        let mut middle = host.view(&part.at(len));
        world.mover.pin(&mut middle).unwrap();
        let late = world.block(Place::Plain(0), len, 2);
        let dst = world.block(Place::Plain(0), 3 * len, 3);
        let (options, stall) = (Options::new().on(&stream), Stall::new(&stream));
        (world.mover.copy(&mut middle, &late.whole(), &options)).unwrap();
        // A batch, since the driver orders a small copy itself.
        let mut dsts = [dst.whole(), late.view(&View::bytes(1))];
        let srcs = [host.whole(), Tensor::from_vec(vec![0_u8])];
        stall.release_during(|| world.mover.copy_many(&mut dsts, &srcs, &options).unwrap());
        stream.synchronize().unwrap();
        assert_same(&dst.read()[len..2 * len], &pattern(len, 2), len);
    }
}

#[test]
fn a_blocking_move_on_a_stream_has_ended_on_return() {
    let world = World::new().warm();
    let stream = world.new_stream(0);
    let src = world.tensor(Place::Plain(0), &pattern(LEN, 1));
    let mut dst = world.tensor(Place::Pinned, &pattern(LEN, 2));
    Stall::new(&stream).release_during(|| {
        let options = Options::new().on(&stream).blocking();
        world.mover.copy(&mut dst, &src, &options).unwrap();
        assert_same(&world.peek(&dst), &pattern(LEN, 1), "on return");
    });
}

#[test]
fn pending_moves_chain_through_tensors_on_unrelated_streams() {
    use Place::*;
    let world = World::new().warm();
    let places = [Pinned, Plain(0), Pooled(0), Plain(1), Pooled(0), Pinned];
    let mut chain: Vec<_> = (places.into_iter().zip(1..))
        .map(|(place, seed)| world.tensor(place, &pattern(LEN, seed)))
        .collect();
    let streams = [0, 1, 0, 1, 0].map(|gpu| world.new_stream(gpu));
    let stall = Stall::new(&streams[0]);
    for (index, stream) in streams.iter().enumerate() {
        let route = [RouteChoice::Auto, RouteChoice::Staged][index % 2];
        let [src, dst] = chain.get_disjoint_mut([index, index + 1]).unwrap();
        let options = Options::new().route(route).on(stream);
        world.mover.copy(dst, src, &options).unwrap();
    }
    world.let_work_run();
    assert!(chain.iter().all(|tensor| !tensor.is_done().unwrap()));
    let last = stall.release_during(|| chain[5].as_slice::<u8>().unwrap().to_vec());
    assert_same(&last, &pattern(LEN, 1), "the end of the chain");
    assert!(chain.iter().all(|tensor| tensor.is_done().unwrap()));
}

/// Every route must wait for a pending write of its source, and for a pending read of its
/// destination.
#[test]
fn every_route_follows_the_moves_pending_on_its_tensors() {
    let world = World::new().warm();
    let stream = world.new_stream(0);
    let on_stream = Options::new().on(&stream);
    let mut ways = WAYS.to_vec();
    ways.push((Place::Pinned, Place::Pageable, RouteChoice::Auto));
    ways.push((Place::Pageable, Place::Pinned, RouteChoice::Auto));
    for way @ (from, to, route) in ways {
        for is_read in [false, true] {
            if needs_host(([from, to][usize::from(is_read)], Place::Pinned, route)) {
                continue;
            }
            let mut other = world.tensor(Place::Plain(0), &pattern(LEN, 1));
            let mut src = world.tensor(from, &pattern(LEN, 2));
            let mut dst = world.tensor(to, &pattern(LEN, 3));
            let stall = Stall::new(&stream);
            let (seeds, pending) = match is_read {
                true => ([3, 2], world.mover.copy(&mut other, &dst, &on_stream)),
                false => ([1, 1], world.mover.copy(&mut src, &other, &on_stream)),
            };
            pending.unwrap();
            let options = blocking().route(route);
            (stall.release_during(|| world.mover.copy(&mut dst, &src, &options))).unwrap();
            for (tensor, seed) in [&other, &dst].into_iter().zip(seeds) {
                assert_same(&world.peek(tensor), &pattern(LEN, seed), (way, is_read));
            }
        }
    }
}

#[test]
fn a_write_waits_for_every_pending_reader() {
    let world = World::new().warm();
    let mut src = world.tensor(Place::Pinned, &pattern(LEN, 1));
    let streams = [0, 0, 1].map(|gpu| world.new_stream(gpu));
    let stall = Stall::new(&streams[0]);
    let read = |stream: &StreamRef| {
        let options = Options::new().on(stream);
        world.mover.to(&src, Device::Cuda(0), &options).unwrap()
    };
    let copies = streams.each_ref().map(|stream| read(stream));
    stall.release_during(|| src.as_mut_slice::<u8>().unwrap().fill(0));
    for copy in copies {
        assert_same(&world.peek(&copy), &pattern(LEN, 1), "a reader");
    }
}
