//! The shared library's one machine, and the `cudaSim*` exports through which a test controls it.

use std::ffi::c_int;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use cuda_sys_lazy::Function;

use super::In;
use super::resolve::since;
use crate::session::Session;
use crate::spec::Spec;
use crate::state::{Shared, State};
use crate::status::not_modelled;
use crate::thread::lock;
use crate::trace::Injection;

unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> c_int;
}

/// The machine that `CUDA_SIM` describes. With a bad description it still loads, but `cuInit` fails.
pub(super) fn machine() -> &'static Shared {
    static MACHINE: OnceLock<Arc<Shared>> = OnceLock::new();
    MACHINE.get_or_init(|| {
        let text = std::env::var_os("CUDA_SIM").unwrap_or_default();
        let spec = Spec::parse(&text.to_string_lossy()).unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "cuda-sim: CUDA_SIM: {error}");
            Spec {
                is_bad: true,
                ..Spec::default()
            }
        });
        let log = std::env::var_os("CUDA_SIM_LOG").filter(|it| !it.is_empty());
        if spec.leaks || log.is_some() {
            atexit(finish);
        }
        let shared = Shared::new(spec);
        if let Some(path) = log {
            shared.log.copy_to(path.into());
        }
        shared
    })
}

/// Runs the work that the program left queued, so that its races show, and reports leaks if asked to.
extern "C" fn finish() {
    with_state(|state| {
        // With no owner no callback starts: what one uses may be gone by now.
        let owner = std::mem::take(&mut state.owner);
        while state.advance_all() {}
        state.owner = owner;
        if state.spec.leaks {
            state.report_leaks();
        }
    });
}

/// The body of every export that has no model.
pub(super) fn unmodelled(function: Function) -> u32 {
    let mut report = |_: &mut Session<'_>| Err(not_modelled(function));
    machine().dispatch(function.name(), since(function), &[], &mut report)
}

fn with_state<T>(body: impl FnOnce(&mut State) -> T) -> Option<T> {
    let shared = Some(machine()).filter(|shared| !shared.is_forked())?;
    Some(body(&mut lock(&shared.state)))
}

/// The number of violations so far.
#[unsafe(no_mangle)]
extern "system" fn cudaSimViolations() -> u64 {
    machine().log.total()
}

/// Runs all the work that can run.
#[unsafe(no_mangle)]
extern "system" fn cudaSimRunReady() {
    if !machine().is_forked() {
        machine().session("cudaSimRunReady").run_ready();
    }
}

/// Runs what is pending, so that its races show, and returns the number of violations so far.
#[unsafe(no_mangle)]
extern "system" fn cudaSimFinish() -> u64 {
    if !machine().is_forked() {
        machine().session("cudaSimFinish").drain();
    }
    cudaSimViolations()
}

/// A figure by name, or -1. `device` matters to `device_bytes`, `active` and `peer_access` (a bit per owner).
#[unsafe(no_mangle)]
unsafe extern "system" fn cudaSimLive(name: In<u8>, device: c_int) -> i64 {
    let figure = with_state(|state| {
        let (live, device) = (state.live(), device as usize);
        Some(match name.text().ok()?.as_str() {
            "device_bytes" => *live.device_bytes.get(device)?,
            "pinned_bytes" => live.pinned_bytes,
            "pinned_peak" => live.pinned_peak,
            "allocations" => live.allocations as u64,
            "streams" => live.streams as u64,
            "events" => live.events as u64,
            "modules" => live.modules as u64,
            "graphs" => live.graphs as u64,
            "pools" => live.pools as u64,
            "pending" => live.pending as u64,
            "active" => live.active_devices.contains(&device).into(),
            "peer_access" => live
                .peer_access
                .iter()
                .filter(|pair| pair.0 == device)
                .map(|pair| 1 << pair.1)
                .sum(),
            "calls" => state.trace.total,
            "failure_fired" => state.trace.fired.into(),
            _ => return None,
        })
    });
    figure.flatten().map_or(-1, |figure| figure as i64)
}

/// Makes the `nth` call of `name` (of any function, if null) return `status`; with an `nth` of 0, every call.
#[unsafe(no_mangle)]
unsafe extern "system" fn cudaSimFail(name: In<u8>, nth: c_int, status: c_int) {
    let injection = Injection {
        name: name.text().ok(),
        after: nth.max(1) as u64 - 1,
        status: status as u32,
        repeats: nth == 0,
    };
    with_state(|state| state.trace.arm(injection));
}

/// Disarms all failures.
#[unsafe(no_mangle)]
extern "system" fn cudaSimClearFailures() {
    with_state(|state| state.trace.disarm());
}

/// Ends every context on `device` with a sticky error.
#[unsafe(no_mangle)]
extern "system" fn cudaSimFault(device: c_int, status: c_int) {
    with_state(|state| state.fault_device(device as usize, status as u32));
}
