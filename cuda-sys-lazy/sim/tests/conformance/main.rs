//! Raw driver calls whose results must be the same on the simulator and, with `CUDA_TEST_GPU=1`, on a real GPU.
//!
//! Each section runs in a process of its own, under a deadline, so that a crash, a hang or a sticky fault hides
//! nothing else. One run lists every mismatch; `--nocapture` also lists what matched.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod blocking;
mod capture;
mod contexts;
mod faults;
mod graphs;
mod green;
mod launches;
mod mem_ops;
mod memory;
mod modules;
mod resolution;
mod streams;
#[cfg(target_os = "linux")]
mod virtual_memory;

use std::fmt::Debug;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use common::{Gpu, word};
use cuda_sim::Rig;

const SECTION_VARIABLE: &str = "CUDA_CONFORMANCE_SECTION";
const DEADLINE: Duration = Duration::from_secs(45);

type Section = (&'static str, fn(Gpu, &Check));

macro_rules! sections {
    ($($(#[$only:meta])? $first:ident::$function:ident),* $(,)?) => {
        &[$($(#[$only])? (stringify!($first::$function), $first::$function)),*]
    };
}

const SECTIONS: &[Section] = sections![
    contexts::devices,
    contexts::stacks,
    contexts::two_contexts,
    contexts::no_context,
    green::streams_and_memory,
    streams::properties,
    streams::events,
    streams::ordering,
    streams::kernels,
    memory::allocation,
    memory::pointers,
    memory::pools,
    memory::host_pool,
    memory::copies,
    #[cfg(target_os = "linux")]
    virtual_memory::mappings,
    #[cfg(target_os = "linux")]
    virtual_memory::descriptors,
    mem_ops::limits,
    mem_ops::conditions,
    blocking::calls_that_block,
    blocking::calls_that_return,
    blocking::plain_memory_freed_in_stream_order,
    blocking::deep_queue,
    capture::rules,
    capture::modes,
    graphs::replay,
    graphs::order,
    graphs::updates,
    graphs::allocations,
    graphs::user_objects,
    launches::limits,
    launches::occupancy,
    launches::clusters,
    modules::declarations,
    modules::logs,
    modules::context_limits,
    modules::managed_memory,
    resolution::proc_addresses,
    faults::sticky,
];

struct Check {
    simulated: bool,
}

impl Check {
    fn equal<T: PartialEq + Debug>(&self, what: &str, actual: T, expected: T) {
        if actual == expected {
            println!("\n> same: {what}: {actual:?}");
        } else {
            println!("\n> MISMATCH: {what}: expected {expected:?}, got {actual:?}");
        }
    }

    fn holds(&self, what: &str, condition: bool) {
        self.equal(what, condition, true);
    }

    /// For what CUDA leaves open: the simulator takes the strict reading, and a real driver's answer is only noted.
    fn unpromised<T: PartialEq + Debug>(&self, what: &str, actual: T, simulated: T) {
        if self.simulated {
            self.equal(what, actual, simulated);
        } else {
            println!("\n> note: {what}: simulated {simulated:?}, real {actual:?}");
        }
    }
}

/// Stores a value in a pinned flag when its time is up, or when it is released or dropped.
struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    fn new(flag: u64, value: u32, time: Duration) -> Self {
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let _ = receiver.recv_timeout(time);
            word(flag).store(value, SeqCst);
        });
        Self(Some((sender, thread)))
    }

    /// Makes `stream` wait on a new flag, which is set after `time` at the latest.
    fn stall(gpu: Gpu, stream: cuda_sys_lazy::sys::CUstream, time: Duration) -> (Self, u64) {
        let flag = gpu.flag();
        let watchdog = Self::new(flag, 1, time);
        gpu.wait(stream, flag, 1);
        (watchdog, flag)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn run_here(name: &str) {
    let section = SECTIONS
        .iter()
        .find(|section| section.0 == name)
        .expect("a known section");
    let rig = Rig::with_spec("kernels=skip");
    (section.1)(
        Gpu::start(rig.driver()),
        &Check {
            simulated: rig.machine().is_some(),
        },
    );
    // The sections misuse the driver on purpose, and leave cleaning up to the end of the process.
    let violations = rig
        .machine()
        .map(|machine| machine.finish())
        .unwrap_or_default();
    let unexpected = [
        cuda_sim::Kind::Race,
        cuda_sim::Kind::NotModelled,
        cuda_sim::Kind::Deadlock,
        cuda_sim::Kind::Panic,
    ];
    assert!(
        !violations
            .iter()
            .any(|violation| unexpected.contains(&violation.kind))
    );
}

/// The output of a section, and whether it ran to its end.
fn run_in_child(name: &str) -> (String, bool) {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "the_driver_conforms", "--nocapture"])
        .env(SECTION_VARIABLE, name)
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    let (ended, end) = mpsc::channel::<()>();
    let output = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = reader.read_to_end(&mut bytes);
        drop(ended);
        String::from_utf8_lossy(&bytes).into_owned()
    });
    if end.recv_timeout(DEADLINE) == Err(mpsc::RecvTimeoutError::Timeout) {
        let _ = child.kill();
    }
    let finished = child.wait().unwrap().success();
    (output.join().unwrap(), finished)
}

#[test]
fn the_driver_conforms() {
    if let Ok(name) = std::env::var(SECTION_VARIABLE) {
        return run_here(&name);
    }
    let mut mismatches = Vec::new();
    for (name, _) in SECTIONS {
        let (output, finished) = run_in_child(name);
        let results: Vec<_> = output
            .lines()
            .filter_map(|line| line.strip_prefix("> "))
            .collect();
        for result in &results {
            println!("{name}: {result}");
            mismatches.extend(
                result
                    .strip_prefix("MISMATCH: ")
                    .map(|text| format!("{name}: {text}")),
            );
        }
        if !finished || results.is_empty() {
            let rest: Vec<_> = output
                .lines()
                .filter(|line| !line.is_empty() && !line.starts_with("> "))
                .collect();
            mismatches.push(format!(
                "{name}: stopped after {:?}:\n    {}",
                results.last(),
                rest.join("\n    ")
            ));
        }
    }
    assert!(
        mismatches.is_empty(),
        "{} mismatches:\n{}",
        mismatches.len(),
        mismatches.join("\n")
    );
}
