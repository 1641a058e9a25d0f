//! Failing the Nth driver call, for every N. The machine itself reports a leak, a double free or a
//! slot that is reused early.

use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::{DType, Device, Mover, Options, Result, Tensor};

use crate::common::*;

pub const UNKNOWN: CUresult = CUresult::CUDA_ERROR_UNKNOWN;
const NO_MEMORY: CUresult = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
const GPUS: [Device; 2] = [Device::Cuda(0), Device::Cuda(1)];

/// Runs `attempt` for N = 1, 2, ... until it says that the Nth call never came.
pub fn for_every_n(mut attempt: impl FnMut(usize) -> bool) {
    let calls = (1..).take_while(|&n| attempt(n)).count();
    assert!(calls > 0);
}

/// The result of `call` with its Nth driver call failing, and whether that call came.
#[track_caller]
pub fn failing<T>(
    world: &World,
    (n, status): (usize, CUresult),
    call: impl FnOnce() -> Result<T>,
) -> (Option<T>, bool) {
    world.machine().fail_nth(n, status);
    let result = call();
    world.machine().clear_failures();
    if let Err(error) = &result {
        let cause = error.cuda_error().and_then(|below| below.status());
        assert_eq!(cause, Some(status), "call {n}: {error}");
        assert!(
            error.to_string().contains(status.name().unwrap()),
            "{error}"
        );
    }
    (result.ok(), world.machine().failure_fired())
}

#[track_caller]
pub fn assert_no_violation(world: &World, case: impl std::fmt::Debug) {
    assert_eq!(world.machine().take_violations(), [], "{case:?}");
}

/// A move with a failing call, and at once another through the same slots, lanes and tensor.
fn fail_a_move(
    world: &World,
    mover: &Mover,
    way: Way,
    view: &View,
    on_stream: bool,
    failure: (usize, CUresult),
) -> bool {
    let (from, to, route) = way;
    let case = (way, view, on_stream, failure);
    let len = view.shape[0] * view.strides[0] as usize * view.element_bits() / 8;
    let (drops, stream) = (Drops::default(), world.own_stream(1));
    let [first, second] = [1, 2].map(|seed| world.block(from, len, seed));
    let options = blocking().route(route);
    let options = if on_stream {
        options.on(stream)
    } else {
        options
    };
    let src = first.view_owning(view, drops.token());
    let target = world.block(to, len, 3);
    let mut dst = target.view_owning(view, drops.token());

    let (moved, has_fired) = failing(world, failure, || mover.copy(&mut dst, &src, &options));
    if moved.is_some() {
        stream.synchronize().unwrap();
        assert_same(
            &view.gathered(&target.read()),
            &view.gathered(&first.read()),
            case,
        );
    }
    drop((src, first));
    (mover.copy(&mut dst, &second.view(view), &blocking().route(route))).unwrap();
    assert_same(
        &view.gathered(&target.read()),
        &view.gathered(&second.read()),
        case,
    );
    drop(dst);
    assert!(soon(|| drops.count() == 2), "{case:?}");
    assert_no_violation(world, case);
    has_fired
}

/// Slots of 32 KiB, which a few hundred KiB circle.
fn small_ring(spec: &str) -> World {
    World::simulated(spec).limited_to(512 * KIB)
}

fn fail_warm_moves(view: &View) {
    let world = small_ring("").warm();
    for way in &WAYS[1..] {
        for on_stream in [false, true] {
            for_every_n(|n| fail_a_move(&world, &world.mover, *way, view, on_stream, (n, UNKNOWN)));
        }
    }
}

#[test]
fn any_call_of_a_small_move_may_fail() {
    fail_warm_moves(&View::bytes(99));
}

#[test]
fn any_call_of_a_strided_move_may_fail() {
    fail_warm_moves(&View::new(DType::U32, &[20], &[2]));
}

#[test]
fn any_call_of_a_move_that_circles_its_ring_may_fail() {
    let world = small_ring("").warm();
    for way in [WAYS[1], WAYS[2], WAYS[10]] {
        let view = View::new(DType::new(1, 64, 1000), &[70], &[2]);
        for_every_n(|n| fail_a_move(&world, &world.mover, way, &view, true, (n, UNKNOWN)));
    }
}

#[test]
fn any_call_of_a_relay_of_several_chunks_may_fail() {
    let world = World::simulated("").warm();
    let view = View::new(DType::new(1, 64, 8192), &[20], &[1]);
    for_every_n(|n| fail_a_move(&world, &world.mover, WAYS[7], &view, true, (n, UNKNOWN)));
}

/// The first move also makes lanes, slots, scratch memory and kernels, and checks peer access.
fn fail_first_moves(spec: &str, way: Way, status: CUresult) {
    let (world, view) = (World::simulated(spec), View::new(DType::U32, &[20], &[2]));
    for_every_n(|n| {
        let mover = world.builder().pinned_limit(TINY_LIMIT).build().unwrap();
        let has_fired = fail_a_move(&world, &mover, way, &view, false, (n, status));
        mover.trim().unwrap();
        has_fired
    });
}

#[test]
fn any_call_of_a_first_move_may_fail() {
    for status in [UNKNOWN, NO_MEMORY] {
        for way in [WAYS[1], WAYS[2], WAYS[3], WAYS[5], WAYS[10]] {
            fail_first_moves("", way, status);
        }
    }
}

#[test]
fn any_call_of_a_check_of_broken_peers_may_fail() {
    fail_first_moves("peer=corrupt", WAYS[6], UNKNOWN);
}

#[test]
fn any_call_of_a_batch_into_new_tensors_may_fail() {
    for spec in ["peer=none", "peer=none,pools=0"] {
        let world = small_ring(spec);
        let srcs: Vec<_> = (0..6)
            .map(|i| Tensor::from_vec(pattern(100 + i, 1)))
            .collect();
        let stream = world.new_stream(0);
        let tour = || {
            let first = world
                .mover
                .to_many(&srcs, GPUS[0], &Options::new().on(&stream))?;
            let second = world
                .mover
                .to_many(&first, GPUS[1], &Options::new().on(&stream))?;
            drop(first);
            world.mover.to_many(&second, Device::Cpu, &blocking())
        };
        tour().unwrap();
        for_every_n(|n| {
            world.mover.synchronize().unwrap();
            let (copies, has_fired) = failing(&world, (n, UNKNOWN), tour);
            for copies in copies.into_iter().chain([tour().unwrap()]) {
                assert_eq!(copies.len(), srcs.len());
                for (copy, src) in copies.iter().zip(&srcs) {
                    assert_eq!(
                        copy.as_slice::<u8>().unwrap(),
                        src.as_slice::<u8>().unwrap()
                    );
                }
            }
            assert_no_violation(&world, (spec, n));
            has_fired
        });
    }
}

/// From opening the contexts to closing them, with a check of pool memory in between.
#[test]
fn any_call_in_the_life_of_a_mover_may_fail() {
    for_every_n(|n| {
        let world = World::simulated("");
        let mover = world.builder().pinned_limit(TINY_LIMIT).build().unwrap();
        let tour = || {
            let first = mover.to(&Tensor::from_vec(vec![7_u8; 9]), GPUS[0], &blocking())?;
            mover.to_vec::<u8>(&mover.to(&first, GPUS[1], &blocking())?)
        };
        let (bytes, has_fired) = failing(&world, (n, UNKNOWN), || {
            let bytes = tour()?;
            mover.trim().map(|()| bytes)
        });
        assert_eq!(bytes.map_or_else(tour, Ok).unwrap(), [7; 9], "call {n}");
        mover.synchronize().unwrap();
        drop(mover);
        assert_no_violation(&world, n);
        has_fired
    });
}

#[test]
fn any_call_of_a_warm_up_may_fail() {
    for_every_n(|n| {
        let world = World::simulated("peer=none").limited_to(TINY_LIMIT);
        let (_, has_fired) = failing(&world, (n, UNKNOWN), || world.mover.warm_up(&GPUS));
        world.warm().assert_moves(WAYS[6], 9 * TINY_SLOT);
        has_fired
    });
}

#[test]
fn any_call_of_making_and_exporting_a_tensor_may_fail() {
    let world = World::simulated("");
    let [stream, consumer] = [0, 0].map(|gpu| world.new_stream(gpu));
    for_every_n(|n| {
        let mut buffer = stream.alloc::<u8>(9).unwrap();
        let mut pinned = world.context(0).alloc_pinned::<u8>(9).unwrap();
        stream.fill(&mut buffer, 7).unwrap();
        stream.copy(&mut pinned, &buffer).unwrap();
        let (tensors, has_fired) = failing(&world, (n, UNKNOWN), || {
            let tensor = Tensor::from_device_buffer(buffer, &consumer)?;
            let exported = tensor.to_dlpack(peer_dlpack::Handoff::Stream(&stream))?;
            // SAFETY: the export is given up here.
            unsafe { Tensor::from_dlpack(exported.as_ptr()) }?;
            Ok([tensor, Tensor::from_pinned(pinned)?])
        });
        for tensor in tensors.iter().flatten() {
            assert_eq!(world.mover.to_vec::<u8>(tensor).unwrap(), [7; 9]);
        }
        drop(tensors);
        assert!(soon(|| world.machine().live().device_bytes[0] == 0));
        assert_no_violation(&world, n);
        has_fired
    });
}

/// The slice is the caller's again when the call returns, whatever it returns.
#[test]
fn a_borrowed_slice_is_not_left_in_flight_when_queries_keep_failing() {
    let world = World::simulated("delay=5s");
    let src = world.tensor(Place::Plain(0), &[7; 99]);
    let mut pinned = world.context(0).alloc_pinned::<u8>(99).unwrap();
    world.machine().fail_always("cuEventQuery", UNKNOWN);
    let downloaded = world.mover.download(pinned.write().unwrap(), &src);
    world.machine().clear_failures();
    assert_eq!(world.machine().live().pending, 0);
    assert_refused(
        downloaded,
        peer_dlpack::ErrorKind::Driver,
        &["cuEventQuery"],
    );
    assert_eq!(pinned.read().unwrap(), [7; 99]);
}

#[test]
fn a_borrowed_slice_is_not_left_in_flight_when_every_wait_on_its_event_fails() {
    let world = World::simulated("delay=5s");
    let mut tensor = world.tensor(Place::Plain(0), &[7; 99]);
    let mut pinned = world.context(0).alloc_pinned::<u8>(99).unwrap();
    let slice = pinned.write().unwrap();
    for call in ["cuEventQuery", "cuEventSynchronize"] {
        world.machine().fail_always(call, UNKNOWN);
    }
    world.mover.download(slice, &tensor).unwrap_err();
    assert_eq!((world.machine().live().pending, &*slice), (0, &[7; 99][..]));
    world.machine().clear_failures();
    tensor.wait().unwrap();
    for call in ["cuEventQuery", "cuEventSynchronize"] {
        world.machine().fail_always(call, UNKNOWN);
    }
    world.mover.upload(&mut tensor, slice).unwrap_err();
    assert_eq!(world.machine().live().pending, 0);
    world.machine().clear_failures();
}
