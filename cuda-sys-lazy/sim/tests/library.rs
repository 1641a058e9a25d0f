//! `libcuda_sim.so`, loaded as any driver is. It has one machine, so each test runs in a process of its own.

#![cfg(target_os = "linux")]

#[macro_use]
mod common;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use common::*;
use cuda_sys_lazy::sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
use cuda_sys_lazy::{Driver, Function};

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn fork() -> c_int;
    fn waitpid(process: c_int, status: *mut c_int, options: c_int) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

fn path() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libcuda_sim.so")
}

/// Calls one of the `cudaSim*` exports.
macro_rules! control {
    ($name:literal($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        let path = std::ffi::CString::new(path().to_str().unwrap()).unwrap();
        // SAFETY: the library is ours, and that is the export's signature.
        unsafe {
            let address = dlsym(dlopen(path.as_ptr(), 2), $name.as_ptr());
            assert!(!address.is_null());
            std::mem::transmute::<*mut c_void, extern "system" fn($($type),*) $(-> $result)?>(address)($($argument),*)
        }
    }};
}

fn live(name: &CStr, device: c_int) -> i64 {
    control!(c"cudaSimLive"(name.as_ptr() => *const c_char, device => c_int) -> i64)
}

/// Runs `program` in a child with `CUDA_SIM` set to `spec`, and returns its `cuda-sim:` lines.
fn lines_of(spec: &str, program: fn(Driver)) -> Vec<String> {
    if std::env::var_os("CUDA_SIM_TEST_CHILD").is_some() {
        program(Driver::open(path()).unwrap());
        std::process::exit(42);
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
        ])
        .envs([("CUDA_SIM_TEST_CHILD", "1"), ("CUDA_SIM", spec)])
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(42), "{stderr}");
    stderr
        .lines()
        .filter(|line| line.starts_with("cuda-sim:"))
        .map(str::to_owned)
        .collect()
}

#[test]
fn it_is_a_driver_with_controls() {
    let lines = lines_of("devices=3", |driver| {
        let gpu = Gpu::start(driver);
        gpu.enter(2);
        let (stream, memory) = (gpu.stream(), gpu.alloc(64));
        gpu.upload(memory, &pattern(64), stream);
        assert_eq!(gpu.download(memory, 64, stream), pattern(64));
        assert_eq!(
            [
                live(c"device_bytes", 2),
                live(c"active", 1),
                live(c"streams", 0),
                live(c"nonsense", 0)
            ],
            [64, 0, 1, -1]
        );

        assert_eq!(control!(c"cudaSimViolations"() -> u64), 0);
        gpu.fill(memory, 0, 64, stream);
        gpu.fill(memory, 0, 64, gpu.stream());
        assert_eq!(control!(c"cudaSimFinish"() -> u64), 1);

        let allocate = || [(); 2].map(|()| status!(gpu.cuMemAlloc_v2(&mut 0, 1)));
        for (nth, expected) in [(2, [0, 2]), (0, [2, 2])] {
            control!(c"cudaSimFail"(c"cuMemAlloc".as_ptr() => *const c_char, nth => c_int, 2 => c_int));
            assert_eq!(allocate(), expected);
        }
        control!(c"cudaSimClearFailures"());
        control!(c"cudaSimFault"(2 => c_int, 719 => c_int));
        assert_eq!(allocate(), [719; 2]);
    });
    assert!(lines.len() == 1 && lines[0].contains("Race"), "{lines:?}");
}

#[test]
fn every_export_is_there_and_one_with_no_model_is_reported() {
    let lines = lines_of("version=12.8", |driver| {
        let gpu = Gpu::start(driver);
        assert!(Function::all().all(|it| driver.is_available(it)));
        assert_eq!(status!(gpu.cuGraphCreate(&mut null_mut(), 0)), 801);
        // A driver of this version lacks it, so a program may ask.
        assert_eq!(status!(gpu.cuLogsCurrent(&mut 0, 0)), 801);
    });
    assert!(
        lines.len() == 1 && lines[0].contains("NotModelled: cuGraphCreate"),
        "{lines:?}"
    );
}

#[test]
fn a_per_thread_export_takes_a_null_stream_for_the_threads_own() {
    let lines = lines_of("", |driver| {
        let gpu = Gpu::start(driver);
        let id = |stream| {
            let mut ids = [0; 2];
            ok!(gpu.cuStreamGetId(stream, &mut ids[0]));
            ok!(gpu.cuStreamGetId_ptsz(stream, &mut ids[1]));
            ids
        };
        assert_eq!(
            id(null_mut()),
            [id(CU_STREAM_LEGACY)[1], id(CU_STREAM_PER_THREAD)[0]]
        );
        assert_ne!(id(CU_STREAM_LEGACY), id(CU_STREAM_PER_THREAD));
    });
    assert_eq!(lines, [""; 0]);
}

#[test]
fn a_bad_description_fails_init() {
    let lines = lines_of("peer=perhaps", |driver| {
        let gpu = Gpu(driver);
        assert_eq!(status!(gpu.cuInit(0)), 1);
    });
    assert!(
        lines.len() == 1 && lines[0].contains("peer=perhaps"),
        "{lines:?}"
    );
}

#[test]
fn leaks_are_reported_only_on_request() {
    let leak = |driver| _ = Gpu::start(driver).alloc(24);
    assert_eq!(lines_of("", leak), [""; 0]);
    let lines = lines_of("leaks=1", leak);
    assert!(
        lines.len() == 1 && lines[0].contains("Leak") && lines[0].contains("24 bytes"),
        "{lines:?}"
    );
}

/// Whether `body` returns true in a forked child.
fn holds_after_fork(body: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child only runs `body` and exits.
    let child = unsafe { fork() };
    if child == 0 {
        _exit((!body()).into());
    }
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    unsafe { waitpid(child, &mut status, 0) };
    status == 0
}

#[test]
fn only_a_child_forked_before_init_may_call() {
    let lines = lines_of("", |driver| {
        assert!(holds_after_fork(|| Gpu::start(driver).alloc(1) != 0));
        let gpu = Gpu::start(driver);
        // Some of the forks find the machine's lock held by this thread, which the child lacks.
        std::thread::spawn(move || while status!(gpu.cuDeviceGetCount(&mut 0)) == 0 {});
        for _ in 0..20 {
            assert!(holds_after_fork(|| status!(gpu.cuCtxSynchronize()) == 3));
        }
    });
    assert!(
        lines.len() == 20 && lines.iter().all(|line| line.contains("fork")),
        "{lines:?}"
    );
}

#[test]
fn the_progress_thread_sleeps_when_nothing_is_pending() {
    let lines = lines_of("", |driver| {
        let gpu = Gpu::start(driver);
        let flag = gpu.flag();
        gpu.signal(gpu.stream(), flag, 1);
        assert!(eventually(|| word(flag).load(SeqCst) == 1));
        let switches = || {
            std::thread::sleep(Duration::from_millis(200));
            let tasks = std::fs::read_dir("/proc/self/task").unwrap();
            let mut statuses = tasks
                .map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap());
            let status = statuses
                .find(|status| status.starts_with("Name:\tcuda-sim\n"))
                .unwrap();
            status
                .lines()
                .find(|line| line.starts_with("voluntary_ctxt_switches"))
                .unwrap()
                .to_owned()
        };
        assert_eq!(switches(), switches());
    });
    assert_eq!(lines, [""; 0]);
}
