//! Memory lives as long as work needs it, and no longer.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use peer_dlpack::{Device, Handoff, Options, Tensor};

use crate::common::*;

const LEN: usize = RING_LEN;

#[test]
fn after_a_blocking_move_deleters_run_at_the_drop() {
    let world = World::new();
    for way @ (from, to, route) in WAYS {
        let drops = Drops::default();
        let [src, mut dst] = [from, to].map(|place| {
            (world.block(place, LEN, 1)).view_owning(&View::bytes(LEN), drops.token())
        });
        (world.mover.copy(&mut dst, &src, &blocking().route(route))).unwrap();
        assert_eq!(drops.count(), 0, "{way:?}");
        drop((src, dst));
        assert_eq!(drops.count(), 2, "{way:?}");
    }
}

#[test]
fn deleters_wait_for_a_pending_move_and_then_need_no_call() {
    let world = World::new().warm();
    let stream = world.new_stream(0);
    for way @ (from, to, route) in WAYS.into_iter().filter(|&way| !needs_host(way)) {
        let (drops, view) = (Drops::default(), View::bytes(LEN));
        let (from, to) = (world.block(from, LEN, 1), world.block(to, LEN, 2));
        let [src, mut dst] = [&from, &to].map(|block| block.view_owning(&view, drops.token()));
        let stall = Stall::new(&stream);
        let options = Options::new().route(route).on(&stream);
        world.mover.copy(&mut dst, &src, &options).unwrap();
        drop((src, dst));
        world.let_work_run();
        assert_eq!(drops.count(), 0, "{way:?}");
        stall.release();
        assert!(soon(|| drops.count() == 2), "{way:?}");
        assert_same(&to.read(), &pattern(LEN, 1), way);
    }
}

#[test]
fn a_stalled_stream_holds_up_no_other_deleter() {
    let world = World::new().warm();
    let streams = [0, 1].map(|gpu| world.new_stream(gpu));
    let blocks = [0, 1].map(|gpu| world.block(Place::Plain(gpu), LEN, 1));
    let drops = [Drops::default(), Drops::default()];
    let [first, second] = streams.each_ref().map(|stream| Stall::new(stream));
    for gpu in [0, 1] {
        let src = blocks[gpu].view_owning(&View::bytes(LEN), drops[gpu].token());
        let options = Options::new().on(&streams[gpu]);
        world.mover.to(&src, Device::Cuda(gpu), &options).unwrap();
    }
    second.release();
    assert!(soon(|| drops[1].count() == 1));
    assert_eq!(drops[0].count(), 0);
    first.release();
    world.mover.synchronize().unwrap();
    assert_eq!(drops[0].count(), 1, "`synchronize` waits for deleters");
}

#[test]
fn results_dropped_under_a_stalled_move_are_not_reused() {
    let world = World::new().warm();
    let (mover, stream) = (&world.mover, world.new_stream(0));
    let [ones, twos] = [1, 2].map(|seed| Tensor::from_vec(pattern(LEN, seed)));
    let mut end = world.tensor(Place::Pinned, &[0; LEN]);
    let first = mover.to(&ones, Device::Cuda(0), &blocking()).unwrap();
    let (stall, options) = (Stall::new(&stream), Options::new().on(&stream));
    let second = mover.to(&first, Device::Cuda(1), &options).unwrap();
    mover.copy(&mut end, &second, &options).unwrap();
    drop((first, second));
    let fill = |gpu| mover.to(&twos, Device::Cuda(gpu), &blocking()).unwrap();
    let newer = stall.release_during(|| [0, 1, 0, 1].map(fill));
    assert_same(end.as_slice().unwrap(), &pattern(LEN, 1), "the old data");
    for tensor in newer {
        assert_same(&world.peek(&tensor), &pattern(LEN, 2), "the new data");
    }
}

#[test]
fn an_exported_result_outlives_the_consumers_pending_work() {
    let world = World::new().warm();
    let (mover, consumer) = (&world.mover, world.new_stream(0));
    let [ones, twos] = [1, 2].map(|seed| Tensor::from_vec(pattern(LEN, seed)));
    let seen = world.block(Place::Pinned, LEN, 3);
    let result = mover.to(&ones, Device::Cuda(0), &blocking()).unwrap();
    let (address, exported) = (result.address(), result.to_dlpack(Handoff::Wait).unwrap());
    drop(result);
    let stall = Stall::new(&consumer);
    // SAFETY: the export is alive when the copy is queued, and its deleter runs once.
    unsafe {
        consumer.copy_raw(seen.address, address, LEN).unwrap();
        exported.as_ref().deleter.unwrap()(exported.as_ptr());
    }
    let newer = stall.release_during(|| mover.to(&twos, Device::Cuda(0), &blocking()));
    consumer.synchronize().unwrap();
    assert_same(&seen.read(), &pattern(LEN, 1), "what the consumer read");
    drop(newer);
    mover.trim().unwrap();
    assert_eq!(world.cuda.pointer_info(address).unwrap(), None);
}

#[test]
fn a_mover_may_be_dropped_with_moves_in_flight() {
    let world = World::new();
    let (stream, drops) = (world.new_stream(0), Drops::default());
    let mover = world.builder().build().unwrap();
    let block = world.block(Place::Plain(0), LEN, 1);
    let src = block.view_owning(&View::bytes(LEN), drops.token());
    let stall = Stall::new(&stream);
    let options = Options::new().route("staged".parse().unwrap()).on(&stream);
    let copy = mover.to(&src, Device::Cuda(1), &options).unwrap();
    drop((mover, src));
    stall.release();
    copy.wait().unwrap();
    assert_same(&world.peek(&copy), &pattern(LEN, 1), "the copy");
    assert!(soon(|| drops.count() == 1));
}

#[test]
fn forgetting_a_source_holds_up_neither_the_move_nor_the_destinations_deleter() {
    let world = World::new().warm();
    let (stream, drops) = (world.new_stream(0), Drops::default());
    let block = world.block(Place::Plain(0), LEN, 2);
    let mut dst = block.view_owning(&View::bytes(LEN), drops.token());
    let src = world.block(Place::Pinned, LEN, 1).whole();
    let (stall, options) = (Stall::new(&stream), Options::new().on(&stream));
    world.mover.copy(&mut dst, &src, &options).unwrap();
    mem::forget(src);
    drop(dst);
    world.let_work_run();
    assert_eq!(drops.count(), 0);
    stall.release();
    world.mover.synchronize().unwrap();
    assert_eq!(drops.count(), 1);
    assert_same(&block.read(), &pattern(LEN, 1), "the copy");
    world.simulator().inspect(|machine| machine.allow_leaks());
}

#[test]
fn a_deleter_may_use_the_mover() {
    struct Moves(peer_dlpack::Mover, Option<Token>);
    impl Drop for Moves {
        fn drop(&mut self) {
            let token = mem::ManuallyDrop::new(self.1.take());
            let src = Tensor::from_vec(vec![5_u8; LEN]);
            let copy = self.0.to(&src, Device::Cuda(0), &blocking()).unwrap();
            assert!(self.0.to_vec::<u8>(&copy).unwrap() == [5; LEN]);
            mem::ManuallyDrop::into_inner(token);
        }
    }
    let world = World::new();
    let (stream, drops) = (world.new_stream(0), Drops::default());
    let block = world.block(Place::Plain(0), LEN, 1);
    let owner = Moves(world.mover.clone(), Some(drops.token()));
    let src = block.view_owning(&View::bytes(LEN), owner);
    (world
        .mover
        .to(&src, Device::Cuda(0), &Options::new().on(&stream)))
    .unwrap();
    drop(src);
    assert!(soon(|| drops.count() == 1));
}

#[test]
fn tensors_with_one_owner_keep_it_until_the_last_move_of_any() {
    const HALF: usize = 4096;
    let world = World::new().warm();
    let (drops, stream) = (Drops::default(), world.new_stream(0));
    let block = world.block(Place::Plain(0), 2 * HALF, 1);
    let first = block.view_owning(&View::bytes(HALF), drops.token());
    let mut second =
        View::bytes(HALF)
            .at(HALF)
            .describe(first.address(), first.dl_device(), |tensor| {
                // SAFETY: the first tensor's owner holds the whole block.
                unsafe { first.with_same_owner(tensor, 0) }.unwrap()
            });
    assert!(
        second.set_layout(&[1], &[1], 0).is_err(),
        "that is the first tensor's byte"
    );

    let stall = Stall::new(&stream);
    let options = peer_dlpack::Options::new().on(&stream);
    let copies = world
        .mover
        .to_many(&[second, first], Place::Plain(0).device(), &options)
        .unwrap();
    world.let_work_run();
    assert_eq!(drops.count(), 0);
    stall.release();
    assert!(soon(|| drops.count() == 1));
    let arrived = [&copies[1], &copies[0]].map(|copy| world.mover.to_vec::<u8>(copy).unwrap());
    assert_same(&arrived.concat(), &block.read(), "both halves");
}

fn export_and_drop(tensor: Tensor) {
    let exported = tensor.to_dlpack(Handoff::Unordered).unwrap();
    // SAFETY: the export is given up here.
    drop((tensor, unsafe { Tensor::from_dlpack(exported.as_ptr()) }));
}

#[test]
fn synchronize_covers_the_release_of_any_exported_tensor() {
    let world = World::new();
    let stream = world.new_stream(0);
    for _ in 0..30 {
        // Neither mover has opened the buffer's context, and one has no driver either.
        for mover in [world.builder().build(), peer_dlpack::Mover::new()] {
            let buffer = stream.alloc_zeroed::<u8>(KIB).unwrap();
            export_and_drop(Tensor::from_device_buffer(buffer, &stream).unwrap());
            mover.unwrap().synchronize().unwrap();
            while_capturing(&stream, || {
                world.simulator().map_or((), |it| it.run_ready())
            });
        }
    }
}

#[test]
fn hundreds_of_moves_queue_behind_a_stalled_stream() {
    let world = World::new().warm();
    let (stream, src) = (
        world.new_stream(0),
        world.tensor(Place::Plain(0), &pattern(KIB, 1)),
    );
    let (stall, options) = (Stall::new(&stream), Options::new().on(&stream));
    let queue = |_| world.mover.to(&src, Device::Cuda(0), &options).unwrap();
    let results: Vec<_> = (0..300).map(queue).collect();
    stall.release();
    assert_same(
        &world.mover.to_vec(&results[299]).unwrap(),
        &pattern(KIB, 1),
        "the last",
    );
}

#[test]
fn an_allocation_on_a_full_gpu_waits_for_dropped_results() {
    let world = World::simulated("memory=64M").warm();
    let (stream, src) = (world.new_stream(0), Tensor::from_vec(pattern(30 * MIB, 1)));
    let to_gpu = || world.mover.to(&src, Device::Cuda(0), &blocking());
    let first = to_gpu().unwrap();
    let stall = Stall::new(&stream);
    export_and_drop(first);
    let second = stall.release_during(to_gpu).unwrap();
    assert_same(&world.peek(&second), &pattern(30 * MIB, 1), "the second");
    assert_refused(to_gpu(), peer_dlpack::ErrorKind::OutOfMemory, &[]);
}

#[test]
fn deleters_that_synchronize_do_not_nest() {
    struct Synchronizes(peer_dlpack::Mover, #[expect(dead_code)] Token);
    impl Drop for Synchronizes {
        fn drop(&mut self) {
            thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });
            assert_eq!(DEPTH.replace(1), 0);
            self.0.synchronize().unwrap();
            DEPTH.set(0);
            RETURNED.fetch_add(1, Ordering::SeqCst);
        }
    }
    static RETURNED: AtomicUsize = AtomicUsize::new(0);
    let world = World::new().warm();
    let (stream, drops) = (world.new_stream(0), Drops::default());
    let block = world.block(Place::Plain(0), KIB, 1);
    let stall = Stall::new(&stream);
    for _ in 0..20 {
        let owner = Synchronizes(world.mover.clone(), drops.token());
        let src = block.view_owning(&View::bytes(KIB), owner);
        (world
            .mover
            .to(&src, Device::Cuda(0), &Options::new().on(&stream)))
        .unwrap();
    }
    stall.release();
    assert!(soon(|| drops.count() == 20));
    assert_eq!(RETURNED.load(Ordering::SeqCst), 20);
}

#[test]
fn a_full_gpu_refuses_at_once_what_dropped_results_could_not_make_room_for() {
    let world = World::simulated("memory=64M");
    let to_gpu = |len| {
        (world.mover).to(
            &Tensor::from_vec(vec![1_u8; len]),
            Device::Cuda(0),
            &blocking(),
        )
    };
    let (_held, dropped) = (to_gpu(40 * MIB).unwrap(), to_gpu(4 * MIB).unwrap());
    let stream = world.new_stream(0);
    let (_stall, start) = (Stall::new(&stream), Instant::now());
    export_and_drop(dropped);
    assert_refused(to_gpu(36 * MIB), peer_dlpack::ErrorKind::OutOfMemory, &[]);
    assert!(start.elapsed().as_secs() < 4);
}

#[test]
fn a_result_that_is_dropped_in_a_host_function_is_freed() {
    let world = World::new();
    let (stream, src) = (world.new_stream(0), Tensor::from_vec(vec![1_u8; 65 * MIB]));
    let result = world.mover.to(&src, Device::Cuda(0), &blocking()).unwrap();
    let address = result.address();
    stream.host_function(move || drop(result)).unwrap();
    assert!(soon(|| world.cuda.pointer_info(address).unwrap().is_none()));
}

#[test]
fn streams_that_stalled_moves_needed_go_afterwards() {
    let world = World::simulated("");
    let src = world.tensor(Place::Plain(0), &pattern(RING_LEN, 1));
    let streams: Vec<_> = (0..30).map(|_| world.new_stream(0)).collect();
    let (stalls, before): (Vec<_>, _) = (
        streams.iter().map(|it| Stall::new(it)).collect(),
        world.machine().live().streams,
    );
    for stream in &streams {
        let options = Options::new().route("staged".parse().unwrap()).on(stream);
        world.mover.to(&src, Device::Cuda(0), &options).unwrap();
    }
    assert!(world.machine().live().streams >= before + 60);
    drop(stalls);
    world.mover.synchronize().unwrap();
    assert_eq!(world.machine().live().streams, before + 16);
}
