//! GPUs with no free memory, no kernels or no pools.

use std::slice;

use log::Level;
use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::{DType, Device, RouteChoice, Tensor};

use crate::common::*;

const LEN: usize = 6000;

/// Moves a list of dense tensors, and strided ones both ways round, after `starve`.
fn assert_all_move(world: &World, starve: impl FnOnce()) {
    let dense: Vec<_> = (0..30)
        .map(|index| View::bytes(100).at(200 * index))
        .collect();
    let (flat, gapped) = (View::bytes(LEN / 2), View::new(DType::U8, &[LEN / 2], &[2]));
    let reversed = View::new(DType::U8, &[LEN / 2], &[-1]).at(LEN - 1);
    let moves = [
        (&dense[..], &dense[..]),
        (slice::from_ref(&gapped), slice::from_ref(&flat)),
        (slice::from_ref(&flat), slice::from_ref(&gapped)),
        (slice::from_ref(&reversed), slice::from_ref(&flat)),
    ];
    let blocks = WAYS.map(|(from, to, _)| (world.block(from, LEN, 1), world.block(to, LEN, 2)));
    starve();
    for (way @ (.., route), (src, dst)) in WAYS.into_iter().zip(&blocks) {
        for (from, to) in moves {
            let mut wanted = dst.read();
            let mut dsts: Vec<_> = to.iter().map(|view| dst.view(view)).collect();
            let srcs: Vec<_> = from.iter().map(|view| src.view(view)).collect();
            let moved = world
                .mover
                .copy_many(&mut dsts, &srcs, &blocking().route(route));
            moved.unwrap_or_else(|error| panic!("{way:?}: {error}"));
            for (from, to) in from.iter().zip(to) {
                wanted = to.filled(wanted, from, &pattern(LEN, 1));
            }
            assert_same(&dst.read(), &wanted, way);
        }
    }
}

#[test]
fn a_full_gpu_still_moves_everything() {
    // The test's own two streams are all that fit.
    let world = World::simulated("memory=512K,streams=2");
    assert_all_move(&world, || ());
    world
        .mover
        .warm_up(&[Device::Cuda(0), Device::Cuda(1)])
        .unwrap();
    assert_all_move(&world, || ());
}

#[test]
fn a_gpu_that_fills_up_after_its_proof_and_a_trim_does_too() {
    let world = World::simulated("").warm();
    world.mover.trim().unwrap();
    assert_all_move(&world, || {
        (world.machine()).fail_always("cuMemAlloc", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    });
}

#[test]
fn overlapping_tensors_on_a_full_gpu_go_through_the_host() {
    let world = World::simulated("memory=8K");
    let block = world.block(Place::Plain(0), LEN, 1);
    let [mut dst, src] = [1, 0].map(|offset| block.view(&View::bytes(LEN - 1).at(offset)));
    world.mover.copy(&mut dst, &src, &blocking()).unwrap();
    assert_same(&block.read()[1..], &pattern(LEN, 1)[..LEN - 1], "shifted");
}

#[test]
fn a_driver_that_loads_no_ptx_is_done_without_and_reported_once() {
    for status in [218, 221, 222, 223] {
        let world = World::simulated("peer=none");
        world
            .machine()
            .fail_always("cuModuleLoadData", CUresult(status));
        let mut lines = logged(|| {
            world.mover.warm_up(&[Device::Cuda(0)]).unwrap();
            world.mover.warm_up(&[Device::Cuda(0)]).unwrap();
        });
        lines.retain(|(level, line)| *level == Level::Warn && line.contains("without kernels"));
        assert_eq!(lines.len(), 1, "{status}");
        assert!(!lines[0].1.contains("kernel log"), "{lines:?}");
        assert_all_move(&world, || ());
    }
}

#[test]
fn results_need_no_pool_call() {
    let world = World::simulated("");
    for call in [
        "cuMemPoolCreate",
        "cuMemAllocAsync",
        "cuMemAllocFromPoolAsync",
        "cuMemFreeAsync",
    ] {
        (world.machine()).fail_always(call, CUresult::CUDA_ERROR_NOT_SUPPORTED);
    }
    let host = Tensor::from_vec(pattern(LEN, 1));
    let first = world.mover.to(&host, Device::Cuda(0), &blocking()).unwrap();
    let direct = blocking().route(RouteChoice::Direct);
    let second = world.mover.to(&first, Device::Cuda(1), &direct).unwrap();
    assert_same(&world.peek(&second), &pattern(LEN, 1), "with no pools");
    drop((first, second));
    world.mover.trim().unwrap();
    assert_eq!(world.machine().live().device_bytes, [0, 0]);
}

#[test]
fn kernels_are_loaded_once_the_copy_engines_have_cost_enough() {
    // With no batches, each tensor is a driver call.
    let world = World::simulated("version=12.4");
    let srcs: Vec<_> = (0..2000).map(|i| Tensor::from_vec(vec![i; 25])).collect();
    let loads_after_a_move = |_| {
        world
            .mover
            .to_many(&srcs, Device::Cuda(0), &blocking())
            .unwrap();
        world.calls("cuModuleLoadData")
    };
    assert_eq!([(); 6].map(loads_after_a_move), [0, 0, 0, 0, 1, 1]);
}

#[test]
fn the_kernels_are_for_the_oldest_gpu_that_cuda_12_supports() {
    assert!(include_str!("../../kernels/pack.ptx").contains("\n.target sm_50\n"));
}

#[test]
fn the_copy_engines_never_fill_a_streams_queue_with_one_tensor() {
    let world = World::simulated("");
    let block = world.block(Place::Plain(0), 90 * 90 * 90, 1);
    let view = View::new(DType::U8, &[45; 3], &[16_200, 180, 2]);
    world.machine().clear_calls();
    world
        .mover
        .to(&block.view(&view), Device::Cuda(0), &blocking())
        .unwrap();
    assert_eq!(
        (world.calls("cuMemcpy"), world.calls("cuLaunchKernel")),
        (0, 1)
    );
}
