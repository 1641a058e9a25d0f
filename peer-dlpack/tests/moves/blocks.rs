//! Blocks that lists of indices pick, and the pinning that serves them.

use peer_dlpack::{DType, Device, ErrorKind, RouteChoice, Tensor};

use crate::common::*;

/// Counts, runs and bytes that take each of the engines, the batch, the table and a kernel each.
const SHAPES: [[usize; 3]; 6] = [
    [1, 1, 5],
    [300, 1, 3],
    [40, 3, 48],
    [9, 1, 5000],
    [70, 2, 32 * KIB],
    [3, 20_000, 2],
];

#[test]
fn blocks_of_any_shape_take_every_way() {
    for world in [World::new(), World::new().warm()] {
        for (way, shape) in WAYS.iter().flat_map(|&way| SHAPES.map(|it| (way, it))) {
            let swap = Swap::new(&world, way, shape);
            swap.run(&world.mover, &blocking().route(way.2)).unwrap();
            swap.assert_done((way, shape));
        }
    }
}

#[test]
fn blocks_queue_behind_a_stalled_stream_and_outlive_their_tensors() {
    let world = World::new().warm();
    for &way in WAYS.iter().filter(|&&way| !needs_host(way)) {
        for shape in [SHAPES[1], SHAPES[4]] {
            let (swap, stream) = (Swap::new(&world, way, shape), world.new_stream(0));
            let options = blocking().route(way.2).on(&stream);
            // The first move between two kinds of memory waits for their proof.
            swap.run(&world.mover, &options.clone().blocking()).unwrap();
            swap.spoil();
            let stall = Stall::new(&stream);
            (0..2).for_each(|_| swap.run(&world.mover, &options).unwrap());
            stall.release();
            stream.synchronize().unwrap();
            swap.assert_done((way, shape));
        }
    }
}

#[test]
fn a_block_that_is_also_written_is_read_first() {
    let world = World::new();
    let (to, view) = ([0, 1, 2, 3, 4, 5], View::row_major(DType::U8, &[12, 100]));
    for place in [Place::Pageable, Place::Pinned, Place::Plain(0)] {
        for (from, shift) in [
            ([5, 0, 1, 2, 3, 4], 0),
            ([6, 7, 8, 9, 9, 9], 0),
            ([6; 6], 650),
        ] {
            let block = world.block(place, 2000, 1);
            let (before, mut expected) = (block.read(), block.read());
            for (to, from) in to.iter().zip(from) {
                expected[shift + to * 100..][..100].copy_from_slice(&before[from * 100..][..100]);
            }
            let (mut dst, src) = ([block.view(&view.clone().at(shift))], [block.view(&view)]);
            (world
                .mover
                .copy_blocks(&mut dst, &src, &to, &from, &blocking()))
            .unwrap();
            assert_same(&block.read(), &expected, (place, from));
        }
    }
}

#[test]
fn a_repeat_is_found_among_very_many_blocks() {
    let world = World::new();
    let [mut dst, src] = [0, 1].map(|it| [Tensor::from_vec(vec![it as u8; MIB])]);
    let copied =
        (world.mover).copy_blocks(&mut dst, &src, &[MIB - 1, 0, MIB - 1], &[0; 3], &blocking());
    assert_refused(copied, ErrorKind::InvalidArgument, &["more than once"]);
    assert!(!dst[0].as_slice::<u8>().unwrap().contains(&1));
}

#[test]
fn a_pinned_tensor_moves_without_blocking_and_may_go_at_once() {
    let world = World::new();
    let (mover, stream) = (&world.mover, world.new_stream(0));
    let mut host = Tensor::from_vec(pattern(RING_LEN, 1));
    let mut gpu = mover
        .empty(&[RING_LEN], DType::U8, Device::Cuda(0))
        .unwrap();
    let mut back = mover.empty_pinned(&[RING_LEN], DType::U8).unwrap();
    mover.pin(&mut host).unwrap();
    let (stall, options) = (
        Stall::new(&stream),
        blocking().route(RouteChoice::Auto).on(&stream),
    );
    mover.copy(&mut gpu, &host, &options).unwrap();
    mover.copy(&mut back, &gpu, &options).unwrap();
    drop(host);
    stall.release();
    world.cuda.reclaim().unwrap();
    assert_same(back.as_slice().unwrap(), &pattern(RING_LEN, 1), ());
    assert_refused(mover.pin(&mut gpu), ErrorKind::InvalidArgument, &["cuda:0"]);
}
