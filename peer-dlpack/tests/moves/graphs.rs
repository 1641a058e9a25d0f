//! Moves that are captured, into our graphs and into another library's.

use peer_dlpack::cuda_safe::{BorrowedStream, Graph, Stream, StreamRef};
use peer_dlpack::{DType, Device, ErrorKind, Handoff, Options, Result, RouteChoice, Tensor};

use crate::common::*;

/// A graph of either kind.
enum Captured {
    Ours(Graph),
    Foreign(ForeignGraph),
}

fn capture(
    is_ours: bool,
    stream: &mut Stream,
    moves: impl FnOnce(&StreamRef) -> Result<()>,
) -> Captured {
    if is_ours {
        return Captured::Ours(stream.capture(moves).unwrap());
    }
    // SAFETY: the stream outlives the borrow, and only this thread captures it.
    let theirs = unsafe { BorrowedStream::from_raw(stream.context(), stream.as_raw()) }.unwrap();
    Captured::Foreign(while_capturing(stream, || moves(&theirs).unwrap()))
}

impl Captured {
    fn launch(&self, stream: &StreamRef) {
        match self {
            Self::Ours(graph) => stream.launch(graph).unwrap(),
            Self::Foreign(graph) => graph.launch(stream),
        }
    }

    fn run(&self, stream: &StreamRef) {
        self.launch(stream);
        stream.synchronize().unwrap();
    }
}

fn capturable_ways() -> impl Iterator<Item = (Way, bool)> {
    let between_pinned = (Place::Pinned, Place::Registered, RouteChoice::Auto);
    let ways = WAYS
        .into_iter()
        .filter(|&way| !needs_host(way))
        .chain([between_pinned]);
    ways.flat_map(|way| [(way, true), (way, false)])
}

/// Each launch moves the bytes that the source holds by then, flat or transposed.
fn assert_replays(world: &World, (way @ (from, to, route), is_ours): (Way, bool), rows: usize) {
    let (mut stream, len) = (world.new_stream(0), rows * 1001);
    let flat = View::row_major(DType::U8, &[rows, 1001]);
    for view in [
        flat.clone(),
        View::new(DType::U8, &[rows, 1001], &[1, rows as isize]),
    ] {
        let (src, dst) = (world.block(from, len, 1), world.block(to, len, 2));
        let graph = capture(is_ours, &mut stream, |stream| {
            let options = Options::new().route(route).on(stream);
            (world.mover).copy(&mut dst.view(&flat), &src.view(&view), &options)
        });
        assert_same(&dst.read(), &pattern(len, 2), (way, "before a launch"));
        for seed in 3..5 {
            src.write(0, &pattern(len, seed));
            graph.run(&stream);
            assert_same(
                &dst.read(),
                &view.gathered(&pattern(len, seed)),
                (way, is_ours, &view),
            );
        }
    }
}

#[test]
fn every_way_between_gpus_and_pinned_memory_is_replayed() {
    let world = World::new();
    capturable_ways().for_each(|way| assert_replays(&world, way, 7));
}

#[test]
fn a_captured_move_circles_its_ring_and_takes_no_link_that_lies() {
    for spec in ["peer=full", "peer=drop"] {
        let (world, way) = (
            World::simulated(spec),
            (Place::Plain(0), Place::Plain(1), RouteChoice::Auto),
        );
        assert_replays(&world, (way, spec == "peer=drop"), 2200);
        assert_eq!(world.mover.pinned_bytes(), 0);
    }
}

#[test]
#[ignore = "needs two GPUs"]
fn two_gpus_replay_every_way() {
    let world = World::with_two_gpus();
    capturable_ways().for_each(|way| assert_replays(&world, way, 2200));
}

#[test]
fn a_staged_move_is_exact_on_each_of_1000_replays() {
    let world = World::new();
    // On a GPU, enough to use each cell of the ring twice.
    let words = if world.simulator().is_some() {
        999
    } else {
        MIB + 9
    };
    let (mover, contexts) = (&world.mover, [0, 1].map(|gpu| world.context(gpu)));
    let (mut stream, reader) = (world.new_stream(0), world.new_stream(1));
    let [mut src, mut dst] = contexts.map(|it| it.alloc_unpooled::<u32>(words).unwrap());
    let staged = |stream: &StreamRef| {
        mover.copy_buffer(
            &mut dst,
            &src,
            &Options::new().route(RouteChoice::Staged).on(stream),
        )
    };
    let graph = stream.capture(staged).unwrap();
    let mut seen = [(); 4].map(|()| contexts[1].alloc_pinned::<u32>(words).unwrap());
    let expected = |replay: usize| Vec::from_iter((0..words).map(|it| (it * 1009 + replay) as u32));
    let mut input = contexts[0].alloc_pinned::<u32>(words).unwrap();
    for replay in 0..1000 + seen.len() {
        let (last, slot) = (replay.checked_sub(seen.len()), &mut seen[replay % 4]);
        assert!(
            last.is_none_or(|it| slot.read().unwrap() == expected(it)),
            "replay {last:?}"
        );
        input.write().unwrap().copy_from_slice(&expected(replay));
        stream.copy(&mut src, &input).unwrap();
        stream.launch(&graph).unwrap();
        reader.copy(slot, &dst).unwrap();
    }
}

#[test]
fn blocks_lists_and_overlaps_are_replayed() {
    let world = World::new();
    let mut stream = world.new_stream(0);
    for (way @ (from, to, route), is_ours) in capturable_ways() {
        let swaps = [[40, 2, 64], [6, 1, 32 * KIB]].map(|it| Swap::new(&world, way, it));
        let (src, dst) = (world.block(from, 900, 1), world.block(to, 900, 2));
        let parts = |block: &Block<'_>| {
            Vec::from_iter((0..9).map(|it| block.view(&View::bytes(100).at(100 * it))))
        };
        let graph = capture(is_ours, &mut stream, |stream| {
            let options = Options::new().route(route).on(stream);
            swaps
                .iter()
                .try_for_each(|it| it.run(&world.mover, &options))?;
            (world.mover).copy_many(&mut parts(&dst), &parts(&src), &options)
        });
        graph.run(&stream);
        swaps.iter().for_each(|it| it.assert_done((way, is_ours)));
        assert_same(&dst.read(), &pattern(900, 1), (way, is_ours));
    }
    for place in [Place::Plain(0), Place::Pinned] {
        let block = world.block(place, 100, 1);
        let graph = capture(true, &mut stream, |stream| {
            let [mut front, back] = [0, 1].map(|it| block.view(&View::bytes(99).at(it)));
            world
                .mover
                .copy(&mut front, &back, &Options::new().on(stream))
        });
        (0..2).for_each(|_| graph.run(&stream));
        assert_eq!(block.read()[..98], pattern(100, 1)[2..]);
    }
}

/// Runs `body` with a second stream in the capture of `stream`, which it then joins.
fn with_branch(world: &World, stream: &StreamRef, body: impl FnOnce(&StreamRef)) {
    if let Ok(fork) = stream.fork() {
        return body(&fork);
    }
    let (side, driver) = (world.new_stream(0), world.cuda.driver());
    let event = side.create_event().unwrap();
    // SAFETY: the event and both streams are alive.
    let follow = |later: &StreamRef, earlier: &StreamRef| unsafe {
        (driver.cuEventRecord(event.as_raw(), earlier.as_raw().get())).unwrap();
        (driver.cuStreamWaitEvent(later.as_raw().get(), event.as_raw(), 0)).unwrap();
    };
    follow(&side, stream);
    // SAFETY: the stream outlives the borrow, and only this thread captures it.
    body(&unsafe { BorrowedStream::from_raw(side.context(), side.as_raw()) }.unwrap());
    follow(stream, &side);
}

#[test]
fn moves_and_consumers_on_other_branches_follow_a_captured_move() {
    let world = World::new();
    let (mover, mut stream) = (&world.mover, world.new_stream(0));
    for (is_ours, is_exported) in [(true, true), (true, false), (false, true), (false, false)] {
        let [src, between, dst] = [1, 2, 3].map(|seed| world.block(Place::Plain(0), MIB, seed));
        let graph = capture(is_ours, &mut stream, |stream| {
            with_branch(&world, stream, |branch| {
                let (mut tensor, staged) =
                    (between.whole(), Options::new().route(RouteChoice::Staged));
                mover
                    .copy(&mut tensor, &src.whole(), &staged.on(stream))
                    .unwrap();
                if !is_exported {
                    return mover
                        .copy(&mut dst.whole(), &tensor, &Options::new().on(branch))
                        .unwrap();
                }
                let export = tensor.to_dlpack(Handoff::Stream(branch)).unwrap();
                foreign_copy(branch, &dst, &between);
                // SAFETY: the export is new, and is given back once.
                drop(unsafe { Tensor::from_dlpack(export.as_ptr()) }.unwrap());
            });
            Ok(())
        });
        graph.run(&stream);
        assert_same(&dst.read(), &pattern(MIB, 1), (is_ours, is_exported));
    }
}

#[test]
fn a_tensor_that_takes_over_a_buffer_follows_its_graphs() -> Result<()> {
    let world = World::new().warm();
    let (mut stream, other, mut fork) = (world.new_stream(0), world.new_stream(0), None);
    let mut buffer = world.context(0).alloc_unpooled::<u8>(4)?;
    let graph = stream.capture(|stream| {
        let taken = Tensor::from_device_buffer(stream.alloc::<u8>(4)?, stream);
        assert_refused(taken, ErrorKind::Capturing, &["captured"]);
        fork.insert(stream.fork()?).fill(&mut buffer, 7)
    })?;
    let tensor = Tensor::from_device_buffer(buffer, &other)?;
    let stall = Stall::new(&stream);
    stream.launch(&graph)?;
    assert_eq!(
        stall.release_during(|| world.mover.to_vec::<u8>(&tensor))?,
        [7; 4]
    );
    let moved = (world.mover).to(&tensor, Device::Cuda(0), &Options::new().on(&fork.unwrap()));
    assert_refused(moved, ErrorKind::Capturing, &["has ended"]);
    Ok(())
}

#[test]
fn a_graph_keeps_its_tensors_and_staging_past_the_mover_until_its_launches_end() {
    let world = World::new();
    let mut stream = world.new_stream(0);
    for is_ours in [true, false] {
        let (mover, drops) = (world.builder().build().unwrap(), Drops::default());
        let src = world
            .block(Place::Pinned, 999, 1)
            .view_owning(&View::bytes(999), drops.token());
        let dst = world.block(Place::Plain(1), 999, 2);
        let graph = capture(is_ours, &mut stream, |stream| {
            let options = Options::new().route(RouteChoice::Staged).on(stream);
            let between = mover.to(&src, Device::Cuda(0), &options)?;
            mover.copy(&mut dst.whole(), &between, &options)
        });
        drop(src);
        mover.trim().unwrap();
        drop(mover);
        let stall = Stall::new(&stream);
        graph.launch(&stream);
        stall.release_during(|| {
            assert_eq!(drops.count(), 0);
            drop(graph);
        });
        stream.synchronize().unwrap();
        assert_same(&dst.read(), &pattern(999, 1), is_ours);
        assert!(soon(|| drops.count() == 1), "ours: {is_ours}");
    }
}

#[test]
fn moves_and_slices_fall_between_our_launches() {
    let world = World::new().warm();
    let (mover, mut stream, other) = (&world.mover, world.new_stream(0), world.new_stream(0));
    let pinned = || Tensor::from_pinned(world.context(0).alloc_pinned::<u8>(9).unwrap()).unwrap();
    let (first, mut host) = (world.tensor(Place::Plain(0), &[1; 9]), pinned());
    let stall = Stall::new(&other);
    let mut src = mover
        .to(&first, Device::Cuda(0), &Options::new().on(&other))
        .unwrap();
    let graph = stall.release_during(|| {
        let record = |stream: &StreamRef| mover.copy(&mut host, &src, &Options::new().on(stream));
        let graph = stream.capture(record).unwrap();
        stream.launch(&graph).unwrap();
        assert_eq!(mover.to_vec::<u8>(&host).unwrap(), [1; 9]);
        graph
    });
    assert_refused(
        host.as_slice::<u8>(),
        ErrorKind::InvalidArgument,
        &["graph", "download"],
    );
    let stall = Stall::new(&stream);
    stream.launch(&graph).unwrap();
    assert!(!host.is_done().unwrap());
    stall.release_during(|| mover.upload(&mut src, &[2_u8; 9]).unwrap());
    assert_eq!(mover.to_vec::<u8>(&host).unwrap(), [1; 9]);
    other.launch(&graph).unwrap();
    drop(graph);
    assert_eq!(host.as_slice::<u8>().unwrap(), [2; 9]);
}

#[test]
fn registered_memory_stays_pinned_for_a_graph() {
    let world = World::new();
    for place in [Place::Plain(0), Place::Pinned] {
        let (mut stream, dst) = (world.new_stream(0), world.block(place, 999, 2));
        let mut src = Tensor::from_vec(pattern(999, 1));
        world.mover.pin(&mut src).unwrap();
        let graph = capture(true, &mut stream, |stream| {
            (world.mover).copy(&mut dst.whole(), &src, &Options::new().on(stream))
        });
        let address = src.address();
        let is_pinned = || {
            world.mover.trim().unwrap();
            world.cuda.pointer_info(address).unwrap().is_some()
        };
        drop(src);
        assert!(is_pinned(), "{place:?}");
        graph.run(&stream);
        assert_same(&dst.read(), &pattern(999, 1), place);
        drop(graph);
        assert!(soon(|| !is_pinned()));
    }
}

#[test]
fn what_needs_the_host_is_refused_first_and_the_capture_stays_valid() {
    let (world, capturing) = (World::new(), ErrorKind::Capturing);
    let (mover, mut stream) = (&world.mover, world.new_stream(0));
    let (on_gpu, untouched) = (
        world.block(Place::Plain(0), 9, 1),
        world.block(Place::Plain(0), 9, 2),
    );
    for (from, to, _) in WAYS.into_iter().filter(|&way| needs_host(way)) {
        let (src, dst) = (world.block(from, 9, 1), world.block(to, 9, 2));
        for is_ours in [true, false] {
            let graph = capture(is_ours, &mut stream, |stream| {
                let options = Options::new().on(stream);
                let (dsts, srcs) = (
                    &mut [untouched.whole(), dst.whole()],
                    [on_gpu.whole(), src.whole()],
                );
                assert_refused(
                    mover.copy_many(dsts, &srcs, &options),
                    capturing,
                    &["pinned"],
                );
                assert_refused(
                    mover.to(&srcs[0], Device::Cpu, &options),
                    capturing,
                    &["pinned"],
                );
                let beside = options.on(world.own_stream(0));
                assert_refused(
                    mover.copy(&mut dsts[0], &srcs[0], &beside),
                    capturing,
                    &["another stream"],
                );
                Ok(())
            });
            graph.run(&stream);
            assert_eq!(
                [untouched.read(), dst.read()],
                [pattern(9, 2), pattern(9, 2)]
            );
        }
    }
}
