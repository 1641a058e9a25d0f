//! Carries Rust's log records to the `peer_dlpack` logger.
//!
//! Records queue until a call returns. Taking the GIL where they arise, perhaps under a lock that
//! the GIL's holder wants, could deadlock.

use std::mem;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use cuda_safe::internal::{is_forked, wait_until};
use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

const MOST_QUEUED: usize = 1000;

static QUEUE: Queue = Queue(Mutex::new(Vec::new()));

struct Queue(Mutex<Vec<(Level, String)>>);

impl Queue {
    /// The lock, or none after a while: in a forked child, the lock's holder may be gone.
    fn lock(&self) -> Option<MutexGuard<'_, Vec<(Level, String)>>> {
        let mut guard = None;
        wait_until(Duration::from_millis(100), || {
            guard = self.0.try_lock().ok();
            guard.is_some() || is_forked()
        });
        guard
    }
}

impl Log for Queue {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let entry = (record.level(), record.args().to_string());
        if let Some(mut queue) = self.lock().filter(|queue| queue.len() < MOST_QUEUED) {
            queue.push(entry);
        }
    }

    fn flush(&self) {}
}

pub fn install(py: Python<'_>) -> PyResult<()> {
    if log::set_logger(&QUEUE).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
    module(py).map(drop)
}

/// `logging`, kept from the start since nothing can be imported at exit. A logger made that early
/// would be disabled by a later `dictConfig`.
fn module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = MODULE.get_or_try_init(py, || py.import("logging").map(Bound::unbind))?;
    Ok(module.bind(py))
}

/// Hands the queued records to `logging`. It fails only if a signal handler ends the program.
pub fn flush(py: Python<'_>) -> PyResult<()> {
    // Not `lock`: in a forked child, its holder may be gone.
    let Ok(records) = QUEUE.0.try_lock().map(|mut queue| mem::take(&mut *queue)) else {
        return Ok(());
    };
    let mut outcome = Ok(());
    for (level, message) in records {
        let method = match level {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "info",
            Level::Debug | Level::Trace => "debug",
        };
        let logged = module(py)
            .and_then(|logging| logging.call_method1("getLogger", ("peer_dlpack",)))
            .and_then(|logger| logger.call_method1(method, (message,)));
        match logged {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                error.write_unraisable(py, None)
            }
            logged => outcome = outcome.and(logged.map(drop)),
        }
    }
    outcome
}
