//! Twins, skipped kernels and the variables of modules.

use std::ffi::CStr;
use std::ptr::null_mut;

use cuda_sim::Kind;

use crate::common::*;
use crate::{kinds, start, twins, twins_on};

const OTHER_PTX: &CStr = c"
.version 7.0
.target sm_75
.global .u8 byte = 7;
.entry other(.param .u64 data) {}
.entry add_u32(.param .u32 count) {}
";

#[test]
fn a_kernel_needs_a_twin_with_its_parameters() {
    for name in [c"other", c"add_u32"] {
        twins_on("", Kind::NotModelled, |machine, gpu, correct| {
            if correct {
                machine.register_kernel("other", &[8], |_| ());
                machine.register_kernel("add_u32", &[4], |_| ());
            }
            let function = gpu.function(gpu.module(OTHER_PTX), name);
            assert_eq!(gpu.launch(function, 0, 1, 0, gpu.stream()) == 0, correct);
        });
    }
}

#[test]
fn a_skipped_kernel_keeps_its_place_and_twins_still_run() {
    let (machine, gpu) = start("kernels=skip");
    let (stream, memory, flag) = (gpu.stream(), gpu.alloc(4), gpu.flag());
    let other = gpu.function(gpu.module(OTHER_PTX), c"other");
    let add = gpu.function(gpu.module(ADD_PTX), c"add_u32");
    gpu.fill(memory, 0, 4, stream);
    gpu.wait(stream, flag, 1);
    assert_eq!(
        [other, add].map(|it| gpu.launch(it, memory, 1, 2, stream)),
        [0, 0]
    );
    machine.run_ready();
    assert_eq!(machine.live().pending, 3);
    poke(flag, &[1]);
    assert_eq!(gpu.download(memory, 4, stream), [2, 0, 0, 0]);
    assert_eq!(kinds(&machine), []);
}

#[test]
fn a_twin_reaches_its_modules_variables() {
    let (machine, gpu) = start("");
    machine.register_kernel("other", &[8], |launch| {
        let (mut byte, address) = ([0], launch.global("byte").unwrap());
        assert_eq!(launch.global("word"), None);
        launch.read(address, &mut byte);
        launch.write(launch.u64(0), &byte);
    });
    let (stream, memory) = (gpu.stream(), gpu.alloc(1));
    gpu.launch(
        gpu.function(gpu.module(OTHER_PTX), c"other"),
        memory,
        1,
        0,
        stream,
    );
    assert_eq!(gpu.download(memory, 1, stream), [7]);
    assert_eq!(kinds(&machine), []);
}

#[test]
fn a_variable_ends_with_its_module() {
    for is_queued_first in [false, true] {
        twins(Kind::UseAfterFree, |gpu, correct| {
            let (stream, module) = (gpu.stream(), gpu.module(OTHER_PTX));
            let byte = get!(gpu.cuModuleGetGlobal_v2(null_mut(), module, c"byte".as_ptr()));
            if correct || is_queued_first {
                gpu.fill(byte, 0, 1, stream);
            }
            if correct {
                gpu.sync(stream);
            }
            ok!(gpu.cuModuleUnload(module));
            if !correct && !is_queued_first {
                assert_eq!(status!(gpu.cuMemsetD8Async(byte, 0, 1, stream)), 1);
            }
        });
    }
}

#[test]
fn managed_memory_is_not_freed_under_a_prefetch() {
    twins(Kind::UseAfterFree, |gpu, correct| {
        let (stream, memory) = (gpu.stream(), get!(gpu.cuMemAllocManaged(8, 1)));
        ok!(gpu.cuMemPrefetchAsync(memory, 8, 1, stream));
        if correct {
            gpu.sync(stream);
        }
        ok!(gpu.cuMemFree_v2(memory));
    });
}

#[test]
fn a_cubin_is_not_modelled() {
    let (machine, gpu) = start("");
    assert_eq!(
        status!(gpu.cuModuleLoadData(&mut null_mut(), c"\x7fELF\x02".as_ptr().cast())),
        801
    );
    assert_eq!(kinds(&machine), [Kind::NotModelled]);
}
