//! Moves beside work that is none of theirs: captures, busy streams and other moves.

use std::cell::Cell;
use std::thread;

use peer_dlpack::cuda_safe::Stream;
use peer_dlpack::{DType, Device, Options, RouteChoice, Tensor};

use crate::common::*;

#[test]
fn pinned_slices_move_while_another_thread_captures() {
    let world = World::new().warm();
    let mut tensor = world.tensor(Place::Plain(0), &pattern(KIB, 1));
    let mut pinned = world.context(0).alloc_pinned::<u8>(KIB).unwrap();
    let (slice, stream) = (pinned.write().unwrap(), world.new_stream(0));
    let round_trip = || {
        world.mover.download(slice, &tensor).unwrap();
        assert_same(slice, &pattern(KIB, 1), "downloaded");
        slice.fill(5);
        world.mover.upload(&mut tensor, slice).unwrap();
    };
    while_capturing(&stream, || {
        thread::scope(|scope| drop(scope.spawn(round_trip)))
    });
    assert_same(&world.peek(&tensor), &[5; KIB], "uploaded");
}

#[test]
fn first_moves_wait_for_no_unrelated_stream() {
    let world = World::new();
    let srcs: Vec<_> = (0..500).map(|i| Tensor::from_vec(vec![i; 25])).collect();
    let (block, stream) = (
        world.block(Place::Plain(0), MIB / 2, 1),
        world.new_stream(0),
    );
    let (gapped, stall) = (View::new(DType::U8, &[MIB / 4], &[2]), Stall::new(&stream));
    let there = world
        .mover
        .to_many(&srcs, Device::Cuda(0), &blocking())
        .unwrap();
    let back = world
        .mover
        .to_many(&there, Device::Cpu, &blocking())
        .unwrap();
    let packed = world.mover.to_vec::<u8>(&block.view(&gapped)).unwrap();
    stall.release();
    assert_eq!(back[499].as_slice::<i32>().unwrap(), [499; 25]);
    assert_same(&packed, &gapped.gathered(&pattern(MIB / 2, 1)), "strided");
}

/// Downloads behind a stall, and from its interrupt check, as a signal handler would, `depth` more.
fn download_nested(world: &World, src: &Tensor, depth: usize) {
    let stream = world.new_stream(0);
    let stall = Cell::new(Some(Stall::new(&stream)));
    let handler = || {
        if let Some(_stall) = stall.take().filter(|_| depth > 0) {
            download_nested(world, src, depth - 1);
        }
        false
    };
    let options = Options::new().on(&stream).interrupt(&handler);
    let moved = world.mover.to(src, Device::Cpu, &options).unwrap();
    assert_same(moved.as_slice().unwrap(), &pattern(RING_LEN, 1), depth);
    assert!(world.mover.pinned_bytes() <= TINY_LIMIT);
}

/// Each move takes at least a quarter of the slots, so the innermost find none.
#[test]
fn an_interrupt_check_may_move_tensors() {
    let world = World::simulated("").warm().limited_to(TINY_LIMIT);
    let src = world.tensor(Place::Plain(0), &pattern(RING_LEN, 1));
    download_nested(&world, &src, 5);
}

/// The stalled moves hold a stream each, and between them every slot.
#[test]
fn a_blocking_move_finishes_beside_any_number_of_stalled_ones() {
    for (count, limit) in [(16, 128 * MIB), (40, TINY_LIMIT)] {
        let world = World::simulated("").warm().limited_to(limit);
        let src = world.tensor(Place::Plain(0), &pattern(MIB, 1));
        let streams: Vec<_> = (0..count).map(|_| world.new_stream(0)).collect();
        let stalls: Vec<_> = streams.iter().map(|it| Stall::new(it)).collect();
        let small = world.tensor(Place::Plain(0), &pattern(8 * KIB, 2));
        let stage = |stream: &Stream| {
            let options = Options::new().route(RouteChoice::Staged).on(stream);
            world.mover.to(&small, Device::Cuda(0), &options).unwrap()
        };
        let results: Vec<_> = streams.iter().map(stage).collect();
        assert_same(&world.mover.to_vec(&src).unwrap(), &pattern(MIB, 1), count);
        world.assert_moves((Place::Plain(0), Place::Plain(1), RouteChoice::Staged), MIB);
        assert!(world.mover.pinned_bytes() <= limit);
        drop(stalls);
        for result in results {
            assert_same(
                &world.mover.to_vec(&result).unwrap(),
                &pattern(8 * KIB, 2),
                count,
            );
        }
    }
}
