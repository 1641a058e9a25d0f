//! When GPU memory that was exported is out of use.
//!
//! A consumer's kernels may outlive its call to our deleter, on any stream. So the memory waits in
//! the release queue for all the work that its context holds. Drivers before CUDA 12.5 cannot be
//! asked about that, only waited for, so each such context has a thread in `cuCtxSynchronize`.
//!
//! `cuCtxSynchronize` invalidates a graph capture in its context, so it is put off during a known one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use cuda_safe::internal::{
    Point, Position, delay_exit, is_forked, lock, spawn, unknown_outcome, wait_until,
    wait_until_idle,
};
use cuda_safe::{Context, Cuda, ErrorKind, Result, log_at};

use crate::hang::is_hung;

/// The end of the work that a context holds when its thread next starts to wait.
struct Idle(Position, OnceLock<Result<()>>);

impl Point for Idle {
    fn position(&self) -> Position {
        self.0
    }

    fn poll(&self) -> Option<Result<()>> {
        self.1.get().cloned()
    }
}

/// A context with points to pass. It has a thread, or else is put off.
struct Waiter {
    context: Context,
    /// The points whose wait has not begun.
    next: Vec<Arc<Idle>>,
    has_thread: bool,
    /// The thread whose capture put the wait off.
    capturing: Option<ThreadId>,
}

static WAITERS: Mutex<Vec<Waiter>> = Mutex::new(Vec::new());
static CAPTURE_CHECK: OnceLock<fn(usize) -> bool> = OnceLock::new();

/// Sets how to ask whether the calling thread is capturing on a GPU. The driver cannot say.
pub fn set_capture_check(is_capturing: fn(usize) -> bool) {
    CAPTURE_CHECK.get_or_init(|| is_capturing);
}

fn is_capturing(context: &Context) -> bool {
    (CAPTURE_CHECK.get()).is_some_and(|check| check(context.device().ordinal()))
}

/// A point that passes after all the work now in `context`. None in a forked child.
pub(super) fn after_all_work(context: &Context) -> Option<Arc<dyn Point>> {
    static POINTS: AtomicU64 = AtomicU64::new(0);
    let capturing = (!is_forked()).then(|| is_capturing(context))?;
    let mut waiters = lock(&WAITERS);
    let index = waiters.iter().position(|it| it.context == *context);
    let index = index.unwrap_or_else(|| {
        waiters.push(Waiter {
            context: context.clone(),
            next: Vec::new(),
            has_thread: false,
            capturing: None,
        });
        waiters.len() - 1
    });
    let position = (
        [context.as_raw().addr(), 0, 0],
        POINTS.fetch_add(1, Relaxed),
    );
    let point = Arc::new(Idle(position, OnceLock::new()));
    waiters[index].next.push(Arc::clone(&point));
    waiters[index].capturing = capturing.then(|| thread::current().id());
    drop(waiters);
    start_threads(|waiter| !capturing && waiter.context == *context);
    Some(point)
}

/// Begins the waits that this thread's capture put off, if that has ended.
pub fn resume_exports() {
    let is_mine = |waiter: &&Waiter| waiter.capturing == Some(thread::current().id());
    let mine: Vec<_> = (lock(&WAITERS).iter().filter(is_mine))
        .map(|it| it.context.clone())
        .collect();
    for context in mine.iter().filter(|context| !is_capturing(context)) {
        start_threads(|waiter| waiter.context == *context);
    }
}

/// Begins every wait of `cuda`, even during a capture.
pub(crate) fn force_exports(cuda: Cuda) {
    start_threads(|waiter| waiter.context.device().cuda() == cuda);
}

/// Whether exports of `context` wait for a capture to end, and not for the GPU.
pub(crate) fn are_exports_put_off(context: &Context) -> bool {
    (lock(&WAITERS).iter()).any(|it| it.context == *context && !it.has_thread)
}

/// Returns as the new threads begin to wait, ahead of any capture that the caller begins next.
fn start_threads(is_due: impl Fn(&Waiter) -> bool) {
    // Each thread drops its clone as it begins to wait.
    let starting = Arc::new(());
    let mut failed = Ok(());
    for waiter in lock(&WAITERS).iter_mut().filter(|it| is_due(it)) {
        waiter.capturing = None;
        if !waiter.has_thread {
            let (context, starting) = (waiter.context.clone(), Arc::clone(&starting));
            let spawned = spawn("peer-dlpack-free", move || serve(context, starting));
            waiter.has_thread = spawned.is_ok();
            failed = failed.and(spawned);
        }
    }
    if let Err(error) = failed {
        log_at!(Warn, "exported tensors stay allocated for now: {error}");
    }
    let have_started = || Arc::strong_count(&starting) == 1;
    wait_until(Duration::from_millis(5), have_started);
}

fn serve(context: Context, starting: Arc<()>) {
    let mut starting = Some(starting);
    loop {
        let mut waiters = lock(&WAITERS);
        let Some(index) = waiters.iter().position(|it| it.context == context) else {
            return;
        };
        let waiter = &mut waiters[index];
        if waiter.next.is_empty() {
            waiters.swap_remove(index);
            return;
        } else if waiter.capturing.is_some() {
            return waiter.has_thread = false;
        }
        let points = std::mem::take(&mut waiter.next);
        drop(waiters);
        let wait = || {
            starting.take();
            if is_hung(&context) {
                let message = format!("{} holds a copy that hangs", context.device());
                return Err(unknown_outcome(message));
            }
            wait_until_idle(&context).or_else(|_| wait_until_idle(&context))
        };
        // The relaxed mode is for captures on other GPUs.
        let Some(outcome) = delay_exit(|| context.device().cuda().beside_captures(wait)) else {
            return;
        };
        if matches!(&outcome, Err(error) if error.kind() == ErrorKind::Capturing) {
            log_at!(
                Warn,
                "an exported tensor was released during a graph capture, which that invalidated; \
                 synchronize before a capture, and keep such tensors until it has ended"
            );
            // Trying again now would invalidate the next capture too. Naming this thread, which is
            // about to end, leaves it to the next export or `synchronize`.
            if let Some(waiter) = lock(&WAITERS).iter_mut().find(|it| it.context == context) {
                waiter.next.extend(points);
                waiter.capturing = Some(thread::current().id());
            }
        } else {
            (points.iter()).for_each(|it| drop(it.1.set(outcome.clone())));
        }
    }
}
