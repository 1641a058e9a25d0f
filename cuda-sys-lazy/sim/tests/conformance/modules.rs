//! What a module declares, the compiler's log, and the settings and hints that go with kernels.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cuda_sys_lazy::sys::*;

use crate::Check;
use crate::common::*;

const PTX: &CStr = c"
.version 7.0
.target sm_75
.address_size 64
.visible .global .align 4 .u32 counter;
.visible .const .align 2 .s16 table[3] = {258, -1};
.visible .entry mixed(.param .u8 a, .param .u64 b, .param .align 16 .b8 c[32], .param .f32 d)
{
    .shared .align 4 .b8 tile[1024];
    .reg .b32 %r;
    ld.volatile.shared.u32 %r, [tile];
    st.global.u32 [counter], %r;
    ret;
}
";

pub fn declarations(gpu: Gpu, check: &Check) {
    let (module, stream) = (gpu.module(PTX), gpu.stream());
    let global = |name: &CStr| {
        let (mut address, mut size) = (0, 0);
        let status =
            status!(gpu.cuModuleGetGlobal_v2(&mut address, &mut size, module, name.as_ptr()));
        if status == 0 {
            Ok((address, size))
        } else {
            Err(status)
        }
    };
    let contents = |name| global(name).map(|(address, size)| gpu.download(address, size, stream));
    check.equal(
        "a variable starts as zeros",
        contents(c"counter"),
        Ok(vec![0; 4]),
    );
    check.equal(
        "or as initialised",
        contents(c"table"),
        Ok(vec![2, 1, 255, 255, 0, 0]),
    );
    check.equal("a missing variable", contents(c"tile2"), Err(500));
    let (counter, _) = global(c"counter").unwrap();
    gpu.fill(counter, 3, 4, stream);
    check.equal(
        "a variable keeps what is written",
        contents(c"counter"),
        Ok(vec![3; 4]),
    );
    check.unpromised("freeing a variable", status!(gpu.cuMemFree_v2(counter)), 1);

    let mixed = gpu.function(module, c"mixed");
    let attribute = |it| -> i32 { get!(gpu.cuFuncGetAttribute(CUfunction_attribute(it), mixed)) };
    check.equal("static shared memory", attribute(1), 1024);
    check.equal("and what it leaves", attribute(8), 47 << 10);
    check.unpromised(
        "constant bytes and the PTX's target",
        [2, 5].map(attribute),
        [6, 75],
    );
    if gpu
        .0
        .is_available(cuda_sys_lazy::Function::cuFuncGetParamInfo)
    {
        let parameter = |index| {
            let (mut offset, mut size) = (0, 0);
            let status = status!(gpu.cuFuncGetParamInfo(mixed, index, &mut offset, &mut size));
            if status == 0 {
                Ok((offset, size))
            } else {
                Err(status)
            }
        };
        let expected = [Ok((0, 1)), Ok((8, 8)), Ok((16, 32)), Ok((48, 4)), Err(1)];
        check.equal("parameters", [0, 1, 2, 3, 4].map(parameter), expected);
    }
}

pub fn logs(gpu: Gpu, check: &Check) {
    let load = |ptx: &CStr, capacity: usize| {
        let mut log = vec![0_u8; capacity + 1];
        let mut keys = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), capacity as *mut c_void];
        let image = ptx.as_ptr().cast();
        let status = status!(gpu.cuModuleLoadDataEx(
            &mut null_mut(),
            image,
            2,
            keys.as_mut_ptr(),
            values.as_mut_ptr()
        ));
        (
            status,
            CStr::from_bytes_until_nul(&log)
                .unwrap()
                .to_string_lossy()
                .into_owned(),
        )
    };
    check.equal("good PTX", load(ADD_PTX, 4096), (0, String::new()));
    let stray = c".version 7.0\n.target sm_75\n.address_size 64\n.entry k() { ret; }\n}\n";
    let (status, log) = load(stray, 4096);
    check.equal(
        "a stray brace, and its line",
        (status, log.contains("line 5")),
        (218, true),
    );
    check.holds("a log is cut to its buffer", load(stray, 8).1.len() <= 8);
    let refusal = |ptx| {
        let (status, log) = load(ptx, 4096);
        (status, !log.is_empty())
    };
    check.equal(
        "no target",
        refusal(c".version 7.0\n.entry k() { ret; }\n"),
        (218, true),
    );
    check.unpromised(
        "a version from the future",
        refusal(c".version 99.0\n.target sm_75\n"),
        (222, true),
    );
    check.equal(
        "a missing file",
        status!(gpu.cuModuleLoad(&mut null_mut(), c"no such file.ptx".as_ptr())),
        301,
    );
}

pub fn context_limits(gpu: Gpu, check: &Check) {
    let read = |limit| -> usize { get!(gpu.cuCtxGetLimit(CUlimit(limit))) };
    let set = |limit, value| status!(gpu.cuCtxSetLimit(CUlimit(limit), value));
    check.equal("the stack and the heap", [0, 2].map(read), [1024, 8 << 20]);
    check.equal("setting them", [set(0, 2048), set(2, 16 << 20)], [0, 0]);
    check.equal("reading them back", [0, 2].map(read), [2048, 16 << 20]);
    check.unpromised("a stack of 1 GiB", set(0, 1 << 30), 1);
    check.unpromised("the depth of synchronisation", set(3, 2), 215);
    check.unpromised("an unknown limit", set(99, 0), 1);
    ok!(gpu.cuCtxSetCacheConfig(CUfunc_cache(1)));
    check.equal(
        "the cache preference",
        get!(gpu.cuCtxGetCacheConfig()),
        CUfunc_cache(1),
    );
}

pub fn managed_memory(gpu: Gpu, check: &Check) {
    let (stream, plain) = (gpu.stream(), gpu.alloc(64));
    let managed = get!(gpu.cuMemAllocManaged(64, 1));
    let prefetch = |address, device| status!(gpu.cuMemPrefetchAsync(address, 64, device, stream));
    let advise = |address, advice| {
        status!(gpu.cuMemAdvise_v2(address, 64, CUmem_advise(advice), CUmemLocation::device(0)))
    };
    poke(managed, &pattern(64));
    check.equal(
        "prefetching to a device and the host",
        [0, -1].map(|it| prefetch(managed, it)),
        [0, 0],
    );
    check.equal(
        "to a location",
        status!(gpu.cuMemPrefetchAsync_v2(managed, 64, CUmemLocation::device(0), 0, stream)),
        0,
    );
    check.equal(
        "all advice",
        [1, 2, 3, 4, 5, 6].map(|it| advise(managed, it)),
        [0; 6],
    );
    check.equal(
        "the bytes stay",
        gpu.download(managed, 64, stream),
        pattern(64),
    );
    check.equal(
        "hints about plain memory",
        [prefetch(plain, 0), advise(plain, 1)],
        [1, 1],
    );
    check.unpromised("a device that does not exist", prefetch(managed, 99), 101);
    ok!(gpu.cuStreamBeginCapture_v2(stream, RELAXED));
    let captured = (
        prefetch(managed, 0),
        status!(gpu.cuStreamEndCapture(stream, &mut null_mut())),
    );
    check.unpromised("capturing a prefetch", captured, (900, 901));
}
