//! Shared and mapped memory on machines that lie, lack features or fail.

use std::os::unix::net::UnixStream;

use peer_dlpack::Device::{Cpu, Cuda};
use peer_dlpack::cuda_safe::DeviceBuffer;
use peer_dlpack::cuda_safe::sys::CUresult;
use peer_dlpack::{DType, ErrorKind, Options, Result, RouteKind, Tensor};

use crate::PEER_MODES;
use crate::common::*;

const LEN: usize = 30_000;

/// Mapped memory that holds a pattern, and lets the other GPU in if `is_open` and it can.
fn mapped(world: &World, gpu: usize, is_open: bool, seed: u64) -> Tensor {
    let (context, stream) = (world.context(gpu), world.own_stream(gpu));
    let mut mapping = context
        .map::<u8>(&context.create_physical(LEN).unwrap())
        .unwrap();
    stream
        .upload(&mut mapping.slice_mut(..LEN).unwrap(), &pattern(LEN, seed))
        .unwrap();
    _ = is_open
        && mapping
            .set_accessors(&[world.context(1 - gpu).device()])
            .is_ok();
    let mut tensor = Tensor::from_device_buffer(DeviceBuffer::from(mapping), stream).unwrap();
    tensor.set_layout(&[LEN], &[1], 0).unwrap();
    tensor
}

#[test]
fn mapped_memory_moves_exactly_over_every_link() {
    for spec in PEER_MODES
        .into_iter()
        .chain(["peer=corrupt-one-way", "pool_peer=drop"])
    {
        let world = World::simulated(spec);
        for (from, is_open) in [(0, false), (1, false), (0, true), (1, true)] {
            let plain = |gpu, seed| world.tensor(Place::Plain(gpu), &pattern(LEN, seed));
            let mapped = |gpu, seed| mapped(&world, gpu, is_open, seed);
            let shared = |gpu, seed| world.mover.share(&plain(gpu, seed), &blocking()).unwrap();
            let kinds: [&dyn Fn(usize, u64) -> Tensor; 3] = [&plain, &mapped, &shared];
            for (src, dst) in kinds
                .iter()
                .flat_map(|src| kinds.iter().map(move |dst| (src, dst)))
            {
                let (src, mut dst) = (src(from, 1), dst(1 - from, 2));
                world.mover.copy(&mut dst, &src, &blocking()).unwrap();
                assert_same(&world.peek(&dst), &pattern(LEN, 1), (spec, from, is_open));
            }
        }
    }
}

#[test]
fn mapped_memory_goes_directly_only_after_a_proof_of_its_own() {
    for (spec, is_open, verdict) in [
        ("", false, None),
        ("", true, Some(RouteKind::Direct)),
        ("pool_peer=drop", true, Some(RouteKind::Staged)),
    ] {
        let world = World::simulated(spec);
        let (src, mut dst) = (
            world.tensor(Place::Plain(0), &pattern(LEN, 1)),
            mapped(&world, 1, is_open, 2),
        );
        world.mover.copy(&mut dst, &src, &blocking()).unwrap();
        let verdicts = world.mover.verdicts();
        assert_eq!(
            verdicts
                .iter()
                .find(|it| it.dst_mapped)
                .map(|it| it.route.kind),
            verdict
        );
        let calls = world.machine().calls();
        let last = calls
            .iter()
            .rfind(|it| it.name == "cuMemcpyPeerAsync")
            .unwrap();
        assert_eq!(
            last.args[0] == dst.address(),
            verdict == Some(RouteKind::Direct),
            "{spec}"
        );
    }
}

#[test]
fn a_gpu_is_found_by_its_uuid() {
    let (sender, (ours, theirs)) = (World::simulated(""), UnixStream::pair().unwrap());
    let tensors = [0, 1].map(|gpu| sender.tensor(Place::Plain(gpu), &pattern(LEN, gpu as u64)));
    let send = |tensors| sender.mover.send_many(&ours, tensors, &blocking()).unwrap();
    let swapped = World::simulated("visible=1+0");
    send(&tensors);
    let received = swapped.mover.recv(&theirs, &blocking()).unwrap();
    for (tensor, (gpu, seed)) in received.iter().zip([(1, 0), (0, 1)]) {
        assert_eq!(tensor.device(), Cuda(gpu));
        assert_same(&swapped.peek(tensor), &pattern(LEN, seed), gpu);
    }

    let (narrow, uuid) = (
        World::simulated("visible=1"),
        sender.cuda.device(0).unwrap().uuid().unwrap(),
    );
    send(&tensors);
    send(&tensors[1..]);
    let words = [&*uuid.to_string(), "CUDA_VISIBLE_DEVICES"];
    assert_refused(
        narrow.mover.recv(&theirs, &blocking()),
        ErrorKind::InvalidDevice,
        &words,
    );
    assert_eq!(
        narrow.mover.recv(&theirs, &blocking()).unwrap()[0].device(),
        Cuda(0)
    );
}

#[test]
fn a_gpu_that_cannot_share_says_so_and_the_host_still_can() {
    for (spec, word) in [
        ("vmm=none", "virtual memory"),
        ("vmm=private", "between processes"),
    ] {
        let world = World::simulated(spec);
        let empty = |device| world.mover.empty_shared(&[4], DType::U8, device);
        assert_refused(empty(Cuda(1)), ErrorKind::Unsupported, &["GPU 1", word]);
        empty(Cpu).unwrap();
    }
}

#[test]
fn shared_memory_is_given_back_and_runs_out_cleanly() {
    let world = World::simulated("memory=64M");
    for _ in 0..8 {
        let tensor = world
            .mover
            .empty_shared(&[40 * MIB], DType::U8, Cuda(0))
            .unwrap();
        let more = world.mover.empty_shared(&[40 * MIB], DType::U8, Cuda(0));
        assert_refused(more, ErrorKind::OutOfMemory, &["cuMemCreate"]);
        drop(tensor);
    }
    world.mover.synchronize().unwrap();
    assert_eq!(world.machine().live().device_bytes[0], 0);
}

#[test]
fn a_fault_in_the_sender_fails_the_received_tensor_and_what_is_copied_from_it() {
    // The sender's stream is on the tensor's GPU, and then on another that goes on after the fault.
    for stream_gpu in [0, 1] {
        let (sender, receiver) = (World::simulated("").warm(), World::simulated("").warm());
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (writing, sending) = (sender.new_stream(0), sender.new_stream(stream_gpu));
        let source = sender.tensor(Place::Plain(0), &pattern(LEN, 1));
        let mut shared = sender
            .mover
            .empty_shared(&[LEN], DType::U8, Cuda(0))
            .unwrap();
        let stall = Stall::new(&writing);
        sender
            .mover
            .copy(&mut shared, &source, &Options::new().on(&writing))
            .unwrap();
        for _ in 0..2 {
            sender
                .mover
                .send(&ours, &shared, &Options::new().on(&sending))
                .unwrap();
        }
        let (mover, stream) = (&receiver.mover, receiver.new_stream(0));
        let (queued, good) = (
            Options::new().on(&stream),
            receiver.tensor(Place::Plain(0), &pattern(LEN, 2)),
        );
        let both = [mover.recv(&theirs, &queued).unwrap().remove(0), good];
        let mut copies = mover.to_many(&both, Cuda(0), &queued).unwrap();

        sender
            .machine()
            .fault(0, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
        stream.synchronize().unwrap();
        let assert_lost = |result: Result<()>| {
            drop(assert_refused(
                result,
                ErrorKind::Disconnected,
                &["not valid"],
            ))
        };
        assert_lost(mover.recv(&theirs, &blocking()).map(drop));
        for tensor in [&both[0], &copies[0]] {
            assert_lost(tensor.wait());
            assert_lost(tensor.is_done().map(drop));
            assert_lost(mover.to_vec::<u8>(tensor).map(drop));
            assert_lost(mover.send(&theirs, tensor, &blocking()));
        }
        assert_eq!(mover.to_vec::<u8>(&copies[1]).unwrap(), pattern(LEN, 2));
        mover.copy(&mut copies[0], &both[1], &blocking()).unwrap();
        assert_eq!(mover.to_vec::<u8>(&copies[0]).unwrap(), pattern(LEN, 2));
        stall.release();
    }
}

#[test]
fn any_one_failed_call_gives_an_error_or_the_right_bytes() {
    let exchange = |[sender, receiver]: [&World; 2], source: &Tensor| -> Result<Vec<u8>> {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let sending = sender.mover.context(0)?.create_stream()?;
        let receiving = receiver.mover.context(0)?.create_stream()?;
        sender
            .mover
            .send(&ours, source, &Options::new().on(&sending))?;
        let received = receiver
            .mover
            .recv(&theirs, &Options::new().on(&receiving))?;
        receiver.mover.to_vec(&received[0])
    };
    for failing in [0, 1] {
        for nth in 1.. {
            let worlds = [(); 2].map(|()| World::simulated("delay=1ms"));
            let (pair, machine) = (worlds.each_ref(), worlds[failing].machine());
            let source = worlds[0].tensor(Place::Plain(0), &pattern(LEN, 1));
            machine.fail_nth(nth, CUresult::CUDA_ERROR_UNKNOWN);
            let (outcome, has_fired) = (exchange(pair, &source), machine.failure_fired());
            machine.clear_failures();
            outcome
                .inspect(|bytes| assert_same(bytes, &pattern(LEN, 1), nth))
                .map_or_else(|error| assert!(has_fired, "{error}"), drop);
            assert_same(&exchange(pair, &source).unwrap(), &pattern(LEN, 1), nth);
            if !has_fired {
                assert!(nth > 20);
                break;
            }
        }
    }
}
