use std::sync::atomic::Ordering::SeqCst;

use cuda_sim::Kind::{Deadlock, Race};
use cuda_sys_lazy::sys::*;

use crate::common::*;
use crate::{start, twins, twins_on};

fn device_flag(gpu: Gpu) -> u64 {
    let flag = gpu.alloc(8);
    ok!(gpu.cuMemsetD8_v2(flag, 0, 8));
    ok!(gpu.cuCtxSynchronize());
    flag
}

fn reduction(operation: u32, address: u64, value: u64) -> CUstreamBatchMemOpParams {
    let mut parameters = CUstreamBatchMemOpParams::default();
    let mut reduction = CUstreamMemOpAtomicReductionParams::default();
    reduction.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_ATOMIC_REDUCTION;
    reduction.reductionOp = CUstreamAtomicReductionOpType(operation);
    reduction.dataType = CUstreamAtomicReductionDataType::CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_32;
    reduction.address = address;
    reduction.value = value;
    parameters.atomicReduction = reduction;
    parameters
}

#[test]
fn a_wait_earns_ordering_only_from_the_write_that_satisfied_it() {
    for has_run in [false, true] {
        twins_on(
            if has_run { "delay=1ms" } else { "" },
            Race,
            |machine, gpu, correct| {
                let (producer, consumer, memory, flag) =
                    (gpu.stream(), gpu.stream(), gpu.alloc(64), device_flag(gpu));
                gpu.signal(producer, flag, 1);
                gpu.fill(memory, 1, 64, producer);
                gpu.signal(producer, flag, 2);
                assert!(!has_run || eventually(|| machine.live().pending == 0));
                gpu.wait(consumer, flag, 1 + u32::from(correct));
                assert_eq!(
                    gpu.download(memory, 64, consumer) == [1; 64],
                    correct || has_run
                );
            },
        );
    }
}

#[test]
fn a_fill_can_signal_before_or_after_the_wait_is_queued() {
    for wait_first in [false, true] {
        twins_on("delay=1ms", Race, |machine, gpu, correct| {
            let (producer, consumer, memory, flag) =
                (gpu.stream(), gpu.stream(), gpu.alloc(64), device_flag(gpu));
            if wait_first {
                gpu.wait(consumer, flag, 1);
            }
            let mut fills = [memory, flag];
            fills.rotate_left(usize::from(!correct));
            fills
                .iter()
                .for_each(|address| gpu.fill(*address, 1, 4, producer));
            if !wait_first {
                assert!(eventually(|| machine.live().pending == 0));
                gpu.wait(consumer, flag, 1);
            }
            gpu.download(memory, 4, consumer);
        });
    }
}

#[test]
fn a_store_by_the_host_passes_on_what_the_host_knows() {
    twins(Race, |gpu, correct| {
        let (producer, consumer, memory, flag) =
            (gpu.stream(), gpu.stream(), gpu.alloc(64), gpu.flag());
        gpu.wait(consumer, flag, 1);
        gpu.copy(gpu.alloc(64), memory, 64, consumer);
        gpu.fill(memory, 1, 64, producer);
        if correct {
            gpu.sync(producer);
        }
        word(flag).store(1, SeqCst);
        gpu.sync(consumer);
    });
}

#[test]
fn a_counter_orders_after_everyone_who_added_to_it() {
    twins_on("reduction=1", Race, |_, gpu, correct| {
        let (consumer, memory, counter) = (gpu.stream(), gpu.alloc(2), device_flag(gpu));
        for index in 0..2 {
            let producer = gpu.stream();
            gpu.fill(memory + index, 1, 1, producer);
            ok!(gpu.cuStreamBatchMemOp_v2(producer, 1, &mut reduction(0, counter, 1), 0));
        }
        gpu.wait(consumer, counter, 1 + u32::from(correct));
        gpu.download(memory, 2, consumer);
    });
}

#[test]
fn reductions_compute() {
    let (_machine, gpu) = start("reduction=1");
    let (stream, flag) = (gpu.stream(), gpu.flag());
    let mut batch = [
        write_op(flag, u32::MAX),
        reduction(0, flag, 0b1101),
        reduction(5, flag, 0b0110),
        reduction(6, flag, 1),
    ];
    ok!(gpu.cuStreamBatchMemOp_v2(stream, 4, batch.as_mut_ptr(), 0));
    gpu.sync(stream);
    assert_eq!(peek(flag, 8), [0b0101, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn two_streams_play_ping_pong() {
    let (_machine, gpu) = start("");
    let (streams, memory, flag) = (
        [gpu.stream(), gpu.stream()],
        device_flag(gpu),
        device_flag(gpu),
    );
    let add = gpu.function(gpu.module(ADD_PTX), c"add_u32");
    for (side, stream) in streams.into_iter().enumerate() {
        for turn in (side as u32..200).step_by(2) {
            gpu.wait(stream, flag, turn);
            assert_eq!(gpu.launch(add, memory, 1, 1, stream), 0);
            gpu.signal(stream, flag, turn + 1);
        }
    }
    assert_eq!(gpu.download(memory, 1, streams[1]), [200]);
}

#[test]
fn a_wait_that_nothing_releases_is_a_deadlock() {
    twins_on("deadlock=100ms", Deadlock, |_, gpu, correct| {
        let (stream, flag) = (gpu.stream(), gpu.flag());
        gpu.wait(stream, flag, 1);
        gpu.signal(if correct { gpu.stream() } else { stream }, flag, 1);
        assert_eq!(
            status!(gpu.cuStreamSynchronize(stream)),
            if correct { 0 } else { 702 }
        );
    });
}

#[test]
fn freeing_before_releasing_a_wait_is_a_deadlock() {
    twins_on("deadlock=100ms", Deadlock, |_, gpu, correct| {
        let (flag, unrelated) = (gpu.flag(), gpu.alloc(16));
        gpu.wait(gpu.stream(), flag, 1);
        word(flag).store(correct.into(), SeqCst);
        assert_eq!(status!(gpu.cuMemFree_v2(unrelated)) == 0, correct);
    });
}

#[test]
fn a_wait_left_at_the_end_is_a_deadlock() {
    twins_on("deadlock=50ms", Deadlock, |_, gpu, correct| {
        gpu.wait(gpu.stream(), gpu.flag(), (!correct).into())
    });
}

#[test]
fn a_blocked_thread_lets_others_call_and_hears_of_a_fault() {
    let (machine, gpu) = start("");
    let stream = gpu.stream();
    gpu.wait(stream, gpu.flag(), 1);
    let event = gpu.record(stream) as usize;
    let waiter = std::thread::spawn(move || status!(gpu.cuEventSynchronize(event as _)));
    assert!(eventually(|| machine
        .calls()
        .iter()
        .any(|call| call.name == "cuEventSynchronize")));
    gpu.sync(gpu.stream());
    assert!(!waiter.is_finished());
    machine.fault(0, CUresult::CUDA_ERROR_LAUNCH_FAILED);
    assert_eq!(waiter.join().unwrap(), 719);
}

#[test]
#[allow(deprecated, reason = "the legacy form is under test")]
fn capabilities_follow_the_description() {
    let probe = |spec| {
        let (_machine, gpu) = start(spec);
        let (stream, flag) = (gpu.stream(), gpu.flag());
        let statuses = [
            status!(gpu.cuStreamWaitValue32_v2(stream, flag, 0, 3)),
            status!(gpu.cuStreamWaitValue32_v2(stream, flag, 0, 1 << 30)),
            status!(gpu.cuStreamWriteValue64_v2(stream, flag, 0, 0)),
            status!(gpu.cuStreamWriteValue32(stream, flag, 0, 0)),
            status!(gpu.cuStreamBatchMemOp_v2(stream, 1, &mut reduction(0, flag, 0), 0)),
        ];
        (
            statuses,
            [123, 98, 122, 92, 148].map(|id| gpu.attribute(id)),
        )
    };
    assert_eq!(probe("version=13.1,nor=0,mem_ops64=0"), ([801; 5], [0; 5]));
    assert_eq!(
        probe("flush=1,legacy_mem_ops=1,reduction=1"),
        ([0; 5], [1; 5])
    );
}

#[test]
fn run_ready_runs_all_but_what_waits_for_a_flag() {
    let (machine, gpu) = start("");
    let (free, held, flag) = (gpu.stream(), gpu.stream(), device_flag(gpu));
    gpu.wait(held, flag, 2);
    gpu.signal(free, flag, 1);
    machine.run_ready();
    assert_eq!(machine.live().pending, 1);
    gpu.signal(free, flag, 2);
    machine.run_ready();
    assert_eq!(machine.live().pending, 0);
}
