//! Short forms of raw driver calls. Those that return no status panic on failure.

#![allow(dead_code, reason = "each test program uses a part")]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

use cuda_sys_lazy::sys::*;
use cuda_sys_lazy::{Driver, Error};

/// The status of a driver call.
macro_rules! status {
    ($gpu:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        #[allow(unused_unsafe, reason = "an argument may be another call")]
        // SAFETY: the tests pass valid pointers, and bad handles only to a driver that checks them.
        let result = unsafe { $gpu.0.$function($($argument),*) };
        $crate::common::code(result)
    }};
}

/// A driver call that must succeed.
macro_rules! ok {
    ($gpu:ident.$function:ident($($argument:expr),* $(,)?)) => {
        assert_eq!(status!($gpu.$function($($argument),*)), 0, stringify!($function))
    };
}

/// The result of a driver call that must succeed, and that takes a pointer to its result first.
macro_rules! get {
    ($gpu:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        let mut out = Default::default();
        ok!($gpu.$function(&mut out, $($argument),*));
        out
    }};
}

mod graph;

#[allow(unused_imports, reason = "each test program uses a part")]
pub use graph::RELAXED;

pub const AT_LEAST: u32 = 0;
pub const EQUAL: u32 = 1;

/// The source of the built-in kernel `add_u32`.
pub const ADD_PTX: &CStr = c"
.version 7.0
.target sm_75
.address_size 64
.visible .entry add_u32(.param .u64 data, .param .u32 count, .param .u32 amount)
{
    .reg .pred %p;
    .reg .b32 %r<7>;
    .reg .b64 %a<3>;
    ld.param.u64 %a0, [data];
    ld.param.u32 %r0, [count];
    ld.param.u32 %r1, [amount];
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r3, %ntid.x;
    mov.u32 %r4, %tid.x;
    mad.lo.u32 %r5, %r2, %r3, %r4;
    setp.ge.u32 %p, %r5, %r0;
    @%p bra DONE;
    mul.wide.u32 %a1, %r5, 4;
    add.u64 %a2, %a0, %a1;
    ld.u32 %r6, [%a2];
    add.u32 %r6, %r6, %r1;
    st.u32 [%a2], %r6;
DONE:
    ret;
}
";

pub fn code(result: Result<(), Error>) -> u32 {
    result.map_or_else(
        |error| error.status().unwrap_or_else(|| panic!("{error}")).0,
        |()| 0,
    )
}

pub fn pattern(length: usize) -> Vec<u8> {
    (0..length)
        .map(|index| (index ^ (index >> 8)).wrapping_mul(37).wrapping_add(11) as u8)
        .collect()
}

/// A word of pinned memory, to be used only until that is freed.
pub fn word(address: u64) -> &'static AtomicU32 {
    // SAFETY: the tests pass aligned addresses in live pinned memory.
    unsafe { AtomicU32::from_ptr(address as *mut u32) }
}

pub fn peek(address: u64, length: usize) -> Vec<u8> {
    // SAFETY: the tests pass ranges of live pinned or managed memory.
    unsafe { std::slice::from_raw_parts(address as *const u8, length) }.to_vec()
}

pub fn poke(address: u64, bytes: &[u8]) {
    // SAFETY: the tests pass ranges of live pinned or managed memory.
    unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
}

pub fn write_op(address: u64, value: u32) -> CUstreamBatchMemOpParams {
    let mut write = CUstreamMemOpWriteValueParams::default();
    write.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.address = address;
    write.anon1.value = value;
    let mut operation = CUstreamBatchMemOpParams::default();
    operation.writeValue = write;
    operation
}

pub fn copy_2d(to: (u64, usize), from: (u64, usize), width: usize, height: usize) -> CUDA_MEMCPY2D {
    let mut copy = CUDA_MEMCPY2D::default();
    copy.srcMemoryType = CUmemorytype::CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = from.0;
    copy.srcPitch = from.1;
    copy.dstMemoryType = CUmemorytype::CU_MEMORYTYPE_UNIFIED;
    copy.dstDevice = to.0;
    copy.dstPitch = to.1;
    copy.WidthInBytes = width;
    copy.Height = height;
    copy
}

/// The data for `run_boxed`.
fn boxed(body: impl FnOnce() + Send + 'static) -> *mut c_void {
    Box::into_raw(Box::new(Box::new(body) as Box<dyn FnOnce() + Send>)).cast()
}

unsafe extern "system" fn run_boxed(data: *mut c_void) {
    // SAFETY: `data` is from `boxed`, and the driver calls this at most once.
    unsafe { Box::from_raw(data.cast::<Box<dyn FnOnce() + Send>>())() }
}

#[derive(Clone, Copy)]
pub struct Gpu(pub Driver);

impl Gpu {
    /// Initialises the driver and makes device 0's primary context current.
    pub fn start(driver: Driver) -> Self {
        let gpu = Self(driver);
        ok!(gpu.cuInit(0));
        gpu.enter(0);
        gpu
    }

    /// Makes a device's primary context current.
    pub fn enter(self, device: i32) -> CUcontext {
        let context = get!(self.cuDevicePrimaryCtxRetain(device));
        ok!(self.cuCtxSetCurrent(context));
        context
    }

    pub fn current(self) -> CUcontext {
        get!(self.cuCtxGetCurrent())
    }

    pub fn attribute(self, attribute: u32) -> i32 {
        get!(self.cuDeviceGetAttribute(CUdevice_attribute(attribute), 0))
    }

    /// A stream that is not ordered with the legacy one.
    pub fn stream(self) -> CUstream {
        get!(self.cuStreamCreate(1))
    }

    pub fn event(self) -> CUevent {
        get!(self.cuEventCreate(0))
    }

    pub fn record(self, stream: CUstream) -> CUevent {
        let event = self.event();
        ok!(self.cuEventRecord(event, stream));
        event
    }

    /// Makes `waiter` wait for what `stream`, of the current context, has been given so far.
    pub fn order(self, stream: CUstream, waiter: CUstream) {
        let event = self.record(stream);
        ok!(self.cuStreamWaitEvent(waiter, event, 0));
        ok!(self.cuEventDestroy_v2(event));
    }

    pub fn sync(self, stream: CUstream) {
        ok!(self.cuStreamSynchronize(stream));
    }

    pub fn alloc(self, bytes: usize) -> u64 {
        get!(self.cuMemAlloc_v2(bytes))
    }

    pub fn pinned(self, bytes: usize) -> u64 {
        let pointer: *mut c_void = get!(self.cuMemHostAlloc(bytes, 3));
        pointer as u64
    }

    /// Eight zero bytes of pinned memory.
    pub fn flag(self) -> u64 {
        let flag = self.pinned(8);
        poke(flag, &[0; 8]);
        flag
    }

    pub fn pool(self, device: i32) -> CUmemoryPool {
        let mut properties = CUmemPoolProps::default();
        properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = CUmemLocation::device(device);
        get!(self.cuMemPoolCreate(&properties))
    }

    pub fn pool_access(self, pool: CUmemoryPool, device: i32) -> u32 {
        let flags: CUmemAccess_flags =
            get!(self.cuMemPoolGetAccess(pool, &mut CUmemLocation::device(device)));
        flags.0
    }

    pub fn set_pool_access(self, pool: CUmemoryPool, device: i32, flags: u32) -> u32 {
        let mut access = CUmemAccessDesc::default();
        access.location = CUmemLocation::device(device);
        access.flags = CUmemAccess_flags(flags);
        status!(self.cuMemPoolSetAccess(pool, &access, 1))
    }

    pub fn fill(self, address: u64, byte: u8, count: usize, stream: CUstream) {
        ok!(self.cuMemsetD8Async(address, byte, count, stream));
    }

    pub fn copy(self, to: u64, from: u64, bytes: usize, stream: CUstream) {
        ok!(self.cuMemcpyAsync(to, from, bytes, stream));
    }

    pub fn upload(self, to: u64, bytes: &[u8], stream: CUstream) {
        ok!(self.cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream));
    }

    pub fn download(self, from: u64, length: usize, stream: CUstream) -> Vec<u8> {
        let mut bytes = vec![0; length];
        ok!(self.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, length, stream));
        bytes
    }

    pub fn wait(self, stream: CUstream, flag: u64, value: u32) {
        ok!(self.cuStreamWaitValue32_v2(stream, flag, value, AT_LEAST));
    }

    pub fn signal(self, stream: CUstream, flag: u64, value: u32) {
        ok!(self.cuStreamWriteValue32_v2(stream, flag, value, 0));
    }

    pub fn module(self, ptx: &CStr) -> CUmodule {
        get!(self.cuModuleLoadData(ptx.as_ptr().cast()))
    }

    pub fn function(self, module: CUmodule, name: &CStr) -> CUfunction {
        get!(self.cuModuleGetFunction(module, name.as_ptr()))
    }

    /// Launches a kernel with the parameters of `add_u32`, in one block of `count` threads.
    pub fn launch(
        self,
        function: CUfunction,
        mut data: u64,
        mut count: u32,
        mut amount: u32,
        stream: CUstream,
    ) -> u32 {
        let mut parameters: [*mut c_void; 3] = [
            (&raw mut data).cast(),
            (&raw mut count).cast(),
            (&raw mut amount).cast(),
        ];
        status!(self.cuLaunchKernel(
            function,
            1,
            1,
            1,
            count,
            1,
            1,
            0,
            stream,
            parameters.as_mut_ptr(),
            null_mut()
        ))
    }

    /// Queues `body` as a host function.
    pub fn then(self, stream: CUstream, body: impl FnOnce() + Send + 'static) {
        ok!(self.cuLaunchHostFunc(stream, Some(run_boxed), boxed(body)));
    }

    /// Queues a stream callback that stores its status in `seen`.
    pub fn report_status(self, stream: CUstream, seen: &'static AtomicU32) {
        unsafe extern "system" fn run(_: CUstream, status: CUresult, seen: *mut c_void) {
            word(seen as u64).store(status.0, std::sync::atomic::Ordering::SeqCst);
        }
        ok!(self.cuStreamAddCallback(stream, Some(run), seen.as_ptr().cast(), 0));
    }
}

/// Whether `condition` comes to hold within five seconds.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = std::time::Instant::now();
    while !condition() {
        if start.elapsed().as_secs() >= 5 {
            return false;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    true
}
