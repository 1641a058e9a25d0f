//! What small moves and long lists ask of the driver, which is most of what they cost.

use peer_dlpack::{DType, Options, RouteChoice, Tensor};

use crate::common::*;

/// The calls that queue work or make a resource, in order, and how many calls there were in all.
fn calls_of(world: &World, mut call: impl FnMut()) -> (Vec<&'static str>, usize) {
    const QUESTIONS: [&str; 5] = [
        "cuCtx",
        "cuThread",
        "cuPointer",
        "cuStreamIs",
        "cuEventQuery",
    ];
    // The first moves make what later ones reuse.
    for _ in 0..8 {
        call();
        world.mover.synchronize().unwrap();
    }
    world.machine().clear_calls();
    call();
    let mut names: Vec<_> = world.machine().calls().iter().map(|it| it.name).collect();
    // A wait polls as often as it must, each time between two changes of the capture mode.
    let last_poll = names.iter().rposition(|&it| it == "cuEventQuery");
    let recorded = names.iter().rposition(|&it| it == "cuEventRecord");
    if let Some((recorded, polled)) = recorded.zip(last_poll).filter(|(a, b)| a < b) {
        names.drain(recorded + 1..polled);
    }
    let all = names.len();
    names.retain(|name| !QUESTIONS.iter().any(|it| name.starts_with(it)));
    (names, all)
}

const COPY: &str = "cuMemcpyAsync";
const RECORD: &str = "cuEventRecord";
const WAIT: &str = "cuStreamWaitEvent";

#[test]
fn a_small_blocking_move_is_its_copies_and_one_event() {
    use Place::*;
    let world = World::simulated("peer=none");
    for (from, to, wanted, most) in [
        (Pageable, Plain(0), &[COPY, RECORD][..], 10),
        (Plain(0), Pageable, &[COPY, RECORD], 10),
        (Pinned, Plain(0), &[COPY, RECORD], 10),
        (Plain(0), Pinned, &[COPY, RECORD], 10),
        (Plain(0), Plain(0), &[COPY, COPY, RECORD], 14),
        (
            Plain(0),
            Plain(1),
            &[COPY, RECORD, WAIT, COPY, RECORD, RECORD],
            17,
        ),
    ] {
        let (src, dst) = (world.block(from, 8 * KIB, 1), world.block(to, 8 * KIB, 2));
        let (source, mut target) = (src.whole(), dst.whole());
        let options = blocking().route(RouteChoice::Staged);
        let copy = || world.mover.copy(&mut target, &source, &options).unwrap();
        let (queued, all) = calls_of(&world, copy);
        assert_eq!(queued, wanted, "{from:?} to {to:?}");
        assert!(all <= most, "{all} calls from {from:?} to {to:?}");
        assert_same(&dst.read(), &src.read(), (from, to));
    }
}

#[test]
fn a_small_staged_move_runs_on_its_callers_streams() {
    let world = World::simulated("peer=none");
    let streams = [0, 1].map(|gpu| world.new_stream(gpu));
    let across = [RECORD, WAIT, COPY, RECORD, WAIT, COPY, RECORD, RECORD, WAIT];
    for (gpu, wanted, most) in [(0, &[COPY, COPY, RECORD][..], 14), (1, &across, 21)] {
        let [src, dst] =
            [(0, 1), (gpu, 2)].map(|it| world.block(Place::Plain(it.0), 512 * KIB, it.1));
        let (source, mut target) = (src.whole(), dst.whole());
        let staged = Options::new().route(RouteChoice::Staged);
        let options = streams[..=gpu]
            .iter()
            .fold(staged, |options, it| options.on(it));
        let before = world.machine().live().streams;
        let copy = || world.mover.copy(&mut target, &source, &options).unwrap();
        let (queued, all) = calls_of(&world, copy);
        assert_eq!(queued, wanted, "to GPU {gpu}");
        assert!(all <= most, "{all} calls to GPU {gpu}");
        assert_eq!(world.machine().live().streams, before);
        streams[gpu].synchronize().unwrap();
        assert_same(&dst.read(), &src.read(), gpu);
    }
}

/// 1,024 tensors of 512 bytes, `step` apart.
fn list_in(block: &Block<'_>, step: usize) -> Vec<Tensor> {
    let part = |index| block.view(&View::bytes(512).at(index * step));
    (0..1024).map(part).collect()
}

/// A kernel would wait for other streams' kernels.
#[test]
fn a_list_crosses_the_link_in_batches_and_by_no_kernel() {
    use Place::*;
    let world = World::simulated("peer=none").warm();
    for (from, to, step, batches, copies) in [
        (Pageable, Plain(0), 1024, 8, 0),
        (Plain(0), Pageable, 1024, 8, 0),
        (Pinned, Plain(0), 1024, 8, 0),
        (Plain(0), Plain(1), 1024, 16, 0),
        // Neighbours are one copy.
        (Pageable, Plain(0), 512, 0, 1),
        (Plain(0), Plain(1), 512, 0, 2),
    ] {
        let [src, dst] = [(from, 1), (to, 2)].map(|it| world.block(it.0, MIB, it.1));
        let (srcs, mut dsts) = (list_in(&src, step), list_in(&dst, step));
        let copy = || {
            world
                .mover
                .copy_many(&mut dsts, &srcs, &blocking())
                .unwrap()
        };
        calls_of(&world, copy);
        let counts = ["cuMemcpyBatch", COPY, "cuLaunch"].map(|it| world.calls(it));
        assert_eq!(
            counts,
            [batches, copies, 0],
            "{from:?} to {to:?}, {step} apart"
        );
        // The tensors of a GPU's allocation share one question about it.
        let on_host = [from, to].iter().filter(|it| it.gpu().is_none()).count();
        assert!(world.calls("cuPointer") <= 1024 * on_host + 4);
        assert_same(
            &world.peek(&dsts[1023]),
            &world.peek(&srcs[1023]),
            (from, to),
        );
    }
}

/// A call for each pair would fill the queue of a stalled stream, and make the host wait.
#[test]
fn destinations_that_are_tied_or_interleaved_still_share_transfers() {
    const COUNT: usize = 500;
    let world = World::simulated("peer=none").warm();
    let src = world.block(Place::Plain(0), 24 * COUNT, 1);
    let dst = world.block(Place::Plain(1), 16 * COUNT, 2);
    let column = View::new(DType::U8, &[8], &[COUNT as isize]);
    let columns = (0..COUNT).map(|it| column.clone().at(8 * COUNT + it));
    let tied = (0..2 * COUNT).map(|it| View::bytes(8).at(it / 2 * 8));
    let (mut dsts, mut srcs, mut wanted) = (Vec::new(), Vec::new(), dst.read());
    for (index, view) in tied.chain(columns).enumerate() {
        let part = View::bytes(8).at(8 * index);
        wanted = view.filled(wanted, &part, &pattern(24 * COUNT, 1));
        dsts.push(dst.view(&view));
        srcs.push(src.view(&part));
    }
    world.machine().clear_calls();
    (world.mover.copy_many(&mut dsts, &srcs, &blocking())).unwrap();
    let copies = world.calls("cuMemcpy");
    assert!(copies <= 20, "{copies} copies");
    assert_same(&dst.read(), &wanted, "the list");
}

#[test]
fn a_kernel_packs_the_lists_whose_batches_could_make_the_host_wait() {
    let world = World::simulated("peer=none").warm();
    let stream = world.new_stream(0);
    let queued = Options::new().on(&stream);
    for (from, count, options, is_batched) in [
        (Place::Plain(0), 4096, &queued, true),
        (Place::Plain(0), 4097, &queued, false),
        (Place::Plain(0), 4097, &blocking(), true),
        (Place::Managed(0), 100, &blocking(), false),
    ] {
        let [src, dst] =
            [(from, 1), (Place::Plain(1), 1)].map(|it| world.block(it.0, 8 * count, it.1));
        dst.write(8 * (count - 1), &[!src.read()[8 * (count - 1)]]);
        let [srcs, mut dsts] = [&src, &dst].map(|block| {
            Vec::from_iter((0..count).map(|it| block.view(&View::bytes(4).at(8 * it))))
        });
        world.machine().clear_calls();
        world.mover.copy_many(&mut dsts, &srcs, options).unwrap();
        let used = ["cuMemcpyBatch", "cuLaunch"].map(|it| world.calls(it) > 0);
        assert_eq!(used, [is_batched, !is_batched], "{count} from {from:?}");
        stream.synchronize().unwrap();
        assert_same(&dst.read(), &src.read(), (from, count));
    }
}

#[test]
fn the_host_scatters_short_runs_into_pinned_memory_unless_the_call_must_not_wait() {
    const COUNT: usize = 1 << 14;
    let world = World::simulated("").warm();
    let stream = world.new_stream(0);
    let view = View::new(DType::U8, &[COUNT], &[3]);
    let src = world.block(Place::Plain(0), COUNT, 1);
    for (options, launches) in [(blocking(), 0), (Options::new().on(&stream), 1)] {
        let dst = world.block(Place::Pinned, 3 * COUNT, 2);
        world.machine().clear_calls();
        (world
            .mover
            .copy(&mut dst.view(&view), &src.whole(), &options))
        .unwrap();
        assert_eq!(world.calls("cuLaunch"), launches);
        stream.synchronize().unwrap();
        let wanted = view.filled(pattern(3 * COUNT, 2), &View::bytes(COUNT), &src.read());
        assert_same(&dst.read(), &wanted, launches);
    }
}
