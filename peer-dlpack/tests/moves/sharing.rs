//! Sharing, with both ends in this process. The Python tests and `all_to_all` use real processes.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use peer_dlpack::Device::{Cpu, Cuda};
use peer_dlpack::{DType, ErrorKind, Options, Tensor};

use crate::common::*;

const LEN: usize = 30_000;

#[test]
fn a_receiver_maps_the_senders_memory_and_keeps_it() {
    let (world, (ours, theirs)) = (World::new(), UnixStream::pair().unwrap());
    let mover = &world.mover;
    for place in [
        Place::Pageable,
        Place::Pinned,
        Place::Plain(0),
        Place::Pooled(0),
        Place::Managed(0),
    ] {
        let source = world.tensor(place, &pattern(LEN, 1));
        let shared = mover.share(&source, &blocking()).unwrap();
        assert_ne!(shared.address(), source.address());
        assert_eq!(
            mover.share(&shared, &blocking()).unwrap().address(),
            shared.address()
        );

        mover.send(&ours, &shared, &blocking()).unwrap();
        let mut received = mover.recv(&theirs, &blocking()).unwrap().remove(0);
        assert_eq!(received.device(), place.device());
        assert_same(&world.peek(&received), &pattern(LEN, 1), place);
        let written = Tensor::from_vec(pattern(LEN, 2));
        mover.copy(&mut received, &written, &blocking()).unwrap();
        assert_same(&world.peek(&shared), &pattern(LEN, 2), place);

        // Now only the descriptor in the socket holds the memory.
        mover.send(&ours, &received, &blocking()).unwrap();
        drop((shared, received));
        mover.synchronize().unwrap();
        let again = mover.recv(&theirs, &blocking()).unwrap();
        assert_same(&world.peek(&again[0]), &pattern(LEN, 2), place);
    }
}

#[test]
fn a_shared_tensor_keeps_any_layout_and_another_is_packed() {
    let (world, (ours, theirs)) = (World::new(), UnixDatagram::pair().unwrap());
    let mover = &world.mover;
    let layouts: [(&[usize], &[isize], usize); 6] = [
        (&[], &[], 5),
        (&[0, 3], &[3, 1], 0),
        (&[4, 6], &[1, 4], 0),
        (&[5, 3], &[-7, 2], 40),
        (&[3, 4], &[0, 1], 9),
        (&[1; 64], &[1; 64], 99),
    ];
    for device in [Cpu, Cuda(0)] {
        let mut tensors = Vec::new();
        for ((shape, strides, offset), is_shared) in
            layouts.iter().flat_map(|&it| [(it, true), (it, false)])
        {
            let host = Tensor::from_vec((0..100_u16).collect());
            let mut tensor = mover.to(&host, device, &blocking()).unwrap();
            if is_shared {
                tensor = mover.share(&tensor, &blocking()).unwrap();
            }
            tensor.set_layout(shape, strides, offset).unwrap();
            tensors.push((tensor, is_shared));
        }
        let (tensors, are_shared): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        mover.send_many(&ours, &tensors, &blocking()).unwrap();
        let received = mover.recv(&theirs, &blocking()).unwrap();
        assert_eq!(received.len(), tensors.len());
        for ((got, sent), is_shared) in received.iter().zip(&tensors).zip(are_shared) {
            let strides = if is_shared {
                sent.strides().to_vec()
            } else {
                sent.result_strides()
            };
            assert_eq!(
                (got.device(), got.shape(), got.strides()),
                (device, sent.shape(), &*strides)
            );
            assert_eq!(
                mover.to_vec::<u16>(got).unwrap(),
                mover.to_vec::<u16>(sent).unwrap()
            );
        }
    }
}

#[test]
fn shared_host_memory_gives_no_slice() {
    let (world, (ours, theirs)) = (World::new(), UnixStream::pair().unwrap());
    let made = world.mover.empty_shared(&[4], DType::U8, Cpu).unwrap();
    let copied = world
        .mover
        .share(&Tensor::from_vec(vec![1_u8]), &blocking())
        .unwrap();
    world.mover.send(&ours, &made, &blocking()).unwrap();
    let received = world.mover.recv(&theirs, &blocking()).unwrap().remove(0);
    for mut tensor in [made, copied, received] {
        assert_refused(
            tensor.as_slice::<u8>(),
            ErrorKind::InvalidArgument,
            &["shared", "to_vec"],
        );
        assert_refused(
            tensor.as_mut_slice::<u8>(),
            ErrorKind::InvalidArgument,
            &["shared"],
        );
    }
}

#[test]
fn a_copy_exposes_no_earlier_contents() {
    let world = World::new();
    for _ in 0..3 {
        let secret = world.tensor(Place::Plain(0), &vec![0xab; 2 * MIB]);
        drop(world.mover.share(&secret, &blocking()).unwrap());
        world.mover.synchronize().unwrap();
        let sources = [5, 3].map(|len| world.tensor(Place::Plain(0), &vec![1; len]));
        let shared = world.mover.share_many(&sources, &blocking()).unwrap();
        let mut expected = vec![0; 2 * MIB];
        expected[..5].fill(1);
        expected[256..259].fill(1);
        assert_same(
            &world.read(Cuda(0), shared[0].address(), 2 * MIB),
            &expected,
            (),
        );
    }
}

#[test]
fn with_streams_neither_side_waits_on_the_host() {
    let (world, (ours, theirs)) = (World::new().warm(), UnixStream::pair().unwrap());
    let (mover, sender, receiver) = (&world.mover, world.new_stream(0), world.new_stream(0));
    for (round, is_shared) in (1..).zip([true, false, true]) {
        let source = world.tensor(Place::Plain(0), &pattern(LEN, round));
        let [mut sent, mut forwarded, mut result] =
            [is_shared, true, false].map(|is_shared| match is_shared {
                true => mover.empty_shared(&[LEN], DType::U8, Cuda(0)).unwrap(),
                false => mover.empty(&[LEN], DType::U8, Cuda(0)).unwrap(),
            });
        let (sending, receiving) = (Options::new().on(&sender), Options::new().on(&receiver));
        let stall = Stall::new(&sender);
        mover.copy(&mut sent, &source, &sending).unwrap();
        mover.send(&ours, &sent, &sending).unwrap();
        let received = mover.recv(&theirs, &receiving).unwrap().remove(0);
        mover.copy(&mut result, &received, &receiving).unwrap();
        // What is sent on waits for the first sender too.
        mover.copy(&mut forwarded, &received, &receiving).unwrap();
        mover.send(&ours, &forwarded, &receiving).unwrap();
        world.let_work_run();
        assert!(!receiver.is_done().unwrap() && !received.is_done().unwrap());

        let last = stall.release_during(|| mover.recv(&theirs, &blocking()).unwrap());
        assert_same(&world.peek(&last[0]), &pattern(LEN, round), round);
        receiver.synchronize().unwrap();
        assert_same(&world.peek(&result), &pattern(LEN, round), round);
    }
}

#[test]
fn with_no_stream_a_send_waits_for_pending_moves() {
    let (world, (ours, theirs)) = (World::new().warm(), UnixStream::pair().unwrap());
    let (mover, stream) = (&world.mover, world.new_stream(0));
    let source = world.tensor(Place::Plain(0), &pattern(LEN, 1));
    let mut shared = mover.empty_shared(&[LEN], DType::U8, Cuda(0)).unwrap();
    let stall = Stall::new(&stream);
    mover
        .copy(&mut shared, &source, &Options::new().on(&stream))
        .unwrap();
    let interrupted = mover.send(&ours, &shared, &Options::new().interrupt(&|| true));
    assert_refused(interrupted, ErrorKind::Interrupted, &[]);
    stall.release_during(|| mover.send(&ours, &shared, &blocking()).unwrap());
    assert_same(
        &world.peek(&mover.recv(&theirs, &blocking()).unwrap()[0]),
        &pattern(LEN, 1),
        (),
    );
}

#[test]
fn a_socket_that_is_silent_closed_or_no_unix_one() {
    let (world, (ours, theirs)) = (World::new(), UnixStream::pair().unwrap());
    let (mover, tensor) = (&world.mover, Tensor::from_vec(vec![7_u8]));
    let interrupted = mover.recv(&theirs, &Options::new().interrupt(&|| true));
    assert_refused(interrupted, ErrorKind::Interrupted, &[]);
    theirs
        .set_read_timeout(Some(Duration::from_millis(5)))
        .unwrap();
    assert_refused(mover.recv(&theirs, &blocking()), ErrorKind::TimedOut, &[]);
    theirs.set_nonblocking(true).unwrap();
    assert_refused(mover.recv(&theirs, &blocking()), ErrorKind::WouldBlock, &[]);

    mover.send(&ours, &tensor, &blocking()).unwrap();
    drop(ours);
    assert_eq!(
        world.peek(&mover.recv(&theirs, &blocking()).unwrap()[0]),
        [7]
    );
    assert_refused(mover.recv(&theirs, &blocking()), ErrorKind::Closed, &[]);
    assert_refused(
        mover.send(&theirs, &tensor, &blocking()),
        ErrorKind::Disconnected,
        &[],
    );
    let pipe = std::io::pipe().unwrap();
    assert_refused(
        mover.send(&pipe.1, &tensor, &blocking()),
        ErrorKind::InvalidArgument,
        &["Unix"],
    );
}

#[test]
fn a_shared_empty_view_cannot_grow_back_over_private_memory() {
    let (world, mut private) = (World::new(), Tensor::from_vec(vec![1_u8; 4]));
    private.set_layout(&[0], &[1], 0).unwrap();
    let mut shared = world.mover.share(&private, &blocking()).unwrap();
    assert_refused(
        shared.set_layout(&[4], &[1], 0),
        ErrorKind::InvalidArgument,
        &["0 bytes"],
    );
}

#[test]
fn a_wait_for_the_senders_stream_that_is_given_up_ends_the_socket() {
    let world = World::new().warm();
    let (mover, stream) = (&world.mover, world.new_stream(0));
    let shared = mover.empty_shared(&[1], DType::U8, Cuda(0)).unwrap();
    let stall = Stall::new(&stream);
    for (timeout, kind) in [
        (Some(Duration::from_millis(5)), ErrorKind::TimedOut),
        (None, ErrorKind::Interrupted),
    ] {
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_read_timeout(timeout).unwrap();
        mover
            .send(&ours, &shared, &Options::new().on(&stream))
            .unwrap();
        mover
            .send(&ours, &shared, &Options::new().on(&stream))
            .unwrap();
        let should_stop = || timeout.is_none();
        assert_refused(
            mover.recv(&theirs, &Options::new().interrupt(&should_stop)),
            kind,
            &[],
        );
        assert_refused(mover.recv(&theirs, &blocking()), ErrorKind::Closed, &[]);
    }
    stall.release();
}
