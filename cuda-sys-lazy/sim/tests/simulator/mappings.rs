//! Misuse of virtual memory.

use cuda_sim::{Kind, Machine};
use cuda_sys_lazy::sys::*;

use crate::common::Gpu;

const PIECE: usize = 2 << 20;

fn allow(gpu: Gpu, address: u64, device: i32, flags: u32) {
    let mut access = CUmemAccessDesc::default();
    (access.location, access.flags) =
        (CUmemLocation::device(device), CUmemAccess_flags(flags as _));
    ok!(gpu.cuMemSetAccess(address, PIECE, &access, 1));
}

/// The kinds of violation that `misuse` causes, given a reservation of three pieces whose first two
/// are mapped for device 0, and a stream of that device.
fn violations(misuse: impl FnOnce(Gpu, u64, CUstream)) -> Vec<Kind> {
    let machine = Machine::new("delay=10s").unwrap();
    let gpu = Gpu::start(machine.driver());
    let base: u64 = get!(gpu.cuMemAddressReserve(3 * PIECE, 0, 0, 0));
    let mut properties = CUmemAllocationProp::default();
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = CUmemLocation::device(0);
    for address in [base, base + PIECE as u64] {
        let handle = get!(gpu.cuMemCreate(PIECE, &properties, 0));
        ok!(gpu.cuMemMap(address, PIECE, 0, handle, 0));
        ok!(gpu.cuMemRelease(handle));
        allow(gpu, address, 0, 3);
    }
    misuse(gpu, base, gpu.stream());
    machine.allow_leaks();
    machine.finish().iter().map(|it| it.kind).collect()
}

#[test]
fn only_the_mapping_that_work_uses_must_stay() {
    let unmap = |piece: usize| {
        violations(|gpu, base, stream| {
            gpu.fill(base, 1, 64, stream);
            ok!(gpu.cuMemUnmap(base + (piece * PIECE) as u64, PIECE));
        })
    };
    assert_eq!(unmap(0)[0], Kind::UseAfterFree);
    assert_eq!(unmap(1), []);
    let revoke = violations(|gpu, base, stream| {
        gpu.fill(base, 1, 64, stream);
        allow(gpu, base, 0, 0);
    });
    assert_eq!(revoke[0], Kind::UseAfterFree);
}

#[test]
fn work_needs_a_mapping_and_access() {
    let past_the_end = violations(|gpu, base, stream| {
        assert_eq!(
            status!(gpu.cuMemsetD8Async(base, 1, 2 * PIECE + 1, stream)),
            1
        );
    });
    assert_eq!(past_the_end, [Kind::OutOfBounds]);
    let from_a_peer = violations(|gpu, base, _| {
        gpu.enter(1);
        assert_eq!(status!(gpu.cuMemsetD8Async(base, 1, 8, gpu.stream())), 1);
    });
    assert_eq!(from_a_peer, [Kind::WrongContext]);
}
