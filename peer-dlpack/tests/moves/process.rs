//! What concerns the whole process: its environment, its threads, fork and exit.
#![cfg(target_os = "linux")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{self, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use peer_dlpack::{Device, ErrorKind, Handoff, Mover, Options, RouteChoice, RouteKind, Tensor};

use crate::common::*;

const CHILD: &str = "PEER_DLPACK_TEST_CHILD";
const ROUTE: &str = "PEER_DLPACK_ROUTE";
const GPUS: [Device; 2] = [Device::Cuda(0), Device::Cuda(1)];

/// Runs this test again in a process of its own for each of `values` of `variable`. There it runs
/// `body`, and must then exit with 0 and nothing on standard error.
fn in_children(variable: &str, values: &[&str], body: impl FnOnce(&str)) {
    const FINISHED: &str = "the child ran its body";
    if env::var_os(CHILD).is_some() {
        body(&env::var(variable).unwrap());
        println!("{FINISHED}");
        process::exit(0);
    }
    for value in values {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", "--nocapture", thread::current().name().unwrap()])
            .envs([(CHILD, "1"), (variable, value)])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let start = Instant::now();
        while child.try_wait().unwrap().is_none() {
            if start.elapsed() > Duration::from_secs(30) {
                child.kill().unwrap();
            }
            thread::sleep(Duration::from_millis(5));
        }
        let output = child.wait_with_output().unwrap();
        let [out, errors] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
        assert!(
            output.status.success() && errors.is_empty() && out.contains(FINISHED),
            "{variable}={value}: {}\n{out}\n{errors}",
            output.status
        );
    }
}

fn in_child(body: impl FnOnce()) {
    in_children(CHILD, &["1"], |_| body());
}

fn in_fork(body: impl FnOnce()) {
    // SAFETY: the process is this test's own. The child never returns, and an alarm ends a hang.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0, "the forked child failed");
    }
}

/// Each thread's name, and how often it has been switched to.
fn threads() -> Vec<(String, Vec<String>)> {
    let describe = |task: std::io::Result<fs::DirEntry>| {
        let status = fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
        let name = status.lines().next()?.to_owned();
        Some((name, switches.map(str::to_owned).collect()))
    };
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(describe).collect()
}

#[test]
fn the_environment_sets_the_route_and_a_call_overrides_it() {
    let values = ["", "auto", "STAGED", " Direct ", "peer", "staged,direct"];
    in_children(ROUTE, &values, |value| {
        let wanted = match value {
            "" | "auto" => RouteChoice::Auto,
            "STAGED" => RouteChoice::Staged,
            " Direct " => RouteChoice::Direct,
            _ => {
                let words = [ROUTE, value, "auto", "direct", "staged"];
                assert_refused(Mover::new(), ErrorKind::InvalidArgument, &words);
                Mover::builder().route(RouteChoice::Auto).build().unwrap();
                return;
            }
        };
        let world = World::simulated("peer=one-way");
        let kind = |src, dst, options| {
            let route = world.mover.route(GPUS[src], GPUS[dst], &options);
            route.map(|route| route.kind).map_err(|error| error.kind())
        };
        let kinds = match wanted {
            RouteChoice::Auto => [Ok(RouteKind::Staged), Ok(RouteKind::Direct)],
            RouteChoice::Staged => [Ok(RouteKind::Staged); 2],
            _ => [Err(ErrorKind::RouteImpossible), Ok(RouteKind::Direct)],
        };
        assert_eq!([kind(0, 1, blocking()), kind(1, 0, blocking())], kinds);
        let src = world.tensor(Place::Plain(1), &[1; 100]);
        world.machine().clear_calls();
        world.mover.to(&src, GPUS[0], &blocking()).unwrap();
        assert_eq!(
            world.calls("cuMemcpyPeer") == 0,
            wanted == RouteChoice::Staged
        );
        let auto = blocking().route(RouteChoice::Auto);
        assert_eq!(kind(1, 0, auto), Ok(RouteKind::Direct));
    });
}

#[test]
fn a_new_mover_needs_no_driver_and_starts_no_thread() {
    in_children("CUDA_SYS_LAZY_LIB", &["/no/such/driver.so"], |path| {
        let before = threads().len();
        let (mover, tensor) = (Mover::new().unwrap(), Tensor::from_vec(vec![1_u8, 2]));
        assert_eq!(mover.to_vec::<u8>(&tensor).unwrap(), [1, 2]);
        mover.trim().unwrap();
        assert_eq!(threads().len(), before);
        let moved = mover.to(&tensor, GPUS[0], &blocking());
        assert_refused(moved, ErrorKind::Unavailable, &[path]);
    });
}

#[test]
fn no_thread_of_ours_wakes_while_idle() {
    in_child(|| {
        let world = World::new().warm();
        let (stream, src) = (world.new_stream(0), Tensor::from_vec(pattern(8 * MIB, 1)));
        let options = Options::new().on(&stream);
        let first = world.mover.to(&src, GPUS[0], &options).unwrap();
        let second = world.mover.to(&first, GPUS[1], &options).unwrap();
        let exported = second.to_dlpack(Handoff::Unordered).unwrap();
        // SAFETY: the export is given up here.
        drop((first, second, unsafe {
            Tensor::from_dlpack(exported.as_ptr())
        }));
        world.mover.synchronize().unwrap();
        let ours = || {
            let mut threads = threads();
            threads
                .retain(|(name, _)| name.contains("peer-dlpack") || name.contains("cuda-release"));
            threads
        };
        assert!(!ours().is_empty());
        // On a busy machine they take a while to fall asleep.
        let is_quiet = |_| {
            let before = ours();
            thread::sleep(Duration::from_secs(1));
            ours() == before
        };
        assert!((0..15).any(is_quiet), "{:?}", ours());
    });
}

#[test]
fn a_child_forked_before_first_use_works() {
    in_child(|| {
        let (mover, tensor) = (Mover::new().unwrap(), Tensor::from_vec(pattern(4 * MIB, 1)));
        // This starts the copying threads, which the child does not inherit.
        mover.to_vec::<u8>(&tensor).unwrap();
        in_fork(|| {
            assert!(mover.to_vec::<u8>(&tensor).unwrap() == pattern(4 * MIB, 1));
            let world = World::new();
            WAYS.into_iter()
                .for_each(|way| world.assert_moves(way, 2 * MIB));
        });
    });
}

/// The simulator reports a driver call in the child on standard error.
#[test]
fn a_child_forked_after_first_use_gets_errors_and_drops_without_the_driver() {
    in_child(|| {
        let world = World::new();
        let (mover, stream) = (world.builder().build().unwrap(), world.new_stream(0));
        let host = Tensor::from_vec(pattern(MIB, 1));
        let pinned = Tensor::from_pinned(world.context(0).alloc_pinned::<u8>(9).unwrap()).unwrap();
        let done = mover.to(&host, GPUS[0], &blocking()).unwrap();
        let exported = done.to_dlpack(Handoff::Wait).unwrap();
        let stall = Stall::new(&stream);
        let options = Options::new().route(RouteChoice::Staged).on(&stream);
        let pending = mover.to(&done, GPUS[1], &options).unwrap();
        let mut inherited = Some((mover, done, pending, pinned));
        in_fork(|| {
            let (mover, done, pending, pinned) = inherited.take().unwrap();
            for result in [
                mover.to(&host, GPUS[0], &blocking()).map(drop),
                mover.to(&done, Device::Cpu, &options).map(drop),
                mover.to_vec::<u8>(&done).map(drop),
                mover.route(GPUS[0], GPUS[1], &blocking()).map(drop),
                mover.warm_up(&GPUS),
                mover.trim(),
                mover.synchronize(),
                pending.wait(),
                pinned.as_slice::<u8>().map(drop),
                Mover::new()
                    .unwrap()
                    .to(&host, GPUS[0], &blocking())
                    .map(drop),
            ] {
                assert_refused(result, ErrorKind::Forked, &["fork"]);
            }
            assert!(mover.to_vec::<u8>(&host).unwrap() == pattern(MIB, 1));
            // SAFETY: the child's copy of the export is given up here.
            drop(unsafe { Tensor::from_dlpack(exported.as_ptr()) });
        });
        stall.release();
        // SAFETY: the parent's is given up here.
        drop(unsafe { Tensor::from_dlpack(exported.as_ptr()) });
        let (mover, _, pending, _) = inherited.unwrap();
        assert!(mover.to_vec::<u8>(&pending).unwrap() == pattern(MIB, 1));
    });
}

#[test]
fn exit_with_moves_in_flight_is_silent() {
    in_children(CHILD, &["kept", "dropped", "exported"], |tensors| {
        let world = Box::leak(Box::new(World::new()));
        let stream = Box::leak(Box::new(world.new_stream(0)));
        let src = Block::new(world, Place::Plain(0), 256 * MIB).whole();
        // A real GPU is busy for long enough without it.
        std::mem::forget(world.simulator().map(|_| Stall::new(stream)));
        let options = Options::new().route(RouteChoice::Staged).on(stream);
        let copies = [1, 0, 1].map(|gpu| world.mover.to(&src, GPUS[gpu], &options).unwrap());
        match tensors {
            "kept" => std::mem::forget((src, copies)),
            "dropped" => drop((src, copies)),
            _ => {
                let small = world
                    .mover
                    .to(&Tensor::from_vec(vec![1_u8]), GPUS[0], &blocking());
                let exported = small.unwrap().to_dlpack(Handoff::Wait).unwrap();
                // SAFETY: the export is given up here.
                drop(unsafe { Tensor::from_dlpack(exported.as_ptr()) });
            }
        }
    });
}

#[test]
fn a_mover_still_frees_in_an_exit_handler() {
    static LEFT: Mutex<Option<(&World, Tensor)>> = Mutex::new(None);
    extern "C" fn at_exit() {
        let ((world, result), start) = (LEFT.lock().unwrap().take().unwrap(), Instant::now());
        drop(result);
        world.mover.trim().unwrap();
        assert!(start.elapsed() < Duration::from_secs(5));
    }
    in_child(|| {
        let world = &*Box::leak(Box::new(World::simulated("")));
        // SAFETY: the handler only touches a static. It runs after the library's own.
        unsafe { libc::atexit(at_exit) };
        let (stream, src) = (world.new_stream(0), Tensor::from_vec(pattern(MIB, 1)));
        let queue = || (world.mover).to(&src, GPUS[0], &Options::new().on(&stream));
        drop(queue());
        *LEFT.lock().unwrap() = Some((world, queue().unwrap()));
    });
}
