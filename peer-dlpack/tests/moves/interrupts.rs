//! Giving up on a long move.

use std::cell::Cell;

use peer_dlpack::{ErrorKind, Options, Tensor};

use crate::common::*;

#[test]
fn an_interrupt_ends_the_wait_on_every_route_and_frees_nothing_early() {
    let world = World::new().limited_to(TINY_LIMIT).warm();
    let stream = world.new_stream(0);
    // The larger has more chunks than a stalled stream's queue takes.
    for len in [1000, 2000 * TINY_SLOT] {
        for way @ (from, to, route) in WAYS {
            let (drops, view) = (Drops::default(), View::bytes(len));
            let (from, to) = (world.block(from, len, 1), world.block(to, len, 2));
            let [src, mut dst] = [&from, &to].map(|block| block.view_owning(&view, drops.token()));
            let stall = Stall::new(&stream);
            let options = Options::new().route(route).on(&stream).blocking();
            let moved = (world.mover).copy(&mut dst, &src, &options.interrupt(&|| true));
            assert_refused(moved, ErrorKind::Interrupted, &["interrupted"]);
            let has_pending_work = !dst.is_done().unwrap();
            drop((src, dst));
            assert!(has_pending_work || needs_host(way), "{way:?}");
            assert_eq!(drops.count(), if has_pending_work { 0 } else { 2 });
            stall.release();
            assert!(soon(|| drops.count() == 2), "{way:?}");
            world.assert_moves(way, 20 * TINY_SLOT);
        }
    }
}

#[test]
fn a_check_that_panics_is_an_interrupt_and_frees_nothing_early() {
    let world = World::new().warm();
    let (stream, drops, view) = (world.new_stream(0), Drops::default(), View::bytes(MIB));
    let blocks = [Place::Pinned, Place::Plain(0)].map(|place| world.block(place, MIB, 1));
    let [src, mut dst] = (blocks.each_ref()).map(|block| block.view_owning(&view, drops.token()));
    let stall = Stall::new(&stream);
    let options = Options::new().on(&stream).blocking();
    let options = options.interrupt(&|| panic!("on purpose"));
    let moved = world.mover.copy(&mut dst, &src, &options);
    assert_refused(moved, ErrorKind::Interrupted, &["panicked"]);
    drop((src, dst));
    assert_eq!(drops.count(), 0);
    stall.release();
    assert!(soon(|| drops.count() == 2));
}

#[test]
fn a_check_that_says_no_is_asked_now_and_then_and_changes_nothing() {
    let world = World::new().limited_to(TINY_LIMIT).warm();
    let (stream, asked) = (world.new_stream(0), Cell::new(0));
    let should_stop = || asked.replace(asked.get() + 1) == usize::MAX;
    let src = world.block(Place::Plain(0), MIB, 1);
    let dst = world.block(Place::Plain(1), MIB, 2);
    let options = Options::new().route("staged".parse().unwrap());
    let options = options.on(&stream).blocking().interrupt(&should_stop);
    let stall = Stall::new(&stream);
    let start = std::time::Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..4).for_each(|_| pause());
            stall.release();
        });
        (world.mover.copy(&mut dst.whole(), &src.whole(), &options)).unwrap();
    });
    let most = start.elapsed().as_millis() as usize / 10;
    assert!((1..=most).contains(&asked.get()), "{}", asked.get());
    assert_same(&dst.read(), &src.read(), "the copy");
}

#[test]
fn no_copying_thread_is_left_writing_after_an_interrupt() {
    let mover = peer_dlpack::Mover::builder().threads(2).build().unwrap();
    let mut src = Tensor::from_vec(vec![1_u8; 3 * KIB]);
    let sample = |tensor: &Tensor| {
        let bytes = tensor.as_slice::<u8>().unwrap();
        bytes
            .iter()
            .step_by(32 * KIB)
            .take_while(|&&byte| byte == 1)
            .count()
    };
    // Far too many single bytes for the time before the first check.
    let shape = [2 * MIB, KIB];
    src.set_layout(&shape, &[0, 3], 0).unwrap();
    for _ in 0..5 {
        let mut dst = Tensor::from_vec(vec![0_u8; src.len()]);
        dst.reshape(&shape).unwrap();
        let copied = mover.copy(&mut dst, &src, &Options::new().interrupt(&|| true));
        assert_refused(copied, ErrorKind::Interrupted, &["partly written"]);
        let written = sample(&dst);
        pause();
        assert_eq!(sample(&dst), written);
    }
}
