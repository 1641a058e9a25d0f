//! What a graph does when it is launched and updated.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cuda_sys_lazy::sys::*;

use crate::common::*;
use crate::{Check, Watchdog};

const PATIENCE: Duration = Duration::from_secs(5);

pub fn replay(gpu: Gpu, check: &Check) {
    let (stream, other) = (gpu.stream(), gpu.stream());
    let (memory, input, output) = (gpu.alloc(16), gpu.pinned(8), gpu.pinned(16));
    let (add, calls) = (gpu.function(gpu.module(ADD_PTX), c"add_u32"), gpu.flag());
    unsafe extern "system" fn count(calls: *mut c_void) {
        word(calls as u64).fetch_add(1, SeqCst);
    }
    let graph = gpu.capture(stream, || {
        gpu.copy(memory, input, 8, stream);
        gpu.order(stream, other);
        gpu.launch(add, memory, 2, 1, stream);
        gpu.fill(memory + 8, 7, 8, other);
        gpu.order(other, stream);
        let (own, forked) = (gpu.capture_info(stream), gpu.capture_info(other));
        check.equal(
            "status and dependencies after a join",
            (own.0, own.3),
            (1, 2),
        );
        check.holds(
            "both streams have one id and graph",
            (own.1, own.2) == (forked.1, forked.2),
        );
        ok!(gpu.cuMemcpy2DAsync_v2(&copy_2d((output, 8), (memory, 8), 4, 2), stream));
        ok!(gpu.cuLaunchHostFunc(stream, Some(count), calls as *mut c_void));
    });
    let mut nodes = 0;
    ok!(gpu.cuGraphGetNodes(graph, null_mut(), &mut nodes));
    check.equal("events make no nodes", nodes, 5);
    let executable = gpu.instantiate(graph);
    check.equal(
        "an upload",
        status!(gpu.cuGraphUpload(executable, stream)),
        0,
    );
    for round in 1..=3 {
        poke(input, &[round * 10, 0, 0, 0, 0, 0, 0, 0]);
        poke(output, &[0; 16]);
        gpu.replay(executable, other);
        gpu.sync(other);
        let expected = [round * 10 + 1, 0, 0, 0, 0, 0, 0, 0, 7, 7, 7, 7, 0, 0, 0, 0];
        check.equal(
            "each launch reads its input anew",
            peek(output, 16),
            expected.into(),
        );
    }
    check.equal("runs of the host function", word(calls).load(SeqCst), 3);

    let empty = gpu.executable(stream, || ());
    check.equal(
        "launching an empty graph",
        status!(gpu.cuGraphLaunch(empty, stream)),
        0,
    );
    let during = |call: &dyn Fn() -> u32| {
        ok!(gpu.cuStreamBeginCapture_v2(stream, RELAXED));
        (
            call(),
            status!(gpu.cuStreamEndCapture(stream, &mut null_mut())),
        )
    };
    let launch = during(&|| status!(gpu.cuGraphLaunch(executable, stream)));
    check.equal("a launch on a capturing stream", launch.0, 900);
    check.unpromised("the end of that capture", launch.1, 901);
    let unjoined = during(&|| {
        gpu.order(stream, other);
        status!(gpu.cuMemsetD8Async(memory, 0, 16, other))
    });
    check.equal("unjoined work", unjoined, (0, 904));
    let statuses = [stream, other].map(|it| gpu.capture_info(it).0);
    check.equal("both streams are free after it", statuses, [0, 0]);
    let idle = during(&|| {
        gpu.order(stream, other);
        0
    });
    check.unpromised("an unjoined stream with no work", idle, (0, 0));
    ok!(gpu.cuStreamBeginCapture_v2(stream, CUstreamCaptureMode(0)));
    let destroyed = status!(gpu.cuGraphExecDestroy(empty));
    let ended = status!(gpu.cuStreamEndCapture(stream, &mut null_mut()));
    check.unpromised(
        "destroying an executable during a global capture",
        (destroyed, ended),
        (900, 901),
    );
}

pub fn order(gpu: Gpu, check: &Check) {
    let (stream, other, memory) = (gpu.stream(), gpu.stream(), gpu.alloc(4));
    let add = gpu.function(gpu.module(ADD_PTX), c"add_u32");
    gpu.fill(memory, 0, 4, stream);
    let executable = gpu.executable(stream, || _ = gpu.launch(add, memory, 1, 1, stream));
    ok!(gpu.cuGraphUpload(executable, stream));
    gpu.sync(stream);
    let (watchdog, _) = Watchdog::stall(gpu, stream, PATIENCE);
    gpu.replay(executable, stream);
    gpu.replay(executable, other);
    let queries = [(); 2].map(|()| status!(gpu.cuStreamQuery(other)));
    check.equal(
        "a launch follows the last, on any stream",
        queries,
        [600; 2],
    );
    check.equal(
        "destroying it under its launches",
        status!(gpu.cuGraphExecDestroy(executable)),
        0,
    );
    drop(watchdog);
    check.equal("both still run", gpu.download(memory, 1, other), vec![2]);

    let (gate, seen) = (gpu.flag(), gpu.flag());
    let executable = gpu.executable(stream, || {
        gpu.order(stream, other);
        gpu.wait(stream, gate, 1);
        gpu.signal(other, seen, 1);
        gpu.order(other, stream);
    });
    let watchdog = Watchdog::new(gate, 1, PATIENCE);
    gpu.replay(executable, stream);
    let passed = eventually(|| word(seen).load(SeqCst) == 1) && word(gate).load(SeqCst) == 0;
    check.unpromised("a wait does not hold up another branch", passed, true);
    drop(watchdog);
    gpu.sync(stream);
    word(seen).store(0, SeqCst);
    gpu.replay(executable, stream);
    gpu.sync(stream);
    check.equal(
        "flag values are those of the capture",
        word(seen).load(SeqCst),
        1,
    );

    let event = gpu.event();
    let executable = gpu.executable(stream, || {
        gpu.fill(memory, 9, 4, stream);
        ok!(gpu.cuEventRecordWithFlags(event, stream, 1));
    });
    let copy = gpu.pinned(4);
    let consumer = gpu.executable(other, || {
        ok!(gpu.cuStreamWaitEvent(other, event, 1));
        gpu.copy(copy, memory, 4, other);
    });
    gpu.replay(executable, stream);
    gpu.replay(consumer, other);
    gpu.sync(other);
    check.equal(
        "an external event orders two graphs",
        peek(copy, 4),
        vec![9; 4],
    );
}

pub fn updates(gpu: Gpu, check: &Check) {
    let (stream, memory, pinned) = (gpu.stream(), gpu.alloc(8), gpu.pinned(8));
    let add = gpu.function(gpu.module(ADD_PTX), c"add_u32");
    let adding = |amount| gpu.capture(stream, || _ = gpu.launch(add, memory, 1, amount, stream));
    let executable = gpu.instantiate(adding(1));
    gpu.fill(memory, 0, 8, stream);
    gpu.replay(executable, stream);
    check.equal("new arguments", gpu.update(executable, adding(10)), (0, 0));
    gpu.replay(executable, stream);
    check.equal(
        "apply to later launches only",
        gpu.download(memory, 1, stream),
        vec![11],
    );

    let longer = gpu.capture(stream, || {
        _ = [1, 2].map(|it| gpu.launch(add, memory, 1, it, stream))
    });
    check.equal(
        "another count of nodes",
        gpu.update(executable, longer),
        (910, 2),
    );
    let fill = gpu.capture(stream, || gpu.fill(memory, 0, 8, stream));
    check.equal(
        "another kind of node",
        gpu.update(executable, fill),
        (910, 3),
    );
    gpu.replay(executable, stream);
    check.equal(
        "a refusal changes nothing",
        gpu.download(memory, 1, stream),
        vec![21],
    );

    let copying = |from| gpu.capture(stream, || gpu.copy(memory, from, 4, stream));
    let executable = gpu.instantiate(copying(pinned));
    check.equal(
        "another address",
        gpu.update(executable, copying(pinned + 4)),
        (0, 0),
    );
    check.unpromised(
        "another kind of memory",
        gpu.update(executable, copying(memory + 4)),
        (910, 5),
    );
    let signalling = |value| gpu.capture(stream, || gpu.signal(stream, pinned, value));
    let executable = gpu.instantiate(signalling(1));
    check.unpromised(
        "another flag value",
        gpu.update(executable, signalling(2)),
        (0, 0),
    );
}

pub fn allocations(gpu: Gpu, check: &Check) {
    let (stream, output) = (gpu.stream(), gpu.pinned(8));
    let scratch = gpu.executable(stream, || {
        let memory = get!(gpu.cuMemAllocAsync(8, stream));
        gpu.fill(memory, 5, 8, stream);
        gpu.copy(output, memory, 8, stream);
        ok!(gpu.cuMemFreeAsync(memory, stream));
    });
    (0..3).for_each(|_| gpu.replay(scratch, stream));
    gpu.sync(stream);
    check.equal(
        "memory that lives within a launch",
        peek(output, 8),
        vec![5; 8],
    );

    let mut memory = 0;
    let mut allocating = || {
        gpu.capture(stream, || {
            memory = get!(gpu.cuMemAllocAsync(8, stream));
            gpu.fill(memory, 6, 8, stream);
        })
    };
    let freeing = get!(gpu.cuGraphInstantiateWithFlags(allocating(), 1));
    let keeping = gpu.instantiate(allocating());
    let twice = |it| [(); 2].map(|()| status!(gpu.cuGraphLaunch(it, stream)));
    check.equal(
        "launching twice with automatic frees",
        twice(freeing),
        [0, 0],
    );
    check.equal("and without", twice(keeping), [0, 1]);
    check.equal(
        "memory that outlives a launch",
        gpu.download(memory, 8, stream),
        vec![6; 8],
    );
    ok!(gpu.cuMemFreeAsync(memory, stream));
    check.equal(
        "launching after the free",
        status!(gpu.cuGraphLaunch(keeping, stream)),
        0,
    );
    gpu.sync(stream);
}

pub fn user_objects(gpu: Gpu, check: &Check) {
    let (stream, memory) = (gpu.stream(), gpu.alloc(8));
    let counted = || {
        let mut runs = None;
        let graph = gpu.capture(stream, || {
            gpu.fill(memory, 0, 8, stream);
            runs = Some(gpu.attach_counter(gpu.capture_info(stream).2));
        });
        (graph, runs.unwrap())
    };
    let (graph, first) = counted();
    let executable = gpu.instantiate(graph);
    gpu.replay(executable, stream);
    gpu.sync(stream);
    check.equal(
        "an executable holds its graph's object",
        first.load(SeqCst),
        0,
    );
    let (graph, second) = counted();
    assert_eq!(gpu.update(executable, graph), (0, 0));
    ok!(gpu.cuGraphDestroy(graph));
    check.unpromised(
        "an update lets the old one go",
        eventually(|| first.load(SeqCst) == 1),
        true,
    );

    let (watchdog, _) = Watchdog::stall(gpu, stream, PATIENCE);
    gpu.replay(executable, stream);
    ok!(gpu.cuGraphExecDestroy(executable));
    check.equal("a queued launch holds the new one", second.load(SeqCst), 0);
    drop(watchdog);
    gpu.sync(stream);
    let all_ended = || [&first, &second].map(|it| it.load(SeqCst)) == [1, 1];
    check.holds("until it has ended", eventually(all_ended));

    ok!(gpu.cuStreamBeginCapture_v2(stream, RELAXED));
    let runs = gpu.attach_counter(gpu.capture_info(stream).2);
    status!(gpu.cuStreamQuery(stream));
    check.equal(
        "an invalidated capture",
        status!(gpu.cuStreamEndCapture(stream, &mut null_mut())),
        901,
    );
    check.holds(
        "releases its objects",
        eventually(|| runs.load(SeqCst) == 1),
    );

    let (graph, ended) = (gpu.capture(stream, || ()), gpu.flag());
    let object = gpu.user_object(move || word(ended).store(1, SeqCst));
    ok!(gpu.cuUserObjectRetain(object, 2));
    ok!(gpu.cuGraphRetainUserObject(graph, object, 2, 0));
    ok!(gpu.cuUserObjectRelease(object, 3));
    ok!(gpu.cuGraphReleaseUserObject(graph, object, 1));
    check.equal("one reference is left", word(ended).load(SeqCst), 0);
    ok!(gpu.cuGraphReleaseUserObject(graph, object, 1));
    check.holds(
        "the last one destroys it",
        eventually(|| word(ended).load(SeqCst) == 1),
    );
}
