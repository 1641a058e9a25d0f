//! How many threads copy on the host, and the pool that they come from.

use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, process, thread};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

const VARIABLE: &str = "PEER_DLPACK_NUM_THREADS";
/// More threads than this only fight over memory bandwidth.
const MOST_THREADS: usize = 14;

/// The most threads that one move may use, the caller included. Zero until it is set.
pub(crate) struct ThreadLimit(AtomicUsize);

impl ThreadLimit {
    /// `threads`, or else what the environment says.
    pub(crate) fn new(threads: Option<usize>) -> Result<Self> {
        let limit = Self(AtomicUsize::new(0));
        let variable = env::var_os(VARIABLE).filter(|it| !it.is_empty());
        let parse = |text: &str| {
            let threads = text.trim().parse().map(NonZero::get);
            threads.map_err(|_| {
                Error::argument(format!(
                    "{VARIABLE} is {text:?}, but must be a whole number from 1"
                ))
            })
        };
        match (threads, variable) {
            (Some(threads), _) => limit.set(threads)?,
            (None, Some(text)) => limit.set(parse(&text.to_string_lossy())?)?,
            (None, None) => {}
        }
        Ok(limit)
    }

    pub(crate) fn set(&self, threads: usize) -> Result<()> {
        if threads == 0 {
            return Err(Error::argument(
                "threads is 0, but counts the calling thread; allow at least 1",
            ));
        }
        self.0.store(threads, Relaxed);
        Ok(())
    }

    pub(crate) fn get(&self) -> usize {
        NonZero::new(self.0.load(Relaxed)).map_or_else(useful_threads, NonZero::get)
    }

    pub(crate) fn usable(&self) -> usize {
        self.get().min(useful_threads())
    }

    /// Starts the helpers ahead of the first move.
    pub(crate) fn start(&self) {
        pool(self.usable());
    }
}

/// As many as the CPU quota and affinity allow, and memory can feed.
fn useful_threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| {
        thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(MOST_THREADS)
    })
}

/// Helpers for moves of `threads`. None for one thread, if they cannot start, and in a forked child,
/// where they are gone. A pool cannot grow, so a higher limit than any before starts another.
pub(super) fn pool(threads: usize) -> Option<&'static ThreadPool> {
    static POOLS: [OnceLock<Option<(ThreadPool, u32)>>; MOST_THREADS] =
        [const { OnceLock::new() }; MOST_THREADS];
    let helpers = NonZero::new(threads - 1)?.get();
    let start = || {
        let builder = ThreadPoolBuilder::new()
            .num_threads(helpers)
            .thread_name(|index| format!("peer-dlpack-{index}"));
        Some((builder.build().ok()?, process::id()))
    };
    let started = POOLS[helpers..].iter().rev().find_map(OnceLock::get);
    (started.unwrap_or_else(|| POOLS[helpers].get_or_init(start)))
        .as_ref()
        .filter(|(_, owner)| *owner == process::id())
        .map(|(pool, _)| pool)
}
