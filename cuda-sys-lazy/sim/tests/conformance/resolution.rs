//! `cuGetProcAddress`.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cuda_sys_lazy::sys::*;

use crate::Check;
use crate::common::*;

pub fn proc_addresses(gpu: Gpu, check: &Check) {
    let resolve = |name: &CStr, version, flags| {
        let (mut address, mut result) = (null_mut(), CUdriverProcAddressQueryResult::default());
        let status = status!(gpu.cuGetProcAddress_v2(
            name.as_ptr(),
            &mut address,
            version,
            flags,
            &mut result
        ));
        (status, result.0, address)
    };
    let address = |name, version, flags| resolve(name, version, flags).2;
    let allocate = address(c"cuMemAlloc", 12000, 0);
    assert!(!allocate.is_null());
    let mut memory = 0;
    // SAFETY: that is the signature of `cuMemAlloc_v2`, and `memory` outlives the call.
    let status = unsafe {
        std::mem::transmute::<*mut c_void, unsafe extern "system" fn(*mut u64, usize) -> u32>(
            allocate,
        )(&mut memory, 8)
    };
    check.equal(
        "a call through an address",
        (status, status!(gpu.cuMemFree_v2(memory))),
        (0, 0),
    );
    check.equal(
        "an unknown name",
        resolve(c"cuNothing", 12000, 0),
        (0, 1, null_mut()),
    );
    check.equal(
        "a name that is too new",
        resolve(c"cuStreamGetId", 11000, 0),
        (0, 2, null_mut()),
    );
    check.unpromised(
        "a name with its suffix",
        resolve(c"cuMemAlloc_v2", 12000, 0),
        (0, 1, null_mut()),
    );
    check.unpromised(
        "a version above the driver's",
        resolve(c"cuInit", 99000, 0).0,
        1,
    );
    let [old, same, new] = [3020, 11000, 11040].map(|version| address(c"cuCtxCreate", version, 0));
    check.holds("a version chooses the form", old == same && old != new);
    let has_twin = |name| address(name, 12000, 2) != address(name, 12000, 1);
    check.equal(
        "per-thread twins",
        [c"cuStreamQuery", c"cuInit"].map(has_twin),
        [true, false],
    );
}
