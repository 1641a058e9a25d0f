//! The checks that apply to each launch of a graph.

use std::sync::atomic::Ordering::SeqCst;

use cuda_sim::{Kind, Machine};

use crate::common::*;
use crate::{kinds, start, twins, twins_on};

#[test]
fn branches_are_unordered() {
    twins(Kind::Race, |gpu, correct| {
        let (stream, other, memory) = (gpu.stream(), gpu.stream(), gpu.alloc(8));
        let executable = gpu.executable(stream, || {
            gpu.order(stream, other);
            gpu.fill(memory, 1, 8, stream);
            if correct {
                gpu.order(stream, other);
            }
            gpu.fill(memory, 2, 8, other);
            gpu.order(other, stream);
        });
        gpu.replay(executable, stream);
        gpu.replay(executable, other);
    });
}

#[test]
fn a_launch_is_ordered_only_in_its_stream() {
    twins(Kind::Race, |gpu, correct| {
        let (stream, other, memory) = (gpu.stream(), gpu.stream(), gpu.alloc(8));
        let executable = gpu.executable(stream, || gpu.fill(memory, 1, 8, stream));
        gpu.fill(memory, 2, 8, other);
        gpu.replay(executable, if correct { other } else { stream });
        gpu.fill(memory, 3, 8, other);
    });
}

#[test]
fn a_replayed_wait_passes_early_unless_its_flag_is_reset() {
    twins(Kind::Race, |gpu, correct| {
        let (stream, other, memory, flag) = (gpu.stream(), gpu.stream(), gpu.alloc(16), gpu.flag());
        let executable = gpu.executable(stream, || {
            gpu.order(stream, other);
            gpu.wait(other, flag, 1);
            if correct {
                gpu.signal(other, flag, 0);
            }
            gpu.copy(memory + 8, memory, 8, other);
            gpu.fill(memory, 1, 8, stream);
            gpu.signal(stream, flag, 1);
            gpu.order(other, stream);
        });
        (0..3).for_each(|_| gpu.replay(executable, stream));
        gpu.sync(stream);
    });
}

#[test]
fn a_node_needs_its_memory_at_every_launch() {
    for node in ["fill", "copy", "flag", "kernel"] {
        twins(Kind::UseAfterFree, |gpu, correct| {
            let (stream, memory) = (gpu.stream(), gpu.alloc(8));
            let add = gpu.function(gpu.module(ADD_PTX), c"add_u32");
            let executable = gpu.executable(stream, || match node {
                "fill" => gpu.fill(memory, 1, 8, stream),
                "copy" => gpu.copy(memory, memory + 4, 4, stream),
                "flag" => gpu.signal(stream, memory, 1),
                _ => _ = gpu.launch(add, memory, 1, 1, stream),
            });
            if !correct {
                ok!(gpu.cuMemFree_v2(memory));
                assert_eq!(gpu.alloc(8), memory);
            }
            gpu.replay(executable, stream);
        });
    }
}

#[test]
fn a_kernel_may_follow_a_pointer_to_memory_newer_than_its_capture() {
    let (machine, gpu) = start("");
    machine.register_kernel("add_u32", &[8, 4, 4], |launch| {
        let mut pointer = [0; 8];
        launch.read(launch.u64(0), &mut pointer);
        launch.write(u64::from_ne_bytes(pointer), &[7]);
    });
    let (stream, table) = (gpu.stream(), gpu.alloc(8));
    let kernel = gpu.function(gpu.module(ADD_PTX), c"add_u32");
    let executable = gpu.executable(stream, || _ = gpu.launch(kernel, table, 1, 0, stream));
    let memory = gpu.alloc(1);
    gpu.upload(table, &memory.to_ne_bytes(), stream);
    gpu.replay(executable, stream);
    assert_eq!(gpu.download(memory, 1, stream), [7]);
    assert_eq!(kinds(&machine), []);
}

#[test]
fn memory_is_not_freed_under_a_launch() {
    twins(Kind::UseAfterFree, |gpu, correct| {
        let (stream, memory) = (gpu.stream(), gpu.alloc(8));
        gpu.replay(
            gpu.executable(stream, || gpu.fill(memory, 1, 8, stream)),
            stream,
        );
        if correct {
            gpu.sync(stream);
        }
        ok!(gpu.cuMemFree_v2(memory));
    });
}

#[test]
fn a_kernel_needs_its_module() {
    twins(Kind::UseAfterFree, |gpu, correct| {
        let (stream, memory, module) = (gpu.stream(), gpu.alloc(8), gpu.module(ADD_PTX));
        let add = gpu.function(module, c"add_u32");
        let executable = gpu.executable(stream, || _ = gpu.launch(add, memory, 1, 1, stream));
        if !correct {
            ok!(gpu.cuModuleUnload(module));
        }
        gpu.replay(executable, stream);
    });
}

#[test]
fn peer_access_and_links_are_those_of_the_launch() {
    twins_on("peer=corrupt", Kind::WrongContext, |_, gpu, correct| {
        let owner = gpu.enter(1);
        let (far_stream, far) = (gpu.stream(), gpu.alloc(64));
        gpu.enter(0);
        let (stream, near) = (gpu.stream(), gpu.alloc(64));
        gpu.upload(near, &pattern(64), stream);
        let copy = gpu.executable(stream, || {
            gpu.order(stream, far_stream);
            gpu.enter(1);
            gpu.copy(far, near, 64, far_stream);
            gpu.order(far_stream, stream);
            gpu.enter(0);
        });
        let arrives = || {
            gpu.replay(copy, stream);
            gpu.download(far, 64, stream) == pattern(64)
        };
        assert!(arrives());
        ok!(gpu.cuCtxEnablePeerAccess(owner, 0));
        assert!(!arrives());
        let fill = gpu.executable(stream, || gpu.fill(far, 0, 64, stream));
        if !correct {
            ok!(gpu.cuCtxDisablePeerAccess(owner));
        }
        gpu.replay(fill, stream);
    });
}

#[test]
fn a_destructor_makes_no_call() {
    twins(Kind::CallFromCallback, |gpu, correct| {
        let object = gpu.user_object(move || {
            if !correct {
                status!(gpu.cuDeviceGetCount(&mut 0));
            }
        });
        ok!(gpu.cuUserObjectRelease(object, 1));
    });
}

#[test]
fn a_destructor_tells_the_host_that_the_launches_have_ended() {
    let (machine, gpu) = start("");
    let (stream, memory, flag) = (gpu.stream(), gpu.alloc(8), gpu.flag());
    let graph = gpu.capture(stream, || {
        gpu.wait(stream, flag, 1);
        gpu.fill(memory, 1, 8, stream);
    });
    let runs = gpu.attach_counter(graph);
    let executable = gpu.instantiate(graph);
    gpu.replay(executable, stream);
    ok!(gpu.cuGraphExecDestroy(executable));
    machine.run_ready();
    assert_eq!(runs.load(SeqCst), 0);
    word(flag).store(1, SeqCst);
    machine.run_ready();
    assert_eq!(runs.load(SeqCst), 1);
    ok!(gpu.cuMemFree_v2(memory));
    assert_eq!(kinds(&machine), []);
}

#[test]
fn graphs_and_user_objects_can_leak() {
    let machine = Machine::new("").unwrap();
    let gpu = Gpu::start(machine.driver());
    let stream = gpu.stream();
    gpu.capture(stream, || ());
    gpu.executable(stream, || ());
    gpu.user_object(|| ());
    ok!(gpu.cuStreamDestroy_v2(stream));
    assert_eq!(machine.live().graphs, 2);
    let leaks: Vec<_> = machine.finish().iter().map(|it| it.kind).collect();
    assert_eq!(leaks, [Kind::Leak; 3]);
}

#[test]
fn more_launches_than_a_queue_holds_are_exact() {
    let (machine, gpu) = start("");
    let (streams, memory) = ([gpu.stream(), gpu.stream()], gpu.alloc(8));
    let add = gpu.function(gpu.module(ADD_PTX), c"add_u32");
    gpu.fill(memory, 0, 8, streams[0]);
    let executable = gpu.executable(streams[0], || {
        for _ in 0..25 {
            gpu.order(streams[0], streams[1]);
            gpu.launch(add, memory, 1, 1, streams[0]);
            gpu.launch(add, memory + 4, 1, 2, streams[1]);
            gpu.order(streams[1], streams[0]);
        }
    });
    (0..3000).for_each(|round| gpu.replay(executable, streams[round % 2]));
    assert!(machine.live().pending < 3000 * 50);
    let sums = [75_000_u32, 150_000].map(u32::to_le_bytes).concat();
    assert_eq!(gpu.download(memory, 8, streams[1]), sums);
    assert_eq!(kinds(&machine), []);
}
