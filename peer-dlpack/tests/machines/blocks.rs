//! Blocks on links that lie, on machines that lack features, and with calls that fail.

use peer_dlpack::RouteChoice::Auto;

use crate::PEER_MODES;
use crate::common::Place::*;
use crate::common::*;
use crate::failed_calls::{UNKNOWN, assert_no_violation, failing, for_every_n};

#[test]
fn blocks_are_exact_on_every_link_and_without_any_feature() {
    let others = [
        "peer=corrupt-one-way",
        "pool_peer=drop",
        "version=12.0",
        "version=12.8",
        "jit=0",
    ];
    for spec in PEER_MODES.into_iter().chain(others) {
        let world = World::simulated(spec);
        for way in WAYS.into_iter().chain([(Plain(1), Plain(0), Auto)]) {
            for shape in [[300, 1, 24], [5, 2, 32 * KIB], [1, 1, MIB]] {
                let swap = Swap::new(&world, way, shape);
                swap.run(&world.mover, &blocking().route(way.2)).unwrap();
                swap.assert_done((spec, way, shape));
            }
        }
    }
}

#[test]
fn short_blocks_take_one_launch_and_long_ones_a_few_batches() {
    let world = World::simulated("").warm();
    for (shape, launches, batches) in [([3000, 1, 64], 1, 0), ([100, 1, 32 * KIB], 0, 2)] {
        let swap = Swap::new(&world, (Plain(0), Pinned, Auto), shape);
        let counts = || ["cuLaunch", "cuMemcpyBatch", "cuMemcpyAsync"].map(|it| world.calls(it));
        let before = counts();
        swap.run(&world.mover, &blocking()).unwrap();
        assert_eq!(
            counts(),
            [before[0] + launches, before[1] + batches, before[2]]
        );
    }
}

#[test]
fn any_call_of_a_copy_of_blocks_may_fail() {
    let world = World::simulated("").warm();
    for way in WAYS.into_iter().skip(1) {
        for shape in [[6, 2, 24], [3, 1, 32 * KIB]] {
            let (swap, stream) = (Swap::new(&world, way, shape), world.own_stream(1));
            let options = blocking().route(way.2).on(stream);
            for_every_n(|n| {
                swap.spoil();
                let run = || swap.run(&world.mover, &options);
                let (copied, has_fired) = failing(&world, (n, UNKNOWN), run);
                if copied.is_none() {
                    world.mover.synchronize().unwrap();
                    run().unwrap();
                }
                stream.synchronize().unwrap();
                swap.assert_done((way, shape, n));
                world.mover.synchronize().unwrap();
                assert_no_violation(&world, (way, shape, n));
                has_fired
            });
        }
    }
}
