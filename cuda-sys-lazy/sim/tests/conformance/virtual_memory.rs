//! Reservations, physical memory and descriptors.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::without_provenance_mut;

use cuda_sys_lazy::sys::*;

use crate::common::{Gpu, pattern};
use crate::{Check, Watchdog};

const PIECE: usize = 2 << 20;
const POSIX: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn properties(handle_types: u32) -> CUmemAllocationProp {
    let mut properties = CUmemAllocationProp::default();
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = CUmemLocation::device(0);
    properties.requestedHandleTypes = CUmemAllocationHandleType(handle_types as _);
    properties
}

fn allow(gpu: Gpu, address: u64, bytes: usize) -> u32 {
    let mut access = CUmemAccessDesc::default();
    access.location = CUmemLocation::device(0);
    access.flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    status!(gpu.cuMemSetAccess(address, bytes, &access, 1))
}

fn mapped(gpu: Gpu, handle: u64, bytes: usize) -> u64 {
    let address = get!(gpu.cuMemAddressReserve(bytes, 0, 0, 0));
    ok!(gpu.cuMemMap(address, bytes, 0, handle, 0));
    assert_eq!(allow(gpu, address, bytes), 0);
    address
}

pub fn mappings(gpu: Gpu, check: &Check) {
    let recommended = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
    let granularity: usize = get!(gpu.cuMemGetAllocationGranularity(&properties(0), recommended));
    check.equal("granularity", granularity, PIECE);
    let create = |bytes| status!(gpu.cuMemCreate(&mut 0, bytes, &properties(0), 0));
    check.equal(
        "create half a granule, and 1 TiB",
        [PIECE / 2, 1 << 40].map(create),
        [1, 2],
    );
    let reserve = |bytes| status!(gpu.cuMemAddressReserve(&mut 0, bytes, 0, 0, 0));
    check.equal(
        "reserve a page, and 1 EiB",
        [4096, 1 << 60].map(reserve),
        [1, 2],
    );

    let base: u64 = get!(gpu.cuMemAddressReserve(4 * PIECE, 0, 0, 0));
    let [first, second]: [u64; 2] =
        [(); 2].map(|()| get!(gpu.cuMemCreate(PIECE, &properties(0), 0)));
    let reach = |address| {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
        let mut seen_as = 0_u64;
        status!(gpu.cuPointerGetAttribute((&raw mut seen_as).cast(), attribute, address))
    };
    let access = |address| {
        let mut flags = 0;
        let status = status!(gpu.cuMemGetAccess(&mut flags, &CUmemLocation::device(0), address));
        (status, flags, reach(address))
    };
    check.equal("access to a bare reservation", access(base), (1, 0, 1));
    ok!(gpu.cuMemMap(base, PIECE, 0, first, 0));
    check.equal("access to a new mapping", access(base), (0, 0, 1));
    let map = |address, bytes| status!(gpu.cuMemMap(address, bytes, 0, second, 0));
    check.equal("map over a mapping", map(base, PIECE), 1);
    check.equal("map too much", map(base + PIECE as u64, 2 * PIECE), 801);
    check.equal("map beside it", map(base + PIECE as u64, PIECE), 0);
    check.equal("allow past the mappings", allow(gpu, base, 3 * PIECE), 1);
    check.equal("allow both at once", allow(gpu, base, 2 * PIECE), 0);
    check.equal(
        "access once allowed",
        access(base + PIECE as u64),
        (0, 3, 0),
    );

    let (stream, bytes, across) = (gpu.stream(), pattern(999), base + PIECE as u64 - 500);
    ok!(gpu.cuMemRelease(first));
    gpu.upload(across, &bytes, stream);
    let arrived = gpu.download(across, bytes.len(), stream);
    check.holds(
        "a copy crosses mappings, one of them released",
        arrived == bytes,
    );
    check.equal(
        "free under mappings",
        status!(gpu.cuMemAddressFree(base, 4 * PIECE)),
        1,
    );
    check.equal("unmap half", status!(gpu.cuMemUnmap(base, PIECE / 2)), 1);

    let (_watchdog, flag) = Watchdog::stall(gpu, stream, std::time::Duration::from_secs(3));
    ok!(gpu.cuMemUnmap(base + PIECE as u64, PIECE));
    let moved = mapped(gpu, second, PIECE);
    let is_stalled = crate::common::peek(flag, 4) == [0; 4];
    check.holds("unmap and map return beside a flag wait", is_stalled);
    let kept = gpu.download(moved, 499, gpu.stream());
    check.holds("contents move with the memory", kept == bytes[500..]);
}

pub fn descriptors(gpu: Gpu, check: &Check) {
    let export = |handle| {
        let mut raw = -1;
        let status =
            status!(gpu.cuMemExportToShareableHandle((&raw mut raw).cast(), handle, POSIX, 0));
        // SAFETY: the driver has opened it for the caller.
        (
            status,
            (status == 0).then(|| unsafe { OwnedFd::from_raw_fd(raw) }),
        )
    };
    let import = |descriptor: i32| {
        let (mut handle, raw) = (0, without_provenance_mut(descriptor as usize));
        (
            status!(gpu.cuMemImportFromShareableHandle(&mut handle, raw, POSIX)),
            handle,
        )
    };
    let private = get!(gpu.cuMemCreate(PIECE, &properties(0), 0));
    check.equal("export private memory", export(private).0, 1);
    let fabric = status!(gpu.cuMemCreate(&mut 0, PIECE, &properties(9), 0));
    check.unpromised("create with a fabric handle", fabric, 800);
    let pipe = std::io::pipe().unwrap();
    check.equal("import a pipe", import(pipe.0.as_raw_fd()).0, 999);

    let own = get!(gpu.cuMemCreate(2 * PIECE, &properties(1), 0));
    let (address, stream) = (mapped(gpu, own, 2 * PIECE), gpu.stream());
    gpu.fill(address, 7, 2 * PIECE, stream);
    gpu.sync(stream);
    let descriptor = export(own).1.unwrap();
    ok!(gpu.cuMemUnmap(address, 2 * PIECE));
    ok!(gpu.cuMemRelease(own));
    let (status, imported) = import(descriptor.as_raw_fd());
    check.equal("import what only a descriptor holds", status, 0);
    drop(descriptor);
    check.equal("export an import", export(imported).0, 1);
    check.equal(
        "map part of it",
        status!(gpu.cuMemMap(address, PIECE, 0, imported, 0)),
        801,
    );
    let bytes = gpu.download(mapped(gpu, imported, 2 * PIECE), 2 * PIECE, stream);
    check.holds("its contents", bytes.iter().all(|&byte| byte == 7));
}
